"""Joining a cluster for a sweep, and making sure that it can do the work."""

import time
from contextlib import ExitStack
from importlib import import_module

from cbmtune.cbm.precision import Precision, native_precision
from cbmtune.cluster.errors import UserError
from cbmtune.cluster.runtime.connect import Cluster, connect, resources
from cbmtune.cluster.runtime.nodes import demand
from cbmtune.cluster.runtime.visibility import require_visible
from cbmtune.datasets.dataset import BUILTIN
from cbmtune.tuning.execution.node_wait import NodeWait
from cbmtune.tuning.outputs.progress import say
from cbmtune.tuning.search.tasks import TrialResources
from cbmtune.tuning.spec.sweep_spec import Spec


def join(stack: ExitStack, spec: Spec) -> Cluster:
    """Returns once some node can train, since a new run's defaults follow the hardware."""
    deadline = time.monotonic() + 3600 * (spec.hours or float("inf"))
    cluster = stack.enter_context(
        connect(meanwhile=lambda: import_module("cbmtune.tuning.execution.runner"))
    )
    least, node_wait = (
        TrialResources(spec.resources.cpus or 1, spec.resources.gpus or 0),
        NodeWait(),
    )
    if node_wait.check(least, cluster):
        with demand(least.bundle):
            while node_wait.check(least, cluster := resources()):
                if time.monotonic() > deadline:
                    raise UserError(f"No node with {least} came in {spec.hours} hours. Run again.")
                time.sleep(0.5)
    if spec.data != BUILTIN:
        require_visible(spec.data, "data")
    require_visible(str(spec.out), "out")
    return cluster


def precision_on(spec: Spec, cluster: Cluster) -> Precision:
    """Asked of a node that will train."""
    if spec.precision != "auto":
        return spec.precision
    gpu = bool(cluster.gpus if spec.resources.gpus is None else spec.resources.gpus)
    if cluster.nodes == 1:
        return native_precision(gpu)
    import ray

    probe = ray.remote(num_cpus=0.01, num_gpus=0.01 * gpu)(native_precision).remote(gpu)
    if not ray.wait([probe], timeout=10)[0]:
        say(f"Waiting for a node with a free {'GPU' if gpu else 'CPU'}.")
    precision: Precision = ray.get(probe)
    return precision
