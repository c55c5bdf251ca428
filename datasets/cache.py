"""Arrays that the processes of a node compute together, once, and then share as memory maps.

An entry is one file: a JSON header, a done flag per row, and the rows. A flag is set only after
its row is on disk, and the kernel drops the locks of a killed process, so others finish its work.
Every user holds a shared lock on the file for as long as it is open or mapped, and eviction takes
only files that it can lock alone.
"""

import fcntl
import hashlib
import json
import math
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from cbmtune.cluster.errors import StorageError, UserError
from cbmtune.cluster.storage.paths import cache_home

DEFAULT_GIGABYTES = 50
_PAGE = 4096
_SMALL = 1e-4
"""An entry under this share of the room evicts nothing. The next larger one makes up for it."""

Fill = Callable[[int, int], NDArray[Any]]


def cached_rows(
    key: str, rows: int, fill: Fill, chunk: int, wait_seconds: float = 0
) -> NDArray[Any]:
    """The read-only array [rows, ...] whose rows start:stop are `fill(start, stop)`.

    `key` must name the content. `fill` is called only for chunks that no process has finished or
    is working on, and may itself use the cache under other keys. Where `fill` is slow to get going,
    `wait_seconds` is how long to leave the work to a process that is already at it.
    """
    if rows == 0:
        return fill(0, 0)
    path = _path(key, rows)
    with disk_errors(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        entry = _Entry.open(path, rows)
    with entry.file:
        entry.wait_for_others(wait_seconds)
        for wait in (False, True):
            for start in range(0, rows, chunk):
                entry.complete(start, min(start + chunk, rows), fill, wait)
        return entry.mapped()


def finished_rows(key: str, rows: int) -> NDArray[Any] | None:
    """What `cached_rows` would give, if the cache has all of it."""
    if not (path := _path(key, rows)).exists():
        return None
    with disk_errors(path.parent):
        entry = _Entry.open(path, rows)
    with entry.file:
        return entry.mapped() if entry.is_done(0, rows) else None


def _path(key: str, rows: int) -> Path:
    name = hashlib.sha256(f"{rows} {key}".encode()).hexdigest()[:32]
    return cache_home() / "rows" / f"{name}.rows"


@dataclass(frozen=True)
class _Layout:
    dtype: str
    shape: list[int]

    @property
    def offset(self) -> int:
        return _PAGE * (1 + math.ceil(self.shape[0] / _PAGE))

    def position(self, row: int) -> int:
        return self.offset + row * math.prod(self.shape[1:]) * np.dtype(self.dtype).itemsize

    @property
    def size(self) -> int:
        return self.position(self.shape[0])


@dataclass(frozen=True)
class _Entry:
    path: Path
    file: BinaryIO
    rows: int

    @classmethod
    def open(cls, path: Path, rows: int) -> "_Entry":
        """Open the entry for use, replacing it first if it is damaged."""
        with _lock(path.with_name("layout.lock")):
            while True:
                file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0)
                fcntl.flock(file, fcntl.LOCK_SH)
                entry = cls(path, file, rows)
                if entry._is_sound():
                    os.utime(path)
                    return entry
                path.unlink()
                file.close()

    def complete(self, start: int, stop: int, fill: Fill, wait: bool) -> None:
        """Fill these rows, unless they are done, or taken and `wait` is false."""
        if self.is_done(start, stop):
            return
        lock = self.path.with_suffix(f".{start}.lock")
        with _lock(lock, wait) as taken:
            if not taken:
                return
            if not self.is_done(start, stop):
                values = np.ascontiguousarray(fill(start, stop))
                assert len(values) == stop - start, "fill returned the wrong number of rows"
                with disk_errors(self.path.parent):
                    self._store(start, values)
            # Safe only now: whoever locks this name next finds the rows done.
            lock.unlink(missing_ok=True)

    def wait_for_others(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not self.is_done(0, self.rows):
            if self._layout() is None:
                return
            time.sleep(0.05)

    def mapped(self) -> NDArray[Any]:
        layout = self._layout()
        assert layout is not None
        return np.memmap(self.file, layout.dtype, "r", layout.offset, tuple(layout.shape))

    def _store(self, start: int, values: NDArray[Any]) -> None:
        layout = _Layout(values.dtype.str, [self.rows, *values.shape[1:]])
        with _lock(self.path.with_name("layout.lock")):
            if self._layout() is None:
                _make_room(self.path.parent, layout.size)
                self.file.truncate(layout.size)
                self._write(0, json.dumps(vars(layout)).encode())
            assert self._layout() == layout, "fill changed its shape or type"
        self._write(layout.position(start), values.reshape(-1).view(np.uint8).data)
        os.fsync(self.file)
        self._write(_PAGE + start, b"\x01" * len(values))

    def _write(self, position: int, content: bytes | memoryview) -> None:
        """Unbuffered: on a full disk, a buffer would fail again when the file is closed."""
        rest = memoryview(content)
        while rest:
            written = os.pwrite(self.file.fileno(), rest, position)
            rest, position = rest[written:], position + written

    def _layout(self) -> _Layout | None:
        header = os.pread(self.file.fileno(), _PAGE, 0).rstrip(b"\0")
        return _Layout(**json.loads(header)) if header else None

    def _is_sound(self) -> bool:
        try:
            layout = self._layout()
        except (ValueError, TypeError):
            return False
        size = os.fstat(self.file.fileno()).st_size
        return size == (layout.size if layout else 0)

    def is_done(self, start: int, stop: int) -> bool:
        return os.pread(self.file.fileno(), stop - start, _PAGE + start).count(1) == stop - start


@contextmanager
def _lock(path: Path, wait: bool = True) -> Iterator[bool]:
    """Hold a file alone, and say whether that worked. Without `wait`, it may not."""
    with disk_errors(path.parent):
        file = path.open("ab")
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            taken = True
        except BlockingIOError:
            taken = False
        yield taken


def _make_room(folder: Path, wanted: int) -> None:
    """Evict idle entries, least recently used first. One larger than the bound still gets in."""
    if wanted < _SMALL * min(_bound(), shutil.disk_usage(folder).free):
        return  # A sweep makes dozens of these, and listing the cache for each would slow it.
    entries = sorted(
        (path.stat().st_mtime, path.stat().st_size, path) for path in folder.glob("*.rows")
    )
    over_bound = sum(size for _, size, _ in entries) + wanted - _bound()
    excess = max(over_bound, wanted - shutil.disk_usage(folder).free)
    for _, size, path in entries:
        if excess <= 0:
            break
        with _lock(path, wait=False) as idle:
            if idle:
                path.unlink()
                excess -= size
    if wanted > (free := shutil.disk_usage(folder).free):
        raise OSError(0, f"{wanted / 1e9:.1f} GB are needed and {free / 1e9:.1f} GB are free")


def _bound() -> float:
    text = os.environ.get("CBM_TUNE_CACHE_GB") or str(DEFAULT_GIGABYTES)
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise UserError(f"CBM_TUNE_CACHE_GB is '{text}'. Set it to a number of gigabytes, such as 50.")


@contextmanager
def disk_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Cannot write the cache in {folder}: {error.strerror}. "
            "Set CBM_TUNE_CACHE to a writable folder with room."
        ) from error
