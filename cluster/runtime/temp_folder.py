"""Ray's temporary folder, under a name short enough for the Unix sockets that Ray puts in it."""

import os
import secrets
import shutil
import sys
import tempfile
from pathlib import Path

from cbmtune.cluster.errors import UserError

_LONGEST_NAME = 28
"""A socket's path may have 103 bytes on macOS and 107 on Linux, and Ray adds up to 75."""


def temp_root(*, private: bool = False) -> Path:
    """RAY_TMPDIR, or else the system's temporary folder, as Ray's own commands choose it."""
    # No command has to find a private node, and TMPDIR may be a network disk that has no sockets.
    system = tempfile.gettempdir() if sys.platform == "linux" and not private else "/tmp"
    return Path(os.environ.get("RAY_TMPDIR") or system).expanduser().resolve()


def create(*, private: bool) -> Path:
    """A node's temporary folder, or a link to it in /tmp where its own name is too long.

    A private node gets a new folder inside `temp_root`. A head uses that itself, where Ray's
    commands look for it.
    """
    folder = root = temp_root(private=private)
    try:
        root.mkdir(parents=True, exist_ok=True)
        if private:
            folder = Path(tempfile.mkdtemp(prefix="cbm-", dir=root))
        if len(os.fsencode(folder)) <= _LONGEST_NAME:
            return folder
        (link := Path("/tmp", f"cbm-{secrets.token_hex(4)}")).symlink_to(folder)
    except OSError as error:
        raise UserError(
            f"Ray's temporary files cannot go in {root}: {error}. "
            "Set RAY_TMPDIR to a folder with a short name that you can write to."
        ) from error
    return link


def remove(folder: Path, *, private: bool) -> None:
    """Undo `create`. A head's logs stay."""
    if private:
        shutil.rmtree(folder.resolve(), ignore_errors=True)
    if folder.is_symlink():
        folder.unlink(missing_ok=True)
