"""Checking the place for a new model, before any work goes into that model."""

from pathlib import Path

from cbmtune.cluster.errors import UserError
from cbmtune.cluster.storage.paths import resolve_output
from cbmtune.cluster.storage.uris import Store, open_store


def model_store(out: str | Path, overwrite: bool) -> Store:
    """The store at `out`, once it has taken a file."""
    store = open_store(resolve_output(str(out)))
    if not overwrite and store.exists("model.json"):
        raise UserError(f"{store.uri} already holds a model. Choose another, or pass --overwrite.")
    store.require_writable()
    return store
