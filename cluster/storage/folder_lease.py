"""A lease on a folder: a file lock, which the operating system drops when its holder dies."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from cbmtune.cluster.storage.folder import disk_errors
from cbmtune.cluster.storage.lease_base import (
    LEASE,
    Lease,
    in_use_error,
    taken_over_error,
    this_driver,
)
from cbmtune.cluster.storage.store import Store


class _FolderLease:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._holder = this_driver().encode()
        store.write(LEASE, self._holder)

    def check(self) -> None:
        with suppress(FileNotFoundError):
            if self._store.read(LEASE) == self._holder:
                return
        raise taken_over_error(self._store)


@contextmanager
def folder_lease(store: Store) -> Iterator[Lease]:
    lock = FileLock(Path(store.uri, f"{LEASE}.lock"), blocking=False, thread_local=False)
    with disk_errors("lock", Path(store.uri)):
        try:
            lock.acquire()
        except Timeout:
            holder = store.read(LEASE).decode() if store.exists(LEASE) else "just starting"
            raise in_use_error(store, holder) from None
    try:
        yield _FolderLease(store)
    finally:
        lock.release()
