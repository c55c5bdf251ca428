"""A column's cells as comparable words, one per subject."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property

from cbmtune.cluster.errors import UserError
from cbmtune.datasets.importing.recipe import Recipe
from cbmtune.datasets.spreadsheet.tables import Table
from cbmtune.datasets.words import fold, missing_markers, spellings, tidy

Members = Sequence[Sequence[int]]
"""The rows of each subject."""


@dataclass(frozen=True)
class Cells:
    """A folded word per row: "" for a blank cell, and None for one that is marked as missing."""

    name: str
    words: Sequence[str | None]
    spelling: Mapping[str, str]
    places: Sequence[str]
    members: Members

    @classmethod
    def read(
        cls, table: Table, name: str, recipe: Recipe, members: Members, keep: Sequence[str] = ()
    ) -> "Cells":
        """The column after its value map. Values in `keep` are never taken for missing."""
        rule, cells = recipe.column(name), table.column(name)
        renamed = {fold(old): new or None for old, new in rule.map.items()}
        counts = Counter(cells)
        markers = missing_markers(map(fold, counts)) | set(map(fold, recipe.missing))
        markers -= set(map(fold, [*keep, *rule.values]))
        shown = {
            cell: renamed.get(fold(cell), None if fold(cell) in markers else tidy(cell))
            for cell in counts
        }
        written: Counter[str] = Counter()
        for cell, text in shown.items():
            written[text or ""] += counts[cell]
        words = {cell: text and fold(text) for cell, text in shown.items()}
        return cls(name, [words[cell] for cell in cells], spellings(written), table.places, members)

    @cached_property
    def counts(self) -> Counter[str]:
        """How many of the subjects' rows hold each word."""
        return Counter(filter(None, [self.words[row] for rows in self.members for row in rows]))

    def place(self, word: str | None) -> str:
        """Where a subject first has this word, for a message."""
        row = next(row for rows in self.members for row in rows if self.words[row] == word)
        return f"{self.places[row]}: {self.name} is '{self.spelling[word or '']}'"

    def agreed(self, meaning: Callable[[str], Hashable] = str) -> list[str | None]:
        """Each subject's word. Its rows may leave a value out, but may not contradict it."""
        words = self.words
        return [
            words[rows[0]] if len(rows) == 1 else self._merged(rows, meaning)
            for rows in self.members
        ]

    def lookalikes(self) -> list[str]:
        """Values that differ in spacing or a plural, or are a rare slip of a common value."""
        words = [word for word in self.counts if re.search(r"[^\W\d_]{3}", word)]
        alike = defaultdict(list)
        for word in words:
            alike[re.sub(r"[\s_.-]+", "", word).removesuffix("s")].append(word)
        common = [word for word in words if self.counts[word] >= 5]
        for word in words:
            if self.counts[word] <= 2 and not re.search(r"\d", word):
                near = get_close_matches(word, common, n=1, cutoff=0.8)
                known = any(word in each and len(each) > 1 for each in alike.values())
                if near and not known:
                    alike[f"\0{word}"] = [*near, word]
        return [
            f"{self.name}: " + " / ".join(f"'{self.spelling[w]}' ({self.counts[w]})" for w in each)
            for each in alike.values()
            if len(each) > 1
        ]

    def _merged(self, rows: Sequence[int], meaning: Callable[[str], Hashable]) -> str | None:
        said = {meaning(word): (row, word) for row in reversed(rows) if (word := self.words[row])}
        if len(said) > 1:
            (one, first), (other, second) = sorted(said.values())[:2]
            raise UserError(
                f"{self.places[one]} and {self.places[other]} are one subject but disagree on "
                f"{self.name}: '{self.spelling[first]}' and '{self.spelling[second]}'. Correct "
                "one. If they are two subjects of one patient, use --group in place of --id."
            )
        if said:
            return next(iter(said.values()))[1]
        return None if any(self.words[row] is None for row in rows) else ""
