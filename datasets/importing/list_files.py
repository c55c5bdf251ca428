"""Reading a file that lists the members of a split."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from cbmtune.cluster.errors import UserError
from cbmtune.datasets.spreadsheet.readers import readings
from cbmtune.datasets.words import normalise, some

_HEADING = re.compile(
    r"(?:(?:train|val|valid|validation|test|set|split|ids?|idx|index|indexes|indices|rows?|no|nr"
    r"|num|numbers?|codes?|cases?|subjects?|patients?|samples?|images?|img|files?|names?|paths?"
    r"|list|x)[\W_]*)+"
)


@dataclass(frozen=True)
class Listing:
    """A list's entries, each with its place for messages, and the heading above them, if any."""

    entries: list[tuple[str, str]]
    heading: str = ""


def read_listing(path: Path, columns: Collection[str], values: Collection[str]) -> Listing:
    """The entries, whether they stand one to a line, all in one line, or in a table's column.

    `columns` holds the normalised names of the columns that the list may refer to, best first,
    and `values` their normalised cells, which are never taken for a heading.
    """
    ways = (
        [(f"{name} line {n}", row) for n, row in enumerate(rows(), 1) if "".join(row).strip()]
        for name, rows in readings(path, None)
    )
    lines = max(ways, key=lambda way: len(way[-1][1]) if way else 0)
    lines = [(place, row) for place, row in lines if row[0].split()[:1] != ["#"]]
    if len(lines) == 1:
        lines = [(lines[0][0], [cell]) for cell in lines[0][1] if cell.strip()]
    if not lines:
        raise UserError(f"{path} lists nothing. Check that it is the right file.")
    for name in columns:
        for start, (_, row) in enumerate(lines[:10]):
            if name in (names := list(map(normalise, row))) and name not in values:
                at = names.index(name)
                entries = [(p, r[at].strip()) for p, r in lines[start + 1 :] if at < len(r)]
                return _checked(path, entries, name)

    header = lines[0][1]
    # pandas and R write their own numbering first, under an empty heading.
    is_numbered = len(header) == 2 and not header[0].strip()
    filled = sorted({at for _, row in lines for at, cell in enumerate(row) if cell.strip()})
    if len(filled) > 1 and not is_numbered:
        raise UserError(
            f"{path.name} has several columns ({some(header, 3)}), and none is headed "
            f"{' or '.join(columns)}. Keep only the one that lists the split, or name it with "
            "--list-column."
        )
    at = filled[-1]
    entries = [(place, row[at].strip()) for place, row in lines if at < len(row)]
    first, *rest = (normalise(entry) for _, entry in entries)
    above_numbers = rest and not first.isdecimal() and all(map(str.isdecimal, rest))
    if is_numbered or (first not in values and (above_numbers or _HEADING.fullmatch(first))):
        return _checked(path, entries[1:], first)
    return _checked(path, entries, "")


def _checked(path: Path, entries: list[tuple[str, str]], heading: str) -> Listing:
    if not (entries := [(place, entry) for place, entry in entries if entry]):
        raise UserError(f"{path} lists nothing under '{heading}'. Check that it is the right file.")
    return Listing(entries, heading)
