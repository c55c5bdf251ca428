"""A user's table as named columns of text.

The header, the delimiter and the sheet are all found one way: by looking for the row that holds
the columns which the user named.
"""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cbmtune.cluster.errors import UserError, nearest
from cbmtune.datasets.spreadsheet.patient_columns import may_name_patients, names_patients
from cbmtune.datasets.spreadsheet.readers import OpenQuote, Rows, readings
from cbmtune.datasets.words import normalise

_HEADER_WITHIN = 100


class MissingColumn(UserError):
    """A table lacks a column that was named."""


@dataclass(frozen=True)
class Table:
    """Rows of text. `places` names each row in messages, and `folders` anchors its patterns."""

    columns: Mapping[str, Sequence[str]]
    places: Sequence[str]
    folders: Sequence[Path]
    splits: Sequence[str] = ()
    certainties: Mapping[str, NDArray[np.float32]] = field(default_factory=dict)
    unwanted_images: frozenset[str] = frozenset()
    files: Sequence[Path] = ()
    """Each row's file, for the user's own tables."""
    numbers: Sequence[int] = ()
    """Each row's number in its file, from 0 under the header. Empty rows count too."""

    def __len__(self) -> int:
        return len(self.places)

    def column(self, name: str) -> Sequence[str]:
        if name in self.columns:
            return self.columns[name]
        for key, cells in self.columns.items():
            if normalise(key) == normalise(name):
                return cells
        raise MissingColumn(f"There is no column '{name}'. {nearest(name, self.columns)}")


def read_splits(
    paths: Mapping[str, Sequence[Path]], wanted: Sequence[str], sheet: str | None
) -> Table:
    """The tables of each split, all as one."""
    table = read_tables([path for own in paths.values() for path in own], wanted, sheet)
    split_of = {path: split for split, own in paths.items() for path in own}
    return replace(table, splits=[split_of[path] for path in table.files])


def read_tables(paths: Sequence[Path], wanted: Sequence[str], sheet: str | None) -> Table:
    """The rows of several tables, one after another."""
    resolved = [path.resolve() for path in paths]
    if twice := [path for path in resolved if resolved.count(path) > 1]:
        raise UserError(f"The table {twice[0]} is given twice. Give it once.")
    parts = [read_table(path, wanted, sheet) for path in paths]
    if len({path.name for path in paths}) < len(paths):
        folders = [path.parent.relative_to(os.path.commonpath(paths)) for path in paths]
        parts = [
            replace(part, places=[f"{folder}/{place}" for place in part.places])
            for folder, part in zip(folders, parts, strict=True)
        ]
    names = {normalise(name): name for part in reversed(parts) for name in part.columns}
    common = set(names).intersection(*(map(normalise, part.columns) for part in parts))

    def cells(part: Table, name: str) -> Sequence[str]:
        """A table may lack the column of patients, or call it something else."""
        if normalise(name) in map(normalise, part.columns):
            return part.column(name)
        others = (
            own for own in part.columns if normalise(own) not in common and names_patients(own)
        )
        stand_in = next(others, None) if names_patients(name) else None
        return part.columns[stand_in] if stand_in else [""] * len(part)

    every = dict.fromkeys([*wanted, *names.values()])
    return Table(
        columns={name: [cell for part in parts for cell in cells(part, name)] for name in every},
        places=[place for part in parts for place in part.places],
        folders=[folder for part in parts for folder in part.folders],
        files=[path for path, part in zip(paths, parts, strict=True) for _ in part.places],
        numbers=[number for part in parts for number in part.numbers],
    )


def read_table(path: Path, wanted: Sequence[str], sheet: str | None = None) -> Table:
    """The wanted columns and any that names patients, without title, header and empty rows."""
    sought = set(map(normalise, wanted))
    ways = readings(path, sheet, lambda name: normalise(name) in sought or may_name_patients(name))
    headers = [_Header.find(name, rows, wanted) for name, rows in ways]
    best = max(headers, key=lambda header: header.merit)
    patients = {name: at for at, name in enumerate(best.names) if may_name_patients(name)}
    positions = patients | {name: best.position(name) for name in wanted}
    if len(fitting := {each.source for each in headers if each.merit[0] == best.merit[0]}) > 1:
        names = " and ".join(sorted(fitting))
        raise UserError(f"{names} all have these columns. Choose one with --sheet.")

    columns: dict[str, list[str]] = {name: [] for name in positions}
    places, numbers = [], []
    for number, place, row in best.body():
        places.append(place)
        numbers.append(number - best.number - 1)
        for name, position in positions.items():
            columns[name].append(sys.intern(row[position].strip()) if position < len(row) else "")
    if not places:
        raise UserError(f"{best.source} has a header but no rows. Check that it is the right file.")
    return Table(columns, places, [path.parent] * len(places), numbers=numbers)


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
        sought = {normalise(name) for name in wanted}
        best = cls(source, rows, 0, [], (0, 0))
        with suppress(OpenQuote):  # It may be the delimiter that is wrong.
            for number, row in enumerate(islice(rows(), _HEADER_WITHIN), 1):
                names = {normalise(cell) for cell in row} - {""}
                if (merit := (len(sought & names), len(names))) > best.merit:
                    best = cls(source, rows, number, [cell.strip() for cell in row], merit)
                if sought <= names:
                    break
        return best

    def position(self, name: str) -> int:
        alike = [at for at, each in enumerate(self.names) if normalise(each) == normalise(name)]
        found = [at for at in alike if self.names[at] == name] or alike
        if not self.names:
            raise UserError(f"{self.source} is empty. Check that it is the right file.")
        if not found:
            known = filter(None, self.names)
            raise MissingColumn(f"{self.source} has no column '{name}'. {nearest(name, known)}")
        if len(found) > 1:
            raise UserError(f"{self.source} has {len(found)} columns '{name}'. Rename all but one.")
        return found[0]

    def body(self) -> Iterator[tuple[int, str, Sequence[str]]]:
        for number, row in islice(enumerate(self.rows(), 1), self.number, None):
            place = f"{self.source} row {number}"
            if extra := "".join(row[len(self.names) :]).strip():
                raise UserError(
                    f"{place} has more cells than the header: '{extra[:40]}' is left over. "
                    "Put quotes around any cell that holds the delimiter."
                )
            if "".join(row).strip() and row != self.names:
                yield number, place, row
