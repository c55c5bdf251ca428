"""Finding the rows of a table that another file refers to, however it writes their names."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import PurePosixPath

from cbmtune.datasets.images.decoding import SUFFIXES
from cbmtune.datasets.words import normalise

_SCIENTIFIC = re.compile(r"\d\.\d+e\+\d\d")


def cell_finder(cells: Sequence[str]) -> Callable[[str], Sequence[int]]:
    """Finds the rows with a cell, or else those of the only cell that is loosely the same."""
    rows: dict[str, list[int]] = defaultdict(list)
    for row, cell in enumerate(cells):
        rows[_path(cell)].append(row)
    alike: dict[str, list[str]] = defaultdict(list)
    for word in rows:
        alike[_loose(word)].append(word)

    def find(entry: str) -> Sequence[int]:
        if (word := _path(entry)) in rows:
            return rows[word]
        # `test/1.png` is the cell `1`, but not the cell `train/1.png`.
        fits = [each for each in alike.get(_loose(word), []) if _same_folder(each, word)]
        return rows[fits[0]] if len(fits) == 1 else []

    return find


def _path(text: str) -> str:
    return normalise(text).replace("\\", "/")


def _same_folder(one: str, other: str) -> bool:
    """Whether the folders of one path are the last folders of the other."""
    folders = (reversed(PurePosixPath(path).parent.parts) for path in (one, other))
    return all(a == b for a, b in zip(*folders, strict=False))


def _loose(word: str) -> str:
    """A name without its folders, an image's ending or leading zeros."""
    name = word.rpartition("/")[2]
    ending = next((suffix for suffix in SUFFIXES if name.endswith(suffix)), "")
    return plain_number(name.removesuffix(ending))


def plain_number(word: str) -> str:
    """A whole number in its plain form, even as `numpy.savetxt` writes it, or else the word."""
    if _SCIENTIFIC.fullmatch(word) and float(word).is_integer():
        return str(int(float(word)))
    return word.lstrip("0") or "0" if word.isdecimal() else word
