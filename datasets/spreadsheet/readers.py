"""CSV, TSV, Excel and Parquet files as rows of text."""

import csv
import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING
from zipfile import BadZipFile

import numpy as np

from cbmtune.cluster.errors import UserError, nearest
from cbmtune.datasets.spreadsheet.ods_merges import Merge, ods_merges
from cbmtune.datasets.words import normalise

if TYPE_CHECKING:
    from pyarrow.parquet import ParquetFile
    from python_calamine import CalamineSheet

MAX_BYTES = 200_000_000
PARQUET = (".parquet", ".pq")
_SPREADSHEETS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")

Rows = Iterator[Sequence[str]]


class OpenQuote(UserError):
    """A text table has a quote that never closes, at least with this delimiter."""


def readings(
    path: Path, sheet: str | None, is_wanted: Callable[[str], bool] = lambda _: True
) -> Sequence[tuple[str, Callable[[], Rows]]]:
    """Each way to read a file, with its name for messages: one for each sheet or delimiter.

    The cells of a column whose name is not wanted may be left out.
    """
    suffix = path.suffix.lower()
    if sheet is not None and suffix not in _SPREADSHEETS:
        raise UserError(f"{path} is not a workbook, so it has no sheets. Leave out --sheet.")
    if suffix in _SPREADSHEETS:
        return _sheets(path, sheet)
    if suffix in PARQUET:
        return [(path.name, partial(_parquet_rows, path, is_wanted))]
    text = read_text(path)
    return [(path.name, partial(_text_rows, path, text, mark)) for mark in ",;\t|"]


def _read_bytes(path: Path) -> bytes:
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
    readings = from_bytes(_read_bytes(path), cp_isolation=encodings, threshold=100)
    text = min(readings, key=lambda reading: encodings.index(reading.encoding), default=None)
    if text is None or "\0" in str(text):
        raise UserError(f"{path} is not a text table. Save it as CSV UTF-8, .xlsx or .parquet.")
    return str(text)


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
        raise OpenQuote(
            f"{path.name} row {number} has a quote that never closes. Close it."
        ) from None


def _sheets(path: Path, chosen: str | None) -> list[tuple[str, Callable[[], Rows]]]:
    from python_calamine import CalamineError, CalamineWorkbook

    content, is_ods = _read_bytes(path), path.suffix.lower() == ".ods"
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        names = [
            name
            for name in book.sheet_names
            if chosen is None or normalise(name) == normalise(chosen)
        ]
        sheets = [book.get_sheet_by_name(name, load_merged_cells=not is_ods) for name in names]
        merges = ods_merges(content) if is_ods else {s.name: s.merged_cell_ranges for s in sheets}
    except (CalamineError, BadZipFile) as error:
        raise UserError(f"{path} is not a readable workbook ({error}). Save it again.") from None
    if not sheets:
        advice = nearest(chosen or "", book.sheet_names)
        raise UserError(f"{path.name} has no sheet '{chosen}'. {advice}")
    return [
        (f"{path.name} (sheet '{sheet.name}')", partial(_sheet_rows, sheet, merges.get(sheet.name)))
        for sheet in sheets
    ]


def _sheet_rows(sheet: "CalamineSheet", merges: Sequence[Merge] | None) -> Rows:
    """A cell that is merged over several rows belongs to each of them, and an error is missing."""
    from python_calamine import CellError

    cells = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    rows = [["#N/A" if isinstance(c, CellError) else _text(c) for c in row] for row in cells]
    for (top, column), (bottom, _) in merges or ():
        for row in rows[top + 1 : bottom + 1]:
            if column < len(row):
                row[column] = rows[top][column]
    return iter(rows)


@contextmanager
def open_parquet(path: Path) -> Iterator["ParquetFile"]:
    """The open file. Any failure to read it becomes a UserError."""
    import pyarrow as pa
    from pyarrow.parquet import ParquetFile

    try:
        with path.open("rb") as file:
            yield ParquetFile(file, buffer_size=1 << 16, pre_buffer=False)
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (pa.ArrowException, OSError):
        raise UserError(f"{path} is not a readable Parquet file. Write it again.") from None


def _parquet_rows(path: Path, is_wanted: Callable[[str], bool]) -> Rows:
    """Only the wanted columns are read, since the others may hold gigabytes of embeddings."""
    with open_parquet(path) as file:
        names = sorted(file.schema_arrow.names, key=lambda name: not is_wanted(name))
        yield names
        for batch in file.iter_batches(4096, columns=list(filter(is_wanted, names))):
            yield from zip(*(map(_text, cells.to_pylist()) for cells in batch.columns), strict=True)


def _text(cell: object) -> str:
    """A typed cell as a spreadsheet shows it."""
    if isinstance(cell, float):
        return "" if np.isnan(cell) else str(int(cell)) if cell.is_integer() else f"{cell:.15g}"
    if isinstance(cell, datetime) and cell.time() == time():
        return str(cell.date())
    return "" if cell is None else str(cell)
