"""Checking that every node sees a sweep's folders: at its start, and when a node joins."""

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
class _Location:
    setting: str
    store: Store
    marker: Path | None
    """A file that a node finds only if it sees this very folder. A bucket needs none."""

    def problem(self) -> str | None:
        if self.marker is None or os.access(self.marker, os.R_OK):
            return None
        return (
            f"{self.setting} is the folder {self.store.uri}, which node {socket.gethostname()} "
            "cannot see. Use an s3:// URI, or a folder that every node mounts at the same path."
        )


@dataclass(frozen=True)
class SharedStores:
    """A sweep's `data` and `out`, sent along with each task so that its node can check them."""

    locations: tuple[_Location, ...]

    def require(self) -> None:
        """Raise a UserError unless this node sees them too."""
        for location in self.locations:
            if problem := location.problem():
                raise UserError(problem)


@contextmanager
def shared_stores(data: str | None, out: str) -> Iterator[SharedStores]:
    """Only `out` gets a marker. Any copy of `data` will do, since its fingerprint is checked."""
    with _marked("out", open_store(out)) as written:
        stores = [open_store(data)] if data else []
        read = (
            _Location("data", store, None if store.remote else Path(store.uri)) for store in stores
        )
        yield SharedStores((*read, written))


def require_visible(uri: str, setting: str) -> None:
    """Refuse a folder that another node cannot see. `setting` is its key in the spec."""
    import ray

    store = open_store(uri)
    here = ray.get_runtime_context().get_node_id()
    others = [node for node in living_nodes() if node["NodeID"] != here]
    if store.remote or not others:
        return
    with _marked(setting, store) as location:
        try:
            problems = on_nodes(others, _Location.problem, location)
        except ray.exceptions.RayError:
            # Ray lists a lost node as alive for some seconds. It need not see anything.
            if {n["NodeID"] for n in others} <= {n["NodeID"] for n in living_nodes()}:
                raise
            return require_visible(uri, setting)
    if problem := next(filter(None, problems), None):
        raise UserError(problem)


@contextmanager
def _marked(setting: str, store: Store) -> Iterator[_Location]:
    if store.remote:
        yield _Location(setting, store, None)
        return
    marker = next(path for path in (Path(store.uri), *Path(store.uri).parents) if path.is_dir())
    with ExitStack() as stack:
        if os.access(marker, os.W_OK):
            # A folder of the same name on another disk will not hold this new file.
            with disk_errors("write", marker):
                handle, name = tempfile.mkstemp(prefix=SCRATCH, dir=marker)
            os.close(handle)
            marker = Path(name)
            stack.callback(marker.unlink, missing_ok=True)
        yield _Location(setting, store, marker)
