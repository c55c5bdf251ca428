"""One way to read and write files, whether they are in a folder or on S3."""

import re
from pathlib import Path

from cbmtune.cluster.errors import UserError
from cbmtune.cluster.storage.folder import FolderStore
from cbmtune.cluster.storage.store import Store

__all__ = ["Store", "open_file", "open_store"]

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/|s3:", re.IGNORECASE)
_S3_URI = re.compile(r"s3://(?P<bucket>[A-Za-z0-9][A-Za-z0-9._-]*)(?P<prefix>(/[^/]+)*)/*")


def open_store(uri: str | Path) -> Store:
    """The store at a folder or an `s3://` URI. Nothing is read or created yet."""
    text = str(uri)
    if not text.strip():
        raise UserError("The location is empty. Give a folder or s3://BUCKET/PREFIX.")
    if not _SCHEME.match(text):
        return FolderStore(Path(text).expanduser().resolve())
    if not (match := _S3_URI.fullmatch(text)):
        raise UserError(f"'{text}' is not a usable location. Give a folder or s3://BUCKET/PREFIX.")
    from cbmtune.cluster.storage.s3 import S3Store

    return S3Store(match["bucket"], match["prefix"].strip("/"))


def open_file(uri: str | Path) -> tuple[Store, str]:
    """The store that a file is in, and its name there."""
    whole = open_store(uri).uri
    folder, _, name = whole.rpartition("/")
    if str(uri).endswith("/") or Path(whole).is_dir() or folder == "s3:/":
        raise UserError(f"{whole} is a folder. Give the name of a file.")
    return open_store(f"{folder}/"), name
