"""A store in a local or shared folder."""

import builtins
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from stat import S_ISREG
from typing import Any, BinaryIO

from cbmtune.cluster.errors import StorageError
from cbmtune.cluster.storage.store import SCRATCH, Store

_ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


@contextmanager
def disk_errors(action: str, path: Path) -> Iterator[None]:
    """Report a full disk, a missing permission and the like as a StorageError."""
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Cannot {action} {path}: {error.strerror or error}. Fix that or use another folder."
        ) from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole and on disk."""
    partial = path.with_name(f"{SCRATCH}{uuid.uuid4().hex}")
    with disk_errors("write", path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


class FolderStore(Store):
    remote = False

    def __init__(self, root: str | Path) -> None:
        self.root = Path(root)
        self.uri = str(root)

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[str]]:
        return FolderStore, (self.uri,)

    def child(self, name: str) -> Store:
        return FolderStore(self.root / name)

    def read(self, name: str) -> bytes:
        return self.read_start(name, -1)

    def read_start(self, name: str, size: int) -> bytes:
        with self._open(name) as file, disk_errors("read", self.root / name):
            return file.read(size)

    def write(self, name: str, data: bytes) -> None:
        with replacing(self.root / name) as file:
            file.write(data)

    def stamp(self, name: str) -> str | None:
        with disk_errors("read", self.root / name), suppress(*_ABSENT):
            if S_ISREG((status := (self.root / name).stat()).st_mode):
                return f"{status.st_size} {status.st_mtime_ns}"
        return None

    def list(self, prefix: str = "") -> builtins.list[str]:
        names = (
            Path(folder, file).relative_to(self.root).as_posix()
            for folder, _, files in os.walk(self.root / prefix.rpartition("/")[0])
            for file in files
            if not file.startswith(SCRATCH)
        )
        return sorted(name for name in names if name.startswith(prefix))

    def delete(self, name: str) -> None:
        with disk_errors("delete", self.root / name):
            (self.root / name).unlink(missing_ok=True)

    def upload(self, name: str, source: Path) -> None:
        with source.open("rb") as original, replacing(self.root / name) as copy:
            shutil.copyfileobj(original, copy)

    def download(self, name: str, target: Path) -> None:
        with self._open(name) as original, replacing(target) as copy:
            shutil.copyfileobj(original, copy)

    def _open(self, name: str) -> BinaryIO:
        path = self.root / name
        with disk_errors("read", path):
            try:
                return path.open("rb")
            except _ABSENT:
                pass
        raise FileNotFoundError(str(path))
