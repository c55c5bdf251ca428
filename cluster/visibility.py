"""Run something on every node, and with that, find folders that some node cannot see."""

import os
import socket
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

from cbmtune.cluster.errors import UserError
from cbmtune.cluster.storage import open_store
from cbmtune.cluster.store import SCRATCH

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


def require_visible(uri: str, what: str) -> None:
    """Refuse a folder that another node cannot see. `what` is the setting that named it."""
    import ray

    store = open_store(uri)
    here = ray.get_runtime_context().get_node_id()
    others = [node for node in living_nodes() if node["NodeID"] != here]
    if store.remote or not others:
        return
    witness = next(path for path in (Path(store.uri), *Path(store.uri).parents) if path.is_dir())
    with ExitStack() as stack:
        if os.access(witness, os.W_OK):
            # A folder of the same name on another disk will not hold this new file.
            probe = stack.enter_context(tempfile.NamedTemporaryFile(prefix=SCRATCH, dir=witness))
            witness = Path(probe.name)
        blind = [name for name in on_nodes(others, _name_if_blind, witness) if name]
    if blind:
        raise UserError(
            f"{what} is the folder {store.uri}, which node {blind[0]} cannot see. "
            "Use an s3:// URI, or a folder that every node mounts at the same path."
        )


def _name_if_blind(path: Path) -> str | None:
    return None if os.access(path, os.R_OK) else socket.gethostname()
