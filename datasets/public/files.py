"""Finding and reading the plain list files that public data sets come with."""

import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from cbmtune.cluster.errors import UserError
from cbmtune.datasets.spreadsheet.readers import read_text


def find(folder: Path, *names: str) -> Path | None:
    """The first of these names in the folder, or one level down, where archives unpack."""
    for depth in ("", "*/"):
        for name in names:
            if found := sorted(folder.glob(depth + name)):
                return found[0]
    return None


def locate(folder: Path, *names: str) -> Path:
    if found := find(folder, *names):
        return found
    raise UserError(f"{folder} has no {names[0]}. Name the folder that the download unpacked to.")


def records(path: Path) -> list[list[str]]:
    """The lines of a file, split at spaces or CSV punctuation."""
    lines = re.sub('[,;"]', " ", read_text(path)).splitlines()
    return [fields for line in lines if (fields := list(map(sys.intern, line.split())))]


def check_width(path: Path, rows: Sequence[Sequence[str]], width: int) -> None:
    for row in rows:
        if len(row) != width:
            raise UserError(
                f"{path} has {len(row)} fields, not {width}, in the line that starts "
                f"'{' '.join(row[:3])}'. Download it again."
            )


def pairs(path: Path) -> dict[str, str]:
    """A file of `key value` lines."""
    rows = records(path)
    check_width(path, rows, 2)
    return {row[0]: row[1] for row in rows}


def matrix(path: Path, height: int, width: int) -> list[list[str]]:
    rows = records(path)
    check_width(path, rows, width)
    if len(rows) != height:
        raise UserError(f"{path} has {len(rows)} lines, not {height}. Download it again.")
    return rows


def look_up(keys: Sequence[str], values: Mapping[str, str], path: Path) -> list[str]:
    """The value of each key, all of which the file at `path` must list."""
    try:
        return [values[key] for key in keys]
    except KeyError as error:
        raise UserError(f"{path} has no usable entry for {error}. Download it again.") from None
