"""Where caches and results go, whichever process asks."""

import os
from pathlib import Path

from cbmtune.cluster.storage import open_store

REAL_HOME = "CBM_TUNE_HOME"
"""Carries the user's home into processes whose HOME is a private one."""


def real_home() -> Path:
    """The user's own home folder."""
    return Path(os.environ.get(REAL_HOME) or Path.home())


def user_cache() -> Path:
    """The folder in which the user's programs keep their caches."""
    return Path(os.environ.get("XDG_CACHE_HOME") or real_home() / ".cache")


def cache_home() -> Path:
    """This node's cache, shared by all its processes. It may not exist yet."""
    chosen = os.environ.get("CBM_TUNE_CACHE")
    return Path(chosen).expanduser().absolute() if chosen else user_cache() / "cbm-tune"


def resolve_output(path_or_uri: str) -> str:
    """An absolute location for results, and never one that Ray deletes after the job."""
    store = open_store(path_or_uri)
    if store.remote:
        return store.uri
    if path_or_uri.partition("/")[0] == "~":
        return open_store(real_home() / path_or_uri[2:]).uri
    if {"runtime_resources", "working_dir_files"} <= set(Path.cwd().parts):
        return open_store(real_home() / path_or_uri).uri
    return store.uri
