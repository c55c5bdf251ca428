"""The locations of the node's cache and of results."""

import os
from pathlib import Path

from cbmtune.cluster.ray_internals import is_uploaded
from cbmtune.cluster.storage.uris import open_store


def cache_home() -> Path:
    """This node's cache, shared by all its processes. It may not exist yet."""
    if chosen := os.environ.get("CBM_TUNE_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cbm-tune"


def resolve_output(path_or_uri: str) -> str:
    """An absolute location for results, and never one that Ray deletes after the job."""
    store = open_store(path_or_uri)
    if store.remote or not is_uploaded(Path.cwd()):
        return store.uri
    return open_store(Path.home() / Path(path_or_uri).expanduser()).uri
