"""The ledger: every proposed configuration and finished fit. All of a run's results derive from it.

An entry is one `.npz` file, never rewritten in place and never a pickle: a JSON record, and arrays.
The zip format's checksums show damage.
"""

import io
import logging
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from typing import Literal, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict

from cbmtune.cbm.config import Config, Stage, digest
from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.evaluation.scoring import CORRECTION_GAP
from cbmtune.cbm.evaluation.sparse_concepts import Sketch
from cbmtune.cluster.errors import StorageError
from cbmtune.cluster.storage.uris import Store

T = TypeVar("T")
U = TypeVar("U")
_log = logging.getLogger(__name__)
_RECORD_BYTES = 1 << 16
"""How much of an entry is read to get its record, which is nearly always shorter."""
_ZIP_HEADER = struct.Struct("<14xI8xHH")
"""A zip member's header: its checksum, and the lengths of its name and its extra field."""


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")


Role = Literal["sampled", "paper", "closed-form", "named", "inherited", "finalist", "reference"]


class Proposal(Record):
    number: int = 0
    """Its place in the order of proposals, which the scheduler gives it."""
    config: Config
    role: Role = "sampled"
    """Why it was proposed. A grid's points count as sampled."""
    row: str = ""
    search: int = 0
    """Which of the run's searches proposed it."""
    epochs: tuple[int, ...] = ()
    """Its epoch counts, if they are not those of the run's first search. It then has an id and fits
    of its own, so that the same settings keep what they scored at the other counts."""
    raced_out: bool = False
    """Its first folds trailed the leader's, so the others are not run."""
    shelved: bool = False
    """It was unfinished when the run went on to a space without it."""

    @property
    def is_followup(self) -> bool:
        """Whether it took its settings from one of the best configurations of the search."""
        return self.role in ("finalist", "reference")

    @property
    def id(self) -> str:
        plain = self._config_id
        return digest([plain, self.epochs])[:10] if self.epochs else plain

    @cached_property
    def _config_id(self) -> str:
        return config_id(self.config)


class Fit(Record):
    """One stage of one configuration on one fold. Scores have an item for each of `epochs`.

    Its arrays, for each of those epochs E, are `metric.E` and `objective.E` (each validation
    subject's influence on the score), likewise `leakage.E` and `correction_gap.E` where the run
    checks corrections, `by_class.E` (the metric of each of several classes), and
    `classes.E` and `concepts.E` (its predictions) unless they are wide.
    A concept stage has no arrays: its result is its weights.
    """

    key: str
    stage: Stage
    fold: int
    status: Literal["done", "pruned", "stopped", "diverged", "failed"] = "done"
    cause: str = ""
    epochs: tuple[int, ...] = ()
    objective: tuple[float, ...] = ()
    scores: dict[str, tuple[float, ...]] = {}
    sketches: tuple[Sketch, ...] = ()
    """Of the sparse concepts, which `objective` and `scores` leave out."""
    losses: tuple[float, ...] = ()
    """The training loss of every epoch that was run."""
    seconds: float = 0.0

    def gap(self, epoch: int) -> float:
        """Its `correction_gap`, which is 0 where that is not measured."""
        gaps = self.scores.get(CORRECTION_GAP)
        return gaps[self.epochs.index(epoch)] if gaps else 0.0

    @property
    def unfinished(self) -> bool:
        """Whether resuming the run takes this fit up again."""
        return self.status in ("stopped", "failed")


class DamagedError(StorageError):
    """A file of the run does not hold what was written."""


def config_id(config: Config) -> str:
    return digest(config.stage_settings(config.stages[-1]))[:10]


def pack(record: str, arrays: Mapping[str, Array]) -> bytes:
    np.savez(file := io.BytesIO(), allow_pickle=False, record=np.bytes_(record.encode()), **arrays)
    return file.getvalue()


def unpack(
    store: Store, name: str, wanted: Callable[[str], bool] = lambda _: True
) -> tuple[bytes, dict[str, Array]]:
    """A packed file's record, and those of its arrays that are wanted."""
    content = store.read(name)
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            # A damaged length in the index hides members, by making them another's comment.
            if archive.testzip() or any(member.comment for member in archive.infolist()):
                raise zipfile.BadZipFile
        with np.load(io.BytesIO(content)) as file:
            arrays = {key: file[key] for key in file if key != "record" and wanted(key)}
            return file["record"].item(), arrays
    except Exception as error:  # Damaged bytes make the parsers raise errors of many kinds.
        raise DamagedError(
            f"{store.uri}/{name} is damaged. Run the same command again to redo it."
        ) from error


def read_record(store: Store, name: str) -> bytes:
    """A packed file's record, which comes first, without downloading the arrays after it."""
    start = store.read_start(name, _RECORD_BYTES)
    with suppress(Exception):
        checksum, *lengths = _ZIP_HEADER.unpack_from(start)
        member = start[_ZIP_HEADER.size + sum(lengths) :]
        record = np.lib.format.read_array(file := io.BytesIO(member))
        if zlib.crc32(member[: file.tell()]) == checksum:
            return bytes(record.item())
    return unpack(store, name, lambda _: False)[0]  # The record is longer, or it is damaged.


def at_once(store: Store, function: Callable[[T], U], items: Iterable[T]) -> list[U]:
    """Map a function over items, on several threads if the store is a bucket."""
    if not store.remote:
        return [function(item) for item in items]
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(function, items))


class Ledger:
    def __init__(self, run: Store) -> None:
        self.store = run.child("ledger")

    def propose(self, proposal: Proposal) -> None:
        record = proposal.model_dump_json(by_alias=True)
        self.store.write(f"configurations/{proposal.id}.npz", pack(record, {}))

    def enter(self, fit: Fit, arrays: Mapping[str, Array]) -> None:
        self.store.write(f"fits/{fit.key}.npz", pack(fit.model_dump_json(), arrays))

    def forget(self, key: str) -> None:
        """Delete a fit's entry, so that the sweep makes the fit again."""
        self.store.delete(f"fits/{key}.npz")

    def arrays(self, key: str, wanted: Callable[[str], bool]) -> dict[str, Array]:
        return unpack(self.store, f"fits/{key}.npz", wanted)[1]

    def proposals(self) -> list[Proposal]:
        found = self._read(Proposal.model_validate_json, self.store.list("configurations/"))
        return sorted(found, key=lambda proposal: proposal.number)

    def fits(self, keys: Iterable[str] | None = None, verify: bool = False) -> list[Fit]:
        """Those of the given fits, or of all, that are in the ledger with a whole record.

        `verify` is for the sweep that holds the run. It checks the arrays too, and deletes damaged
        entries, whose records alone might pass for whole.
        """
        names = self.store.list("fits/") if keys is None else [f"fits/{key}.npz" for key in keys]
        return self._read(Fit.model_validate_json, names, verify)

    def _read(self, parse: Callable[[bytes], T], names: list[str], verify: bool = False) -> list[T]:
        def read(name: str) -> T | None:
            try:
                if verify:
                    return parse(unpack(self.store, name, lambda _: False)[0])
                return parse(read_record(self.store, name))
            except FileNotFoundError:
                return None
            except DamagedError:
                _log.warning("%s/%s is damaged, and will be redone.", self.store.uri, name)
                if verify:
                    self.store.delete(name)
                return None

        return [entry for entry in at_once(self.store, read, names) if entry is not None]
