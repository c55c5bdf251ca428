"""Joining a cluster for a sweep, and making sure that it can do the work."""

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from importlib import import_module

from cbmtune.cbm.gpu_probe import Gpu, has_nvidia_driver, probe_gpus
from cbmtune.cbm.precision import Precision, cpu_precision
from cbmtune.cluster.errors import UserError
from cbmtune.cluster.runtime.connect import Cluster, connect, resources
from cbmtune.cluster.runtime.nodes import demand, living_nodes, on_nodes
from cbmtune.cluster.runtime.visibility import require_visible
from cbmtune.datasets.dataset import BUILTIN
from cbmtune.tuning.execution.node_wait import NodeWait
from cbmtune.tuning.outputs.progress import say
from cbmtune.tuning.search.tasks import TrialResources
from cbmtune.tuning.spec.sweep_spec import Spec


@dataclass(frozen=True)
class Hardware:
    """What a sweep will train on."""

    cluster: Cluster
    gpus: list[Gpu]
    """Each kind of GPU that has run a kernel. It is empty for a sweep on CPUs."""

    @property
    def gpu_count(self) -> int:
        return self.cluster.gpus if self.gpus else 0

    def precision(self, spec: Spec) -> Precision:
        """`auto` is bfloat16 only if every device that may run the encoder has it natively."""
        if spec.precision != "auto":
            return spec.precision
        if self.gpus:
            return "bfloat16" if all(gpu.bfloat16 for gpu in self.gpus) else "float32"
        if self.cluster.private:
            return cpu_precision()
        each = on_nodes([n for n in living_nodes() if n["Resources"].get("CPU")], cpu_precision)
        return "float32" if "float32" in each else "bfloat16"


def join(stack: ExitStack, spec: Spec) -> Hardware:
    """Returns once some node can train, since a new run's defaults follow the hardware."""
    deadline = time.monotonic() + 3600 * (spec.hours or float("inf"))
    probe_here: Callable[[], list[Gpu]] = probe_gpus
    if spec.resources.gpus != 0 and has_nvidia_driver() and not os.environ.get("RAY_ADDRESS"):
        probe_here = stack.enter_context(ThreadPoolExecutor(1)).submit(probe_gpus).result
    cluster = stack.enter_context(
        connect(meanwhile=lambda: import_module("cbmtune.tuning.execution.runner"))
    )
    least = TrialResources(spec.resources.cpus or 1, spec.resources.gpus or 0)
    node_wait = NodeWait()
    if node_wait.check(least, cluster):
        with demand(least.bundle):
            while node_wait.check(least, cluster := resources()):
                if time.monotonic() > deadline:
                    raise UserError(f"No node with {least} came in {spec.hours} hours. Run again.")
                time.sleep(0.5)
    if spec.data != BUILTIN:
        require_visible(spec.data, "data")
    require_visible(str(spec.out), "out")
    if not cluster.gpus or spec.resources.gpus == 0:
        return Hardware(cluster, [])
    if cluster.private:
        return Hardware(cluster, usable_gpus({"this machine": probe_here()}, spec))
    nodes = [node for node in living_nodes() if node["Resources"].get("GPU")]
    names = (f"node {node['NodeManagerHostname']} ({node['NodeID'][:8]})" for node in nodes)
    found = dict(zip(names, on_nodes(nodes, probe_gpus), strict=True))
    return Hardware(cluster, usable_gpus(found, spec))


def usable_gpus(found: dict[str, list[Gpu]], spec: Spec) -> list[Gpu]:
    """From the GPUs of each place. If none works and none was asked for, the CPUs will do."""
    gpus = [gpu for own in found.values() for gpu in own]
    for place, own in found.items():
        for gpu in (gpu for gpu in own if gpu.problem):
            fault = f"Ray counts the {gpu.name} of {place}, but it cannot train: {gpu.problem}."
            if spec.resources.gpus or not all(each.problem for each in gpus):
                raise UserError(f"{fault} Or keep the sweep on CPUs, with resources.gpus=0.")
            say(f"{fault} This sweep runs on the CPUs alone.")
            return []
    return gpus
