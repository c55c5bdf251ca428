"""Numbers as people write them, with a decimal point or a decimal comma."""

import re
from collections.abc import Iterable

from cbmtune.cluster.errors import UserError
from cbmtune.datasets.importing.cells import Cells

_LARGEST = 1e38
_WITH_UNIT = re.compile(r"(.*\d) ?([^\d\s.,+-]\D*)")


def parse_number(word: str, decimal: str) -> float | None:
    """The number that `word` is with this decimal mark ("point" or "comma"), if it is one."""
    mark, thousands = (".", ",") if decimal == "point" else (",", ".")
    whole = rf"[1-9]\d{{0,2}}(?:[{thousands} ']\d{{3}})+|\d+"
    if not re.fullmatch(rf"[+-]?(?:(?:{whole})(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[+-]?\d+)?", word):
        return None
    number = float(re.sub(rf"[{thousands} ']", "", word).replace(mark, "."))
    return number if abs(number) < _LARGEST else None


def read_numbers(cells: Cells, decimal: str | None) -> dict[str, float]:
    """Those of a column's words that are numbers, with one decimal mark and one unit throughout."""
    bare = _without_unit(cells.counts)
    readings = [
        {word: number for word in bare if (number := parse_number(bare[word], mark)) is not None}
        for mark in ([decimal] if decimal else ["point", "comma"])
    ]
    best, other = max(readings, key=len), readings[-1]
    if best.keys() == other.keys() == cells.counts.keys():
        for word in best:
            if "," in word and best[word] != other[word]:
                raise UserError(
                    f"{cells.place(word)}, which could be {best[word]:g} or {other[word]:g}. "
                    "Write it another way, or on import say which with --decimal point or comma."
                )
    return best


def _without_unit(words: Iterable[str]) -> dict[str, str]:
    """The words that have the commonest unit, or commonly none, and each with that cut off."""
    by_unit: dict[str, dict[str, str]] = {"": {}}
    for word in words:
        number, unit = match.groups() if (match := _WITH_UNIT.fullmatch(word)) else (word, "")
        by_unit.setdefault(unit, {})[word] = number
    return max(by_unit.values(), key=len)
