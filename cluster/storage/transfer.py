"""Copying files from one store to another: each is checked, and a repeat copies only the rest.

The target keeps a journal of the files that were checked, with their stamps in both stores.
"""

import hashlib
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import NamedTuple

from pydantic import BaseModel, ValidationError

from cbmtune.cluster.errors import StorageError, UserError
from cbmtune.cluster.storage.store import SCRATCH, Store

JOURNAL = f"{SCRATCH}copy"
_JOURNAL_SECONDS = 5.0


@dataclass(frozen=True)
class Contents:
    """The files that make up a data set, a run or a model."""

    checksums: Mapping[str, str | None]
    """Each file's SHA-256, where the source has a record of it."""
    last: Sequence[str]
    """The files whose presence says that the whole is there. They are copied last, in order."""


@dataclass(frozen=True)
class Copied:
    """What a copy did. `files` counts them all, `transferred` those that were not there yet."""

    target: str
    files: int
    transferred: int
    bytes: int


class _Stamps(NamedTuple):
    source: str | None
    target: str | None


class _Journal(BaseModel):
    source: str
    files: dict[str, _Stamps] = {}


def copy_files(
    source: Store,
    target: Store,
    contents: Callable[[], Contents],
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Copied:
    """Make `target` hold the files of `contents()`. Only an earlier copy's files are replaced."""
    if f"{target.uri}/".startswith(f"{source.uri}/") or source.uri.startswith(f"{target.uri}/"):
        raise UserError(f"{source.uri} and {target.uri} overlap. Choose another target.")
    with ExitStack() as stack:
        pool = ThreadPoolExecutor(4)
        stack.callback(pool.shutdown, cancel_futures=True)
        return _Copy(source, target, contents, pool).run(progress)


class _Copy:
    def __init__(
        self,
        source: Store,
        target: Store,
        contents: Callable[[], Contents],
        pool: ThreadPoolExecutor,
    ) -> None:
        self.source, self.target, self.pool, self.list_contents = source, target, pool, contents
        self.contents = contents()
        self.stamps = self._stamps(source, list(self.contents.checksums))
        self.journal = _Journal(source=source.uri)
        with suppress(FileNotFoundError, ValidationError):
            if (found := _Journal.model_validate_json(target.read(JOURNAL))).source == source.uri:
                self.journal = found
        self.sizes: list[int] = []

    def run(self, progress: Callable[[int, int], None]) -> Copied:
        present = self._audit_target()
        stale = [n for n in present if self.journal.files[n].source != self.stamps.get(n, "")]
        if stale or present != self.stamps.keys():
            # Until its last files are back, nothing takes the target for whole.
            for name in dict.fromkeys([*reversed(self.contents.last), *stale]):
                if name in present:
                    self.target.delete(name)
                    present.remove(name)
            wanted = [n for n in self.stamps if n not in present and n not in self.contents.last]
            try:
                self._copy_all(wanted, progress)
                self._require_unchanged_source()
                for name in self.contents.last:
                    self._copy(name)
            finally:
                with suppress(StorageError):  # Without it, a repeat compares the files' contents.
                    self._save_journal()
        return Copied(self.target.uri, len(self.stamps), len(self.sizes), sum(self.sizes))

    def _audit_target(self) -> set[str]:
        """The target's files, all of which must be in the journal or equal to the source's."""
        stamps = self._stamps(self.target, visible(self.target.list()))
        known = {n: s for n, s in self.journal.files.items() if s.target == stamps.get(n, "")}
        unknown = [name for name in stamps if name not in known]
        for name, same in zip(unknown, self.pool.map(self._is_same, unknown), strict=True):
            if not same:
                raise UserError(
                    f"{self.target.uri} holds {name}, which is not a copy of a file in "
                    f"{self.source.uri}. Nothing was changed. Choose a new target."
                )
            known[name] = _Stamps(self.stamps[name], stamps[name])
        self.journal.files = known
        return set(known)

    def _is_same(self, name: str) -> bool:
        return bool(self.stamps.get(name)) and (
            _sha256(self.target.read(name))
            == (self.contents.checksums[name] or _sha256(self._read(name)))
        )

    def _copy_all(self, names: Sequence[str], progress: Callable[[int, int], None]) -> None:
        saved = time.monotonic()
        futures = [self.pool.submit(self._copy, name) for name in names]
        for done, future in enumerate(as_completed(futures), 1):
            future.result()
            progress(done, len(names))
            if time.monotonic() > saved + _JOURNAL_SECONDS:
                self._save_journal()
                saved = time.monotonic()

    def _copy(self, name: str) -> None:
        recorded = self.contents.checksums[name]
        for _ in range(2):
            content = self._read(name)
            # With no checksum on record, a second reading checks the first.
            if (checksum := _sha256(content)) != (recorded or _sha256(self._read(name))):
                fault = self._damaged(name) if recorded else self._changed(name)
                continue
            self.target.write(name, content)
            if _sha256(self.target.read(name)) == checksum:
                self.journal.files[name] = _Stamps(self.stamps[name], self.target.stamp(name))
                self.sizes.append(len(content))
                return
            self.target.delete(name)
            fault = StorageError(
                f"{self.target.uri}/{name} twice read back otherwise than it was written. "
                "Check that disk or store, and run the same command again."
            )
        raise fault

    def _read(self, name: str) -> bytes:
        try:
            return self.source.read(name)
        except FileNotFoundError:
            raise (self._changed if self.stamps[name] else self._damaged)(name) from None

    def _require_unchanged_source(self) -> None:
        now = self._stamps(self.source, list(self.list_contents().checksums))
        if changed := now.items() ^ self.stamps.items():
            raise self._changed(min(name for name, _ in changed))

    def _damaged(self, name: str) -> StorageError:
        return StorageError(
            f"{self.source.uri}/{name} is missing or fails its checksum. "
            "Restore it, and run the same command again."
        )

    def _changed(self, name: str) -> StorageError:
        return StorageError(
            f"{self.source.uri}/{name} changed during the copy. "
            "If a sweep is writing there, run the same command again when it has ended."
        )

    def _stamps(self, store: Store, names: Sequence[str]) -> dict[str, str | None]:
        return dict(zip(names, self.pool.map(store.stamp, names), strict=True))

    def _save_journal(self) -> None:
        snapshot = _Journal(source=self.source.uri, files=self.journal.files.copy())
        self.target.write(JOURNAL, snapshot.model_dump_json().encode())


def visible(names: Sequence[str]) -> list[str]:
    """The names without hidden files and folders, such as the .DS_Store that macOS leaves."""
    return [name for name in names if "/." not in f"/{name}"]


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
