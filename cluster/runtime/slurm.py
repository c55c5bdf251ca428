"""Run a command on a Ray cluster that spans a Slurm job. `deploy/sweep.sbatch` calls this.

python -m cbmtune.cluster.runtime.slurm run COMMAND [ARGUMENT ...]   # the job's batch script
python -m cbmtune.cluster.runtime.slurm join ADDRESS                 # each of its other nodes

Slurm ends a job with SIGTERM, and kills it 30 s later by default. Each of these processes answers
SIGTERM by asking its node's fits for a checkpoint. The children are in sessions of their own, so
that the signal does not end them first.
"""

import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from cbmtune.cluster.errors import UserError
from cbmtune.cluster.runtime import node, temp_folder
from cbmtune.cluster.runtime.preemption import TRIGGER_VARIABLE

CHECKPOINT_SECONDS = 15.0
"""How long the fits get for their checkpoints, between Slurm's SIGTERM and the command's."""
MAX_REQUEUES = 20
"""Ends a job whose time limit is too short for any progress."""
_JOINED = "This node has joined."


def run(command: Sequence[str]) -> int:
    """Run the command to its end, or to the job's. Returns its exit code."""
    with ExitStack() as stack:
        folder = _prepare_node(stack)
        signal.signal(signal.SIGUSR1, _requeue)
        names = _scontrol("show", "hostnames", os.environ["SLURM_JOB_NODELIST"]).split()
        os.environ.pop("RAY_ADDRESS", None)
        if workers := [name for name in names if name != os.environ["SLURMD_NODENAME"]]:
            os.environ.update(node.NO_OUTSIDE_TRAFFIC, RAY_AUTH_TOKEN=secrets.token_hex(32))
            address = _start_node(stack, folder, peer=_node_field(workers[0], "NodeAddr"))
            _start_workers(stack, workers, address)
            os.environ["RAY_ADDRESS"] = address
        process = stack.enter_context(subprocess.Popen(command, start_new_session=True))
        trigger = Path(os.environ[TRIGGER_VARIABLE])
        while process.poll() is None and not trigger.exists():
            time.sleep(0.2)
        with suppress(subprocess.TimeoutExpired):
            process.wait(CHECKPOINT_SECONDS)
        process.terminate()
        return process.wait()


def join(address: str) -> None:
    """Be a node of the cluster until `run` closes this process's input."""
    with ExitStack() as stack:
        folder = _prepare_node(stack)
        _start_node(stack, folder, peer=address.rpartition(":")[0], head_address=address)
        print(_JOINED, flush=True)
        sys.stdin.read()


def _prepare_node(stack: ExitStack) -> Path:
    """Set up this process for its node, and return the node's temporary folder."""
    folder = temp_folder.create(private=True)
    stack.callback(temp_folder.remove, folder, private=True)
    os.environ[TRIGGER_VARIABLE] = str(trigger := folder / "checkpoint-now")
    signal.signal(signal.SIGTERM, lambda *_: trigger.touch())
    if "gpu" in _node_field(os.environ["SLURMD_NODENAME"], "Gres"):
        # Slurm names the job's GPUs here, and Ray takes those. If it names none, Ray takes all.
        os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")
    return folder


def _start_node(stack: ExitStack, folder: Path, peer: str, head_address: str | None = None) -> str:
    """Start Ray on the interface that leads to `peer`. Returns the head's address."""
    with socket.socket(type=socket.SOCK_DGRAM) as route:
        try:
            route.connect((peer, 9))  # Sends nothing. This host's own name may resolve to loopback.
        except OSError as error:
            raise UserError(
                f"{socket.gethostname()} finds no IPv4 route to the job's node {peer}: {error}. "
                "Use --nodes=1, or ask the cluster's administrator."
            ) from error
        host = route.getsockname()[0]
    options = {"node_ip_address": host, "gcs_address": head_address, "include_log_monitor": True}
    process = stack.enter_context(node.launch(folder, folder, private=True, **options))
    stack.callback(node.end, process.pid)
    return node.wait_until_ready(process, folder).address


def _start_workers(stack: ExitStack, names: Sequence[str], address: str) -> None:
    """Wait for them all, since a sweep sizes its work by the nodes that it finds."""
    command = [
        *("srun", f"--nodelist={','.join(names)}", f"--nodes={len(names)}"),
        *(f"--ntasks={len(names)}", "--whole", "--export=ALL", "--kill-on-bad-exit"),
        *(sys.executable, "-P", "-m", "cbmtune.cluster.runtime.slurm", "join", address),
    ]
    step = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
    )
    stack.callback(step.communicate)
    assert step.stdout is not None
    joined = (line for line in step.stdout if _JOINED in line)
    if not all(next(joined, None) for _ in names):
        raise UserError(
            f"Not every node could join Ray's head at {address}. See their messages above. "
            "A job's nodes must reach each other on all ports."
        )


def _requeue(*_: object) -> None:
    """Answer the warning that the time limit is near. Requeuing makes Slurm send SIGTERM."""
    if int(os.environ.get("SLURM_RESTART_COUNT", 0)) >= MAX_REQUEUES:
        _say(f"The time limit is near, after {MAX_REQUEUES} requeues. Submit again to resume.")
        return
    _say("The time limit is near, so the job is requeued. It will resume from its checkpoints.")
    try:
        _scontrol("requeue", os.environ["SLURM_JOB_ID"])
    except UserError as error:
        _say(f"{error} Submit the job again to resume.")


def _node_field(name: str, field: str) -> str:
    found = re.search(rf"\b{field}=(\S+)", _scontrol("show", "node", name))
    return found[1] if found else ""


def _scontrol(*arguments: str) -> str:
    result = subprocess.run(["scontrol", *arguments], capture_output=True, text=True)
    if result.returncode:
        cause = (result.stderr or result.stdout).strip().rstrip(".")
        raise UserError(f"`scontrol {' '.join(arguments)}` failed: {cause}.")
    return result.stdout


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


if __name__ == "__main__":
    try:
        if "SLURMD_NODENAME" not in os.environ:
            raise UserError("This is not a Slurm job. Submit the script with `sbatch`.")
        if sys.argv[1] == "run":
            sys.exit(run(sys.argv[2:]))
        join(sys.argv[2])
    except UserError as error:
        sys.exit(f"Error: {error}")
