"""Finding a row's files by a pattern such as `{case}_*.jpg`.

Letter case is ignored, and so are leading zeros when nothing matches with them. A number in a
cell never matches part of a longer number, so `{case}*` keeps cases 1, 10 and 100 apart. Each
folder is listed once and indexed by the words and numbers in its names, so that matching stays
linear in the number of rows.
"""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from natsort import natsorted

from cbmtune.cluster.errors import UserError
from cbmtune.datasets.images.decoding import SUFFIXES
from cbmtune.datasets.words import tidy

# No file name holds these: a wildcard, the edge of a cell, and the two ends of a number.
_ANY, _EDGE, _OPEN, _CLOSE = "\0\1\2\3"
_NUMBER = re.compile(r"\d+")
_WHOLE_TOKEN = re.compile(r"\x02\d+\x03|(?<![^\W\d_]|\x00)[^\W\d_]+(?![^\W\d_]|\x00)")
_CLUTTER = ("thumbs.db", "desktop.ini", "dicomdir")

VIEW_NAME = re.compile(r"[^\W\d_][\w-]*")


def by_view_name(texts: Sequence[str], option: str) -> Sequence[str] | dict[str, list[str]]:
    """Patterns or files as typed on the command line: all as NAME=TEXT, or none."""
    named = defaultdict(list)
    for text in texts:
        name, _, rest = text.partition("=")
        is_named = rest and VIEW_NAME.fullmatch(name) and not Path(text).exists()
        named[name if is_named else ""].append(rest if is_named else text)
    if "" in named and len(named) > 1:
        raise UserError(
            f"{option} '{named[''][0]}' has no name, as the others do. Name every view, or none."
        )
    return texts if "" in named else dict(named)


@dataclass(frozen=True)
class Pattern:
    """Text with a cell between each two of its `literals`."""

    literals: tuple[str, ...]
    columns: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> "Pattern":
        parts = re.split(r"\{([^{}]+)\}", text)
        if len(parts) == 1 or re.search("[{}]", "".join(parts[::2])):
            raise UserError(
                f"The pattern '{text}' must name a column in braces, as in '{{case}}_*.jpg'."
            )
        literals = (re.sub(r"\*+", _ANY, literal) for literal in parts[::2])
        return cls(tuple(literals), tuple(column.strip() for column in parts[1::2]))

    def shown(self, cells: Sequence[str]) -> str:
        """The pattern with these cells put in, for a message."""
        return self.filled(cells).replace(_EDGE, "").replace(_ANY, "*")

    def filled(self, cells: Iterable[str]) -> str:
        pairs = zip(cells, self.literals[1:], strict=True)
        text = self.literals[0] + "".join(f"{_EDGE}{cell}{_EDGE}{rest}" for cell, rest in pairs)
        return text.replace("\\", "/")


class Finder:
    """Matches patterns against the disk, and remembers the folders that it has listed."""

    def __init__(self) -> None:
        self._listings: dict[tuple[Path, bool], _Listing] = {}

    def find(self, folder: Path, pattern: Pattern, cells: Sequence[str]) -> list[Path]:
        """The files of the row with these cells, in natural order."""
        if not all(cells):
            return []
        spellings = dict.fromkeys([pattern.filled(map(tidy, cells)), pattern.filled(cells)])
        for any_zeros in (False, True):
            for filled in spellings:
                if found := self._walk(folder, filled, any_zeros):
                    return natural_order(found)
        return []

    def others(self, folder: Path, pattern: Pattern, found: Iterable[Path]) -> set[Path]:
        """The images that would match with other cells, beside or like those that were found."""
        open_ended = pattern.filled(_ANY * len(pattern.columns)).replace(_EDGE, "")
        files = set(self._walk(folder, open_ended, False))
        suffixes = set(SUFFIXES)
        parents = set()
        for path in found:
            suffixes.add(path.suffix.lower())
            parents.add(path.parent)
        for parent in parents - {path.parent for path in files}:
            files.update(self._walk(parent, open_ended.rpartition("/")[2], False))
        return {path for path in files if path.suffix.lower() in suffixes}

    def _walk(self, folder: Path, filled: str, any_zeros: bool) -> list[Path]:
        plain = filled.replace(_EDGE, "")
        if _ANY not in plain and os.path.isfile(path := folder / plain):  # noqa: PTH113
            return [path]
        paths = [Path("/") if plain.startswith("/") else folder]
        for step in filled.split("/"):
            paths = [child for path in paths for child in self._step(path, step, any_zeros)]
        return [path for path in paths if not os.path.isdir(path)]  # noqa: PTH112

    def _step(self, folder: Path, step: str, any_zeros: bool) -> list[Path]:
        name = step.replace(_EDGE, "")
        if _ANY not in name and os.path.lexists(folder / name):
            return [folder / name]
        if (folder, any_zeros) not in self._listings:
            self._listings[folder, any_zeros] = _Listing(folder, any_zeros)
        names = self._listings[folder, any_zeros].matching(step)
        if len(names) > 1 and _ANY not in name:
            raise UserError(
                f"{folder / name} could mean {' or '.join(sorted(names))}. "
                "Write the cell just as the file is named."
            )
        return [folder / each for each in names]


class _Listing:
    def __init__(self, folder: Path, any_zeros: bool) -> None:
        self.any_zeros = any_zeros
        try:
            names = os.listdir(folder)  # noqa: PTH208
        except PermissionError as error:
            raise UserError(f"Cannot list {folder}: {error.strerror}. Grant access.") from None
        except (OSError, ValueError):
            names = []
        self.entries = [
            (name, self._marked(name))
            for name in names
            if not name.startswith(".") and name.lower() not in _CLUTTER
        ]
        self.by_token: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for entry in self.entries:
            for token in set(_WHOLE_TOKEN.findall(entry[1])):
                self.by_token[token].append(entry)

    def matching(self, step: str) -> list[str]:
        typed = step.split(_ANY)
        pieces = [self._marked(piece.replace(_EDGE, "")) for piece in typed]
        # Digits that are typed into the pattern itself may run on into a wildcard.
        for at in range(1, len(typed)):
            if not typed[at - 1].endswith(_EDGE):
                pieces[at - 1] = pieces[at - 1].removesuffix(_CLOSE)
            if not typed[at].startswith(_EDGE):
                pieces[at] = pieces[at].removeprefix(_OPEN)
        tokens = _WHOLE_TOKEN.findall(_ANY.join(pieces))
        fewest = min((self.by_token.get(token, []) for token in tokens), key=len, default=None)
        candidates = self.entries if fewest is None else fewest
        return [name for name, marked in candidates if _holds(marked, pieces)]

    def _marked(self, text: str) -> str:
        def bracket(number: re.Match[str]) -> str:
            return _OPEN + (number[0].lstrip("0") or "0" if self.any_zeros else number[0]) + _CLOSE

        return _NUMBER.sub(bracket, unicodedata.normalize("NFC", text).casefold())


def _holds(name: str, pieces: Sequence[str]) -> bool:
    """Whether the name is these pieces with any text between them."""
    if len(pieces) == 1 or not name.startswith(pieces[0]):
        return len(pieces) == 1 and name == pieces[0]
    at = len(pieces[0])
    for piece in pieces[1:-1]:
        if (found := name.find(piece, at)) < 0:
            return False
        at = found + len(piece)
    return name.endswith(pieces[-1], at)


def natural_order(paths: list[Path]) -> list[Path]:
    """View 2 before view 10, and `a.png` before `a 2.png`."""
    if len(paths) < 2:
        return paths
    return natsorted(paths, key=lambda path: (str(path.with_suffix("")).casefold(), path.name))
