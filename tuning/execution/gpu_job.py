"""Moving a submitted job's work onto one of its cluster's GPUs.

Ray runs a job on the head and reserves nothing for it. The head often has no GPU, and one that it
has may be in use by a sweep.
"""

import time
from collections.abc import Callable, Mapping

from cbmtune.cluster import ray_internals
from cbmtune.cluster.errors import UserError
from cbmtune.cluster.runtime.connect import connect, resources
from cbmtune.cluster.runtime.nodes import demand
from cbmtune.cluster.runtime.visibility import require_visible
from cbmtune.tuning.execution.node_wait import NodeWait
from cbmtune.tuning.outputs.progress import say
from cbmtune.tuning.search.tasks import TrialResources

_ONE_GPU = TrialResources(1, 1)


def ran_on_gpu(work: Callable[[], object], places: Mapping[str, str], wait: bool) -> bool:
    """Run `work` as a Ray task with a GPU, if this is a job that has none and its cluster has one.

    Every node must see the named `places`. `wait` waits for a GPU node to join. Ray runs the task
    again if its node is lost.
    """
    if not ray_internals.is_job_without_gpu():
        return False
    import ray

    with connect() as cluster:
        if not (cluster.gpus or wait):
            return False
        node_wait = NodeWait()
        if node_wait.check(_ONE_GPU, cluster):
            with demand(_ONE_GPU.bundle):
                while node_wait.check(_ONE_GPU, resources()):
                    time.sleep(0.5)
        try:
            for setting, uri in places.items():
                require_visible(uri, setting)
        except UserError as error:
            say(f"{error} Until then, training stays on this node.")
            return False
        say("Training will start on the first GPU of the cluster that is free.")
        task = ray.remote(num_gpus=1)(_user_error)
        if error_text := ray.get(task.remote(work)):
            raise UserError(error_text)
    return True


def _user_error(work: Callable[[], object]) -> str:
    """A UserError that is raised in a task would reach the user wrapped in Ray's traceback."""
    import ray
    import torch

    context = ray.get_runtime_context()
    gpus = ", ".join(context.get_accelerator_ids()["GPU"])
    say(f"Ray gave it GPU {gpus} of node {context.get_node_id()[:8]}.")
    if not torch.cuda.is_available():
        say("torch cannot use that GPU, so the CPU trains. `cbm-tune cluster check` says why.")
    try:
        work()
    except UserError as error:
        return str(error)
    return ""
