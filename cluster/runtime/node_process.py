"""The process that owns a Ray node. `node.launch` runs it, with the environment that it needs.

python -m cbmtune.cluster.runtime.node_process FOLDER private
python -m cbmtune.cluster.runtime.node_process FOLDER head DASHBOARD_PORT
"""

import json
import os
import shutil
import signal
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
from ray.cluster_utils import Cluster

from cbmtune.cluster.runtime.head import advertise
from cbmtune.cluster.runtime.node import READY, Node, end
from cbmtune.cluster.storage.folder import FolderStore

# Nobody can look at a private cluster, so it keeps no logs for drivers, metrics or task history.
_PRIVATE = {
    "include_dashboard": False,
    "include_log_monitor": False,
    "no_monitor": True,
    "_system_config": {
        "enable_metrics_collection": False,
        "event_stats": False,
        "enable_worker_prestart": False,  # Tune's actors never take them.
        "prestart_worker_first_driver": False,
        "task_events_report_interval_ms": 0,
        # Imported before Ray puts the driver's folder, which may hold another copy, on the path.
        "preload_python_modules": ["cbmtune"],
    },
}


def start(folder: Path, options: dict[str, Any]) -> Node:
    """Start Ray's processes, and tell the waiting caller where they are."""
    # Ray's API server asks the cloud metadata addresses which cloud it is on, unless its home
    # holds this file. Workers and jobs, which the raylet starts, get the user's home back.
    user_home = str(Path.home())
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ["HOME"] = str(folder)

    cluster = Cluster()
    ray_node = cluster.add_node(
        node_ip_address="127.0.0.1",
        dashboard_agent_listen_port=0,
        env_vars={"HOME": user_home},
        **options,
        **_whole_machine(),
    )
    dashboard = f"http://{ray_node.webui_url}" if ray_node.webui_url else None
    return Node(cluster.address, dashboard, os.getpid(), psutil.Process().create_time())


def _whole_machine() -> dict[str, Any]:
    """What `ray.init` would find: `Cluster` alone assumes one CPU and no GPU."""
    from ray._private.resource_and_label_spec import ResourceAndLabelSpec

    found = ResourceAndLabelSpec().resolve(is_head=True, node_ip_address="127.0.0.1")
    return {
        # Ray reads a container's quota, but not the cores that Slurm or taskset allow.
        "num_cpus": min(found.num_cpus or 1, _allowed_cores()),
        "num_gpus": found.num_gpus,
        "object_store_memory": found.object_store_memory,
    }


def _allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def announce(node: Node, folder: Path) -> None:
    FolderStore(folder).write(READY, json.dumps(asdict(node)).encode())


def run_private(folder: Path) -> None:
    os.environ["RAY_TMPDIR"] = str(folder)  # Keeps it from becoming the machine's default cluster.
    # With no dashboard, Ray's API server only gathers usage statistics, and delays the start.
    with patch("ray._private.node.Node.start_api_server", create=True):
        announce(start(folder, _PRIVATE), folder)
    sys.stdin.read()  # Returns only if the driver died without ending this process.
    shutil.rmtree(folder, ignore_errors=True)
    end(os.getpid())


def run_head(folder: Path, dashboard_port: int) -> None:
    node = start(folder, {"include_dashboard": True, "dashboard_port": dashboard_port})
    advertise(node)
    announce(node, folder)
    signal.pause()


if __name__ == "__main__":
    if sys.argv[2] == "private":
        run_private(Path(sys.argv[1]))
    else:
        run_head(Path(sys.argv[1]), int(sys.argv[3]))
