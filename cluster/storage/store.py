"""The interface of a folder and of an S3 prefix. Names are relative paths, joined by `/`."""

import builtins
import uuid
from abc import ABC, abstractmethod
from pathlib import Path

SCRATCH = ".cbm-tune-"
"""The name prefix of half-written files, leases and probes, which `Store.list` leaves out."""


class Store(ABC):
    """A tree of files. Safe to share between threads, and pickles without credentials."""

    uri: str
    remote: bool

    @abstractmethod
    def child(self, name: str) -> "Store":
        """The store at `name` inside this one."""

    @abstractmethod
    def read(self, name: str) -> bytes:
        """The file's content. Raises FileNotFoundError when it is absent."""

    @abstractmethod
    def read_start(self, name: str, size: int) -> bytes:
        """Like `read`, but no more than the first `size` bytes."""

    @abstractmethod
    def write(self, name: str, data: bytes) -> None:
        """Create or replace a file. A reader sees all of it or none of it."""

    @abstractmethod
    def stamp(self, name: str) -> str | None:
        """A short text that changes whenever the file does, or None if there is no such file."""

    def exists(self, name: str) -> bool:
        """Whether a file has this name."""
        return self.stamp(name) is not None

    @abstractmethod
    def list(self, prefix: str = "") -> builtins.list[str]:
        """The sorted names of all files, at any depth, that start with `prefix`."""

    @abstractmethod
    def delete(self, name: str) -> None:
        """Remove a file, if it is there."""

    @abstractmethod
    def upload(self, name: str, source: Path) -> None:
        """Like `write`, from a local file of any size."""

    @abstractmethod
    def download(self, name: str, target: Path) -> None:
        """Like `read`, into a local file that appears only when it is whole."""

    def require_writable(self) -> None:
        """Write a file and delete it, which raises a StorageError if that cannot be done."""
        self.write(name := f"{SCRATCH}{uuid.uuid4().hex}", b"")
        self.delete(name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.uri!r})"

    def __str__(self) -> str:
        return self.uri

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Store) and other.uri == self.uri

    def __hash__(self) -> int:
        return hash(self.uri)
