"""Finding folders that some node cannot see, at a sweep's start and on nodes that join later."""

import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from cbmtune.cluster.errors import UserError
from cbmtune.cluster.runtime.nodes import living_nodes, on_nodes
from cbmtune.cluster.storage.folder import disk_errors
from cbmtune.cluster.storage.store import SCRATCH
from cbmtune.cluster.storage.uris import Store, open_store


@dataclass(frozen=True)
class _Place:
    what: str
    store: Store
    witness: Path | None
    """What a node finds only if it sees this very folder. A bucket needs none."""

    def problem(self) -> str | None:
        if self.witness is None or os.access(self.witness, os.R_OK):
            return None
        return (
            f"{self.what} is the folder {self.store.uri}, which node {socket.gethostname()} "
            "cannot see. Use an s3:// URI, or a folder that every node mounts at the same path."
        )


@dataclass(frozen=True)
class Reach:
    """The stores that the driver reaches. A node that receives them waits out their outages."""

    places: tuple[_Place, ...]

    def require(self) -> None:
        """Raise a UserError unless this node sees them too."""
        for place in self.places:
            if problem := place.problem():
                raise UserError(problem)


@contextmanager
def reach(data: str | None, out: str) -> Iterator[Reach]:
    """Nothing is written to `data`: any copy will do, since its fingerprint is checked."""
    with _witnessed("out", open_store(out)) as written:
        stores = [open_store(data)] if data else []
        read = (
            _Place("data", store, None if store.remote else Path(store.uri)) for store in stores
        )
        yield Reach((*read, written))


def require_visible(uri: str, what: str) -> None:
    """Refuse a folder that another node cannot see. `what` is the setting that named it."""
    import ray

    store = open_store(uri)
    here = ray.get_runtime_context().get_node_id()
    others = [node for node in living_nodes() if node["NodeID"] != here]
    if store.remote or not others:
        return
    with _witnessed(what, store) as place:
        problems = on_nodes(others, _Place.problem, place)
    if problem := next(filter(None, problems), None):
        raise UserError(problem)


@contextmanager
def _witnessed(what: str, store: Store) -> Iterator[_Place]:
    if store.remote:
        yield _Place(what, store, None)
        return
    witness = next(path for path in (Path(store.uri), *Path(store.uri).parents) if path.is_dir())
    with ExitStack() as stack:
        if os.access(witness, os.W_OK):
            # A folder of the same name on another disk will not hold this new file.
            with disk_errors("write", witness):
                handle, name = tempfile.mkstemp(prefix=SCRATCH, dir=witness)
            os.close(handle)
            witness = Path(name)
            stack.callback(witness.unlink, missing_ok=True)
        yield _Place(what, store, witness)
