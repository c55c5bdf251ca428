"""A Parquet or `.npy` file with the embeddings of many subjects, which may exceed memory."""

import re
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from natsort import natsorted
from numpy.typing import NDArray

from cbmtune.cluster.errors import UserError
from cbmtune.cluster.storage.paths import cache_home
from cbmtune.datasets.cache import disk_errors
from cbmtune.datasets.images.embeddings import load_npy
from cbmtune.datasets.images.frames import File
from cbmtune.datasets.spreadsheet.readers import PARQUET, open_parquet
from cbmtune.datasets.words import normalise, some

_ROWS_AT_ONCE = 1024
_NUMBERED = re.compile(r"(.*?)\d+")


@dataclass(frozen=True)
class EmbeddingFile:
    path: Path
    rows: NDArray[Any]
    """[rows, width], or [rows, views, width], mapped from the disk."""
    blank: Collection[int] = ()
    """The rows that have no embedding."""
    others: Sequence[str] = ()
    """The file's columns of text or whole numbers, any of which may hold ids."""
    columns: str = ""
    """Those that hold the embedding, in words."""


def read_embeddings(path: Path, chosen: str | None, taken: Collection[str]) -> EmbeddingFile:
    """`chosen` is a pattern for the embedding's columns. Those in `taken` are never among them."""
    if path.suffix.lower() in PARQUET:
        return _from_parquet(path, chosen, set(map(normalise, taken)))
    if path.suffix.lower() != ".npy":
        raise UserError(
            f"{path} is not a .parquet or .npy file. Save the embeddings with numpy.save or "
            "DataFrame.to_parquet."
        )
    rows = load_npy(File(path))
    if rows.ndim < 2:
        raise UserError(
            f"{path} holds a single vector. Give a file with a row for each subject, or a "
            "pattern such as '{case}.npy'."
        )
    return EmbeddingFile(path, rows)


def _from_parquet(path: Path, chosen: str | None, taken: set[str]) -> EmbeddingFile:
    with open_parquet(path) as file:
        fields = list(file.schema_arrow)
        names = _columns(path, fields, chosen, taken)
        others = [
            field.name
            for field in fields
            if field.name not in names
            and not (pa.types.is_floating(field.type) or pa.types.is_nested(field.type))
        ]
        batches = file.iter_batches(_ROWS_AT_ONCE, columns=names, use_threads=False)
        rows, blank = _spooled(path, (_numbers(path, batch.select(names)) for batch in batches))
    columns = f"column {names[0]}" if len(names) == 1 else f"columns {names[0]} to {names[-1]}"
    return EmbeddingFile(path, rows, blank, others, columns)


def _columns(
    path: Path, fields: Sequence[pa.Field], chosen: str | None, taken: set[str]
) -> list[str]:
    """A column of lists, or a family of numbered columns such as f0, f1 and so on."""
    lists = [field.name for field in fields if _holds_lists(field.type)]
    numbers = natsorted(
        f.name for f in fields if _is_number(f.type) and normalise(f.name) not in taken
    )
    families = defaultdict(list)
    for name in numbers:
        if match := _NUMBERED.fullmatch(name):
            families[f"{match[1]}[0-9]*"].append(name)
    found = {name: [name] for name in lists} | {p: own for p, own in families.items() if own[1:]}
    if chosen:
        found = {name: [name] for name in lists if fnmatchcase(name, chosen)}
        if matching := [name for name in numbers if fnmatchcase(name, chosen)]:
            found[chosen] = matching
    if len(found) == 1:
        return next(iter(found.values()))
    if found:
        raise UserError(
            f"{path.name} holds several embeddings: {some(list(found))}. Choose one, as in "
            f"--embedding-columns '{next(iter(found))}'."
        )
    wanted = f"numeric column like '{chosen}'" if chosen else "column of lists, or numbered columns"
    raise UserError(
        f"{path.name} has no {wanted}. Name those that hold the embedding with "
        f"--embedding-columns, in which * is any text. It has: {some([f.name for f in fields])}."
    )


def _is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_floating(kind) or pa.types.is_integer(kind))


def _holds_lists(kind: pa.DataType) -> bool:
    kind = kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind
    lists = pa.ListType | pa.LargeListType | pa.FixedSizeListType
    return isinstance(kind, lists) and _is_number(kind.value_type)


def _numbers(path: Path, batch: pa.RecordBatch) -> tuple[NDArray[np.bool_], NDArray[Any]]:
    """Which rows have an embedding, and those embeddings. A null within one becomes NaN."""
    import pyarrow.compute as pc

    if not _holds_lists((lists := batch.column(0)).type):
        values = np.asarray(batch.to_tensor(null_to_nan=True))
        filled = ~np.isnan(values).all(1)
        return filled, values[filled]
    lists = lists.storage if isinstance(lists, pa.ExtensionArray) else lists
    lengths = np.asarray(pc.list_value_length(lists).fill_null(0))
    _require_one_width(path, lengths[lengths > 0])
    values = np.asarray(lists.flatten())
    return lengths > 0, values.reshape(np.count_nonzero(lengths), lengths.max())


def _require_one_width(path: Path, widths: NDArray[Any]) -> None:
    if len(set(widths.tolist())) > 1:
        raise UserError(
            f"{path.name} has embeddings of {widths.min():,} and of {widths.max():,} numbers. "
            "Give each view a row of its own, all of one length."
        )


def _spooled(
    path: Path, batches: Iterator[tuple[NDArray[np.bool_], NDArray[Any]]]
) -> tuple[NDArray[np.float32], set[int]]:
    """The rows in a nameless file of the cache, where any can be reached, and the blank ones."""
    count, width, blank = 0, 0, set()
    with disk_errors(cache_home()):
        cache_home().mkdir(parents=True, exist_ok=True)
        spool = tempfile.TemporaryFile(dir=cache_home(), buffering=0)  # noqa: SIM115
    with spool:
        for filled, values in batches:
            blank |= set((count + np.flatnonzero(~filled)).tolist())
            if filled.any():
                width = width or values.shape[1]
                _require_one_width(path, np.array([width, values.shape[1]]))
                rows = np.zeros((len(filled), width), np.float32)
                with np.errstate(over="ignore"), disk_errors(cache_home()):
                    rows[filled] = values
                    spool.seek(count * rows[0].nbytes)
                    rows.tofile(spool)
            count += len(filled)
        if not width:
            raise UserError(f"{path} holds no embeddings. Check that it is the right file.")
        spool.truncate(count * width * 4)
        return np.asarray(np.memmap(spool, np.float32, "r", shape=(count, width))), blank
