"""The process that owns a Ray node. `node.launch` runs it, with the environment that it needs.

python -m cbmtune.cluster.runtime.node_process FOLDER private|head OPTIONS_AS_JSON
"""

import json
import os
import signal
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil

from cbmtune.cluster import ray_internals
from cbmtune.cluster.runtime import temp_folder
from cbmtune.cluster.runtime.head import advertise
from cbmtune.cluster.runtime.node import READY, Node, end
from cbmtune.cluster.storage.folder import FolderStore

_PRIVATE = dict(ray_internals.UNMONITORED_NODE)


def start(folder: Path, options: dict[str, Any]) -> Node:
    """Start Ray's processes."""
    # A private home keeps Ray's API server from asking the cloud metadata addresses.
    # Workers and jobs, which the raylet starts, get the user's home back.
    user_home = str(Path.home())
    (folder / ray_internals.LAUNCHER_CONFIG).write_text("{}")
    os.environ["HOME"] = str(folder)
    address, dashboard = ray_internals.start_node(
        env_vars={"HOME": user_home}, **options, **_whole_machine()
    )
    return Node(
        address, dashboard, os.getpid(), psutil.Process().create_time(), os.environ["RAY_TMPDIR"]
    )


def _whole_machine() -> dict[str, Any]:
    found = ray_internals.detected_resources()
    # Ray reads a container's quota, but not the cores that Slurm or taskset allow.
    return found | {"num_cpus": min(found["num_cpus"] or 1, _allowed_cores())}


def _allowed_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    # Slurm binds a job to its cores only where the site has turned that on.
    return min(cores, int(os.environ.get("SLURM_CPUS_ON_NODE", cores)))


def announce(node: Node, folder: Path) -> None:
    """Tell the caller, which waits in `wait_until_ready`, where the node is."""
    FolderStore(folder).write(READY, json.dumps(asdict(node)).encode())


def run_private(folder: Path, **options: Any) -> None:
    os.environ["RAY_TMPDIR"] = str(folder)  # Keeps it from becoming the machine's default cluster.
    with ray_internals.without_api_server():
        announce(start(folder, _PRIVATE | {"temp_dir": str(folder / "ray")} | options), folder)
    sys.stdin.read()  # Returns only if the driver died without ending this process.
    temp_folder.remove(folder, private=True)
    end(os.getpid())


def run_head(folder: Path, **options: Any) -> None:
    node = start(folder, {"include_dashboard": True, **options})
    advertise(node)
    announce(node, folder)
    signal.pause()


if __name__ == "__main__":
    run = run_private if sys.argv[2] == "private" else run_head
    run(Path(sys.argv[1]), **json.loads(sys.argv[3]))
