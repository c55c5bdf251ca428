"""Joining a cluster for a sweep, and making sure that it can do the work."""

from contextlib import ExitStack
from importlib import import_module

from cbmtune.cbm.hardware import Precision, native_precision
from cbmtune.cluster.connect import Cluster, connect, require_visible
from cbmtune.cluster.errors import UserError
from cbmtune.datasets.dataset import BUILTIN
from cbmtune.tuning.progress import say
from cbmtune.tuning.spec import Spec


def join(stack: ExitStack, spec: Spec) -> Cluster:
    cluster = stack.enter_context(connect(meanwhile=lambda: import_module("cbmtune.tuning.trials")))
    if spec.data != BUILTIN:
        require_visible(spec.data, "data")
    require_visible(str(spec.out), "out")
    wanted = spec.resources
    if cluster.private and (
        (wanted.gpus and not cluster.gpus) or (wanted.cpus or 0) > cluster.cpus
    ):
        raise UserError(
            f"resources asks for {wanted.cpus or 1} CPUs and {wanted.gpus or 0} GPUs a trial, and "
            f"this machine has {cluster.cpus} and {cluster.gpus}. Lower it, or leave it out."
        )
    return cluster


def precision_on(spec: Spec, cluster: Cluster) -> Precision:
    """Asked of a node that will train."""
    if spec.precision != "auto":
        return spec.precision
    gpu = bool(cluster.gpus if spec.resources.gpus is None else spec.resources.gpus)
    if cluster.nodes == 1 and cluster.cpus and gpu <= cluster.gpus:
        return native_precision(gpu)
    import ray

    probe = ray.remote(num_cpus=0.01, num_gpus=0.01 * gpu)(native_precision).remote(gpu)
    if not ray.wait([probe], timeout=10)[0]:
        say(f"Waiting for a node with a free {'GPU' if gpu else 'CPU'}.")
    precision: Precision = ray.get(probe)
    return precision
