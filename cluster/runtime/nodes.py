"""The nodes of the connected cluster: what they offer, and running something on each."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")


def living_nodes() -> list[dict[str, Any]]:
    """Ray's records of the nodes that are up."""
    import ray

    return [node for node in ray.nodes() if node["Alive"]]


def on_nodes(
    nodes: Sequence[dict[str, Any]], function: Callable[..., T], *arguments: object
) -> list[T]:
    """Call `function` once on each node, however busy that node is."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    task = ray.remote(num_cpus=0)(function)
    places = (NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes)
    calls = [task.options(scheduling_strategy=place).remote(*arguments) for place in places]
    return list(ray.get(calls))


def is_managed(node: dict[str, Any]) -> bool:
    """Whether `ray up` or KubeRay started it. Both name its group, and can start more."""
    return bool(node["Labels"].get("ray.io/node-group"))


@contextmanager
def demand(bundle: dict[str, float]) -> Iterator[None]:
    """Show an autoscaler that these resources are wanted. The demand ends with this process."""
    from ray.util import placement_group, remove_placement_group

    group = placement_group([bundle])
    try:
        yield
    finally:
        remove_placement_group(group)


def autoscaler_refuses() -> bool:
    """Whether Ray's autoscaler has found a waiting placement group that it cannot provide for."""
    from ray.core.generated import autoscaler_pb2
    from ray.experimental.internal_kv import internal_kv_get_gcs_client

    status = internal_kv_get_gcs_client().get_cluster_status()
    reply = autoscaler_pb2.GetClusterStatusReply.FromString(status)  # type: ignore[attr-defined]
    return bool(reply.autoscaling_state.infeasible_gang_resource_requests)
