"""A lease on S3. Its holder rewrites one object, each time on condition that nobody else has.

No clocks are compared: a newcomer watches the object, and takes it once it has stood still.
"""

import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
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
from cbmtune.cluster.storage.s3_client import Conflict
from cbmtune.cluster.storage.store import Store

HEARTBEAT_SECONDS = 3.0
EXPIRY_SECONDS = 20.0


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


class _S3Lease:
    def __init__(self, store: S3Store) -> None:
        self._store = store
        self._record = _Record(
            holder=this_driver(),
            machine=_machine(),
            pid=os.getpid(),
            started=psutil.Process().create_time(),
            beat="",
        )
        self._version: str | None = None
        self._renewed = 0.0
        self._outage: StorageError | None = None
        self._lock = threading.Lock()
        self._released = threading.Event()

    def acquire(self) -> None:
        while not self._write():
            self._version = self._abandoned_version()
        threading.Thread(target=self._beat, name="lease", daemon=True).start()

    def check(self) -> None:
        # Wall time, which unlike the monotonic clock goes on while a laptop sleeps.
        if time.time() - self._renewed > EXPIRY_SECONDS / 2:
            self._renew()

    def release(self, *, reachable: bool) -> None:
        self._released.set()
        if reachable:
            with suppress(UserError), self._lock:
                if self._write():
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
                held = self._released.is_set() or self._write()
            except StorageError as error:
                self._outage = error
                raise
            if not held:
                self._renewed = 0.0
                raise taken_over_error(self._store)

    def _write(self) -> bool:
        """Replace the version last seen. Returns whether the lease is this driver's now."""
        began = time.time()
        content = self._record.model_copy(update={"beat": uuid.uuid4().hex}).model_dump_json()
        try:
            self._version = self._store.write_version(LEASE, content.encode(), self._version)
        except (Conflict, FileNotFoundError):
            # A write whose answer was lost is sent again, and then conflicts with itself.
            found, version = self._read()
            if found != content.encode():
                return False
            self._version = version
        self._renewed = began
        return True

    def _read(self) -> tuple[bytes, str | None]:
        try:
            return self._store.read_version(LEASE)
        except FileNotFoundError:
            return b"", None

    def _abandoned_version(self) -> str | None:
        """The version to write over, once its holder has let go or is known to be dead."""
        content, version = self._read()
        try:
            record = _Record.model_validate_json(content)
        except ValidationError:
            return version
        if record.machine == _machine() and not is_running(record.pid, record.started):
            return version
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
