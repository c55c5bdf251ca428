"""CSV, TSV, Excel and Parquet files as columns of text.

The header, the delimiter and the sheet are all found one way: by looking for the row that holds
the columns which the user named.
"""

import csv
import io
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, time
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cbmtune.cluster.errors import UserError, nearest
from cbmtune.datasets.words import fold

MAX_BYTES = 200_000_000
PATIENT_COLUMN = re.compile(
    r"(patient|subject|participant|case)[ _.-]?(id|no|nr|number)?|mrn", re.I
)
_HEADER_WITHIN = 100
_SPREADSHEETS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")

Rows = Iterator[Sequence[str]]


class MissingColumn(UserError):
    """A table lacks a column that was named."""


class _OpenQuote(UserError):
    pass


@dataclass(frozen=True)
class Table:
    """Rows of text. `places` names each row in messages, and `folders` anchors its patterns."""

    columns: Mapping[str, Sequence[str]]
    places: Sequence[str]
    folders: Sequence[Path]
    splits: Sequence[str] = ()
    certainties: Mapping[str, NDArray[np.float32]] = field(default_factory=dict)
    unwanted_images: frozenset[str] = frozenset()

    def __len__(self) -> int:
        return len(self.places)

    def column(self, name: str) -> Sequence[str]:
        if name in self.columns:
            return self.columns[name]
        for key, cells in self.columns.items():
            if fold(key) == fold(name):
                return cells
        raise MissingColumn(f"There is no column '{name}'. {nearest(name, self.columns)}")


def read_splits(paths: Mapping[str, Path], wanted: Sequence[str], sheet: str | None) -> Table:
    """Several tables as one, each of them a split."""
    tables = {split: read_table(path, wanted, sheet) for split, path in paths.items()}
    parts = list(tables.values())
    names = [name for name in parts[0].columns if all(name in part.columns for part in parts)]
    return Table(
        columns={name: [cell for part in parts for cell in part.columns[name]] for name in names},
        places=[place for part in parts for place in part.places],
        folders=[folder for part in parts for folder in part.folders],
        splits=[split for split, part in tables.items() for _ in part.places],
    )


def read_table(path: Path, wanted: Sequence[str], sheet: str | None = None) -> Table:
    """The wanted columns and any that names patients, without title, header and empty rows."""
    suffix = path.suffix.lower()
    if sheet is not None and suffix not in _SPREADSHEETS:
        raise UserError(f"{path} is not a workbook, so it has no sheets. Leave out --sheet.")
    if suffix in _SPREADSHEETS:
        readings = _sheets(path, sheet)
    elif suffix in (".parquet", ".pq"):
        readings = [(path.name, partial(_parquet_rows, path, read_bytes(path)))]
    else:
        text = read_text(path)
        readings = [(path.name, partial(_text_rows, path, text, mark)) for mark in ",;\t|"]

    headers = [_Header.find(name, rows, wanted) for name, rows in readings]
    best = max(headers, key=lambda header: header.merit)
    patients = {name: at for at, name in enumerate(best.names) if PATIENT_COLUMN.fullmatch(name)}
    positions = patients | {name: best.position(name) for name in wanted}
    if len(fitting := {each.source for each in headers if each.merit[0] == best.merit[0]}) > 1:
        names = " and ".join(sorted(fitting))
        raise UserError(f"{names} all have these columns. Choose one with --sheet.")

    columns: dict[str, list[str]] = {name: [] for name in positions}
    places = []
    for place, row in best.body():
        places.append(place)
        for name, position in positions.items():
            columns[name].append(sys.intern(row[position].strip()) if position < len(row) else "")
    if not places:
        raise UserError(f"{best.source} has a header but no rows. Check that it is the right file.")
    return Table(columns, places, [path.parent] * len(places))


def read_bytes(path: Path) -> bytes:
    try:
        if (size := path.stat().st_size) > MAX_BYTES:
            raise UserError(
                f"{path} has {size / 1e6:,.0f} MB, past the limit of {MAX_BYTES // 10**6} MB for "
                "a table. Save only the columns that you need."
            )
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def read_text(path: Path) -> str:
    from charset_normalizer import from_bytes

    encodings = ["utf_8", "utf_16", "cp1252"]
    readings = from_bytes(read_bytes(path), cp_isolation=encodings, threshold=100)
    text = min(readings, key=lambda reading: encodings.index(reading.encoding), default=None)
    if text is None or "\0" in str(text):
        raise UserError(f"{path} is not a text table. Save it as CSV UTF-8, .xlsx or .parquet.")
    return str(text)


@dataclass(frozen=True)
class _Header:
    """The likeliest header row in one way of reading a file."""

    source: str
    rows: Callable[[], Rows]
    number: int
    names: Sequence[str]
    merit: tuple[int, int]

    @classmethod
    def find(cls, source: str, rows: Callable[[], Rows], wanted: Sequence[str]) -> "_Header":
        sought = {fold(name) for name in wanted}
        best = cls(source, rows, 0, [], (0, 0))
        with suppress(_OpenQuote):  # It may be the delimiter that is wrong.
            for number, row in enumerate(islice(rows(), _HEADER_WITHIN), 1):
                names = {fold(cell) for cell in row} - {""}
                if (merit := (len(sought & names), len(names))) > best.merit:
                    best = cls(source, rows, number, [cell.strip() for cell in row], merit)
                if sought <= names:
                    break
        return best

    def position(self, name: str) -> int:
        alike = [at for at, each in enumerate(self.names) if fold(each) == fold(name)]
        found = [at for at in alike if self.names[at] == name] or alike
        if not self.names:
            raise UserError(f"{self.source} is empty. Check that it is the right file.")
        if not found:
            known = filter(None, self.names)
            raise MissingColumn(f"{self.source} has no column '{name}'. {nearest(name, known)}")
        if len(found) > 1:
            raise UserError(f"{self.source} has {len(found)} columns '{name}'. Rename all but one.")
        return found[0]

    def body(self) -> Iterator[tuple[str, Sequence[str]]]:
        for number, row in islice(enumerate(self.rows(), 1), self.number, None):
            place = f"{self.source} row {number}"
            if extra := "".join(row[len(self.names) :]).strip():
                raise UserError(
                    f"{place} has more cells than the header: '{extra[:40]}' is left over. "
                    "Put quotes around any cell that holds the delimiter."
                )
            if "".join(row).strip() and row != self.names:
                yield place, row


def _text_rows(path: Path, text: str, delimiter: str) -> Rows:
    lines = io.StringIO(text, newline="")
    read = partial(csv.reader, delimiter=delimiter, skipinitialspace=True)
    number, start = 1, 0
    try:
        for row in read(lines):
            source, start = text[start : lines.tell()].strip(), lines.tell()
            # A stray quote takes the following rows into its cell, which only strictness notices.
            if "\n" in source or "\r" in source:
                list(read(io.StringIO(source, newline=""), strict=True))
            yield row
            number += 1
    except csv.Error:
        raise _OpenQuote(
            f"{path.name} row {number} has a quote that never closes. Close it."
        ) from None


def _sheets(path: Path, chosen: str | None) -> list[tuple[str, Callable[[], Rows]]]:
    from python_calamine import CalamineError, CalamineWorkbook

    merges = path.suffix.lower() != ".ods"  # The reader offers none for this format.
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(read_bytes(path)))
        names = [name for name in book.sheet_names if chosen is None or fold(name) == fold(chosen)]
        sheets = [book.get_sheet_by_name(name, load_merged_cells=merges) for name in names]
    except CalamineError as error:
        raise UserError(f"{path} is not a readable workbook ({error}). Save it again.") from None
    if not sheets:
        advice = nearest(chosen or "", book.sheet_names)
        raise UserError(f"{path.name} has no sheet '{chosen}'. {advice}")
    return [
        (
            f"{path.name} (sheet '{sheet.name}')",
            partial(_sheet_rows, sheet.to_python(skip_empty_area=False), sheet.merged_cell_ranges),
        )
        for sheet in sheets
    ]


def _sheet_rows(
    cells: Sequence[Sequence[object]],
    merged: Iterable[tuple[tuple[int, int], tuple[int, int]]] | None,
) -> Rows:
    """A cell that is merged over several rows belongs to each of them."""
    rows = [[_text(cell) for cell in row] for row in cells]
    for (top, column), (bottom, _) in merged or ():
        for row in rows[top + 1 : bottom + 1]:
            if column < len(row):
                row[column] = rows[top][column]
    return iter(rows)


def _parquet_rows(path: Path, content: bytes) -> Rows:
    import pyarrow as pa
    from pyarrow.parquet import ParquetFile

    try:
        file = ParquetFile(pa.BufferReader(content))
        yield file.schema_arrow.names
        for batch in file.iter_batches(4096):
            yield from zip(*(map(_text, cells.to_pylist()) for cells in batch.columns), strict=True)
    except (pa.ArrowException, OSError):
        raise UserError(f"{path} is not a readable Parquet file. Write it again.") from None


def _text(cell: object) -> str:
    """A typed cell as a spreadsheet shows it."""
    if isinstance(cell, float):
        return "" if np.isnan(cell) else str(int(cell)) if cell.is_integer() else f"{cell:.15g}"
    if isinstance(cell, datetime) and cell.time() == time():
        return str(cell.date())
    return "" if cell is None else str(cell)
