"""One driver per run: a file lock in a folder, and a renewed conditional write on S3."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Protocol

from filelock import FileLock, Timeout

from cbmtune.cluster.errors import UserError
from cbmtune.cluster.storage.folder import disk_errors
from cbmtune.cluster.storage.store import SCRATCH, Store

LEASE = f"{SCRATCH}lease"


class Lease(Protocol):
    def check(self) -> None:
        """Raise a UserError if the run now belongs to another driver. Cheap to call often."""


def lease(store: Store) -> AbstractContextManager[Lease]:
    """Hold the run in `store`, or raise a UserError that names the driver that does."""
    if not store.remote:
        return _folder_lease(store)
    from cbmtune.cluster.storage.s3_lease import s3_lease

    return s3_lease(store)


def this_driver() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}, since {time.strftime('%F %T %Z')}"


def refusal(store: Store, holder: str) -> UserError:
    return UserError(
        f"{store.uri} is in use by another sweep ({holder}). "
        "Wait for it, stop it, or choose another `out`."
    )


def loss(store: Store) -> UserError:
    return UserError(
        f"{store.uri} was removed or taken over by another sweep, so this one stops. "
        "Run the same command again to resume."
    )


class _FolderLease:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._holder = this_driver().encode()
        store.write(LEASE, self._holder)

    def check(self) -> None:
        with suppress(FileNotFoundError):
            if self._store.read(LEASE) == self._holder:
                return
        raise loss(self._store)


@contextmanager
def _folder_lease(store: Store) -> Iterator[Lease]:
    """The system drops the lock when its holder dies."""
    lock = FileLock(Path(store.uri, f"{LEASE}.lock"), blocking=False, thread_local=False)
    with disk_errors("lock", Path(store.uri)):
        try:
            lock.acquire()
        except Timeout:
            holder = store.read(LEASE).decode() if store.exists(LEASE) else "just starting"
            raise refusal(store, holder) from None
    try:
        yield _FolderLease(store)
    finally:
        lock.release()
