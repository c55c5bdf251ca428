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
    """Whether `ray up` or KubeRay started the node. Both label its group, and can autoscale."""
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
