"""A lease on S3. Its holder rewrites one object, each time with a conditional PUT.

No clocks are compared: another driver watches the object, and takes it if it stops changing.
"""

import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from pydantic import BaseModel, ValidationError

from cbmtune.cluster.errors import StorageError, UserError
from cbmtune.cluster.processes import is_running
from cbmtune.cluster.storage.lease_base import (
    LEASE,
    Lease,
    in_use_error,
    taken_over_error,
    this_driver,
)
from cbmtune.cluster.storage.s3 import S3Store
from cbmtune.cluster.storage.s3_client import NotImplementedByStore
from cbmtune.cluster.storage.store import SCRATCH, Store

HEARTBEAT_SECONDS = 3.0
EXPIRY_SECONDS = 20.0
_ATTEMPTS = 5


class _Record(BaseModel):
    holder: str
    machine: str
    pid: int
    started: float
    beat: str  # Makes each write's content, and so its ETag, a new one.


def _machine() -> str:
    """Where a process id has its meaning: containers may share a host name."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()} {namespace.readlink() if namespace.exists() else ''}"


def _etag_format(store: S3Store) -> Callable[[str], str]:
    """Test the store's conditional writes, and return how it wants an ETag written in If-Match.

    Ceph refuses the quotes around an ETag, and R2 has required them. Other stores ignore
    conditions, and would give the lease to every driver that asks.
    """
    name = f"{SCRATCH}{uuid.uuid4().hex}"

    def write(replaces: str | None) -> str | None:
        return store.write_version(name, uuid.uuid4().bytes, replaces)

    working = None
    with suppress(NotImplementedByStore):
        if (first := write(None)) and not write(None):
            formats: list[Callable[[str], str]] = [str, lambda etag: etag.strip('"')]
            working = next((each for each in formats if write(each(first))), None)
            if working and write(working(first)):  # That version is gone, so this had to fail.
                working = None
    store.delete(name)
    if not working:
        raise UserError(
            f"out is {store.uri}, on a store that does not honour conditional writes "
            "(If-None-Match and If-Match), so two sweeps could overwrite each other's run. "
            "Use a folder or another store for `out`."
        )
    return working


class _S3Lease:
    def __init__(self, store: S3Store) -> None:
        self._store = store
        self._format_etag = _etag_format(store)
        self._record = _Record(
            holder=this_driver(),
            machine=_machine(),
            pid=os.getpid(),
            started=psutil.Process().create_time(),
            beat="",
        )
        self._version: str | None = None
        self._content: bytes | None = None
        self._renewed = 0.0
        self._outage: StorageError | None = None
        self._lock = threading.Lock()
        self._released = threading.Event()

    def acquire(self) -> None:
        for _ in range(_ATTEMPTS):
            if self._write():
                threading.Thread(target=self._beat, name="lease", daemon=True).start()
                return
            self._version = self._abandoned_version()
        raise StorageError(
            f"{self._store.uri}/{LEASE}: the store refused {_ATTEMPTS} writes of this lease, which "
            "no running sweep renews. If none is running, delete that object and run again."
        )

    def check(self) -> None:
        # Wall time, which unlike the monotonic clock goes on while a laptop sleeps.
        if time.time() - self._renewed > EXPIRY_SECONDS / 2:
            self._renew()

    def release(self, *, reachable: bool) -> None:
        self._released.set()
        if reachable:
            with suppress(UserError), self._lock:
                if self._rewrite():
                    self._store.delete(LEASE)

    def _beat(self) -> None:
        while not self._released.wait(HEARTBEAT_SECONDS):
            with suppress(UserError):  # `check` meets the same fault, in the driver's thread.
                self._renew()

    def _renew(self) -> None:
        with self._lock:
            if self._outage:  # One thread has waited it out, so the other need not.
                raise self._outage
            try:
                held = self._released.is_set() or self._rewrite()
            except StorageError as error:
                self._outage = error
                raise
            if not held:
                self._renewed = 0.0
                raise taken_over_error(self._store)

    def _rewrite(self) -> bool:
        """Write the lease again, if it is still this driver's. Returns whether it is."""
        # MinIO ignores If-Match where the object is gone, so the write alone would not tell.
        return self._read()[0] == self._content and self._write()

    def _write(self) -> bool:
        """Replace the version last seen. Returns whether the lease is this driver's now."""
        began = time.time()
        record = self._record.model_copy(update={"beat": uuid.uuid4().hex})
        content = record.model_dump_json().encode()
        replaces = self._version and self._format_etag(self._version)
        if version := self._store.write_version(LEASE, content, replaces):
            self._content, self._version, self._renewed = content, version, began
        return bool(version)

    def _read(self) -> tuple[bytes, str | None]:
        try:
            return self._store.read_version(LEASE)
        except FileNotFoundError:
            return b"", None

    def _abandoned_version(self) -> str | None:
        """The version to write over, once its holder has released it or is known to be dead."""
        content, version = self._read()
        try:
            record = _Record.model_validate_json(content)
        except ValidationError:
            return version
        if record.machine == _machine() and not is_running(record.pid, record.started):
            return version
        message = "%s is held by %s. Waiting up to %.0f s to see if that sweep is still running."
        logging.getLogger(__name__).warning(message, self._store.uri, record.holder, EXPIRY_SECONDS)
        deadline = time.monotonic() + EXPIRY_SECONDS
        while time.monotonic() < deadline:
            time.sleep(HEARTBEAT_SECONDS / 6)
            content, latest = self._read()
            if latest is None:
                return None
            if latest != version:
                raise in_use_error(self._store, _Record.model_validate_json(content).holder)
        return version


@contextmanager
def s3_lease(store: Store) -> Iterator[Lease]:
    assert isinstance(store, S3Store)
    held = _S3Lease(store)
    held.acquire()
    reachable = True
    try:
        yield held
    except StorageError:
        reachable = False  # Do not wait out the outage a second time: the lease will expire.
        raise
    finally:
        held.release(reachable=reachable)
