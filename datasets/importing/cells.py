"""A column's cells as comparable words, one per subject."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from cbmtune.cluster.errors import UserError
from cbmtune.datasets.importing.recipe import Recipe
from cbmtune.datasets.importing.typos import lookalikes
from cbmtune.datasets.spreadsheet.tables import Table
from cbmtune.datasets.words import missing_markers, normalise, spellings, tidy

Members = Sequence[Sequence[int]]
"""The rows of each subject."""


@dataclass(frozen=True)
class Cells:
    """A normalised word per row: "" for a blank cell, and None for one marked as missing."""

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
        renamed = {normalise(old): new or None for old, new in rule.map.items()}
        counts = Counter(cells)
        markers = missing_markers(map(normalise, counts)) | set(map(normalise, recipe.missing))
        markers -= set(map(normalise, [*keep, *rule.values]))
        shown = {
            cell: renamed.get(normalise(cell), None if normalise(cell) in markers else tidy(cell))
            for cell in counts
        }
        written: Counter[str] = Counter()
        for cell, text in shown.items():
            written[text or ""] += counts[cell]
        words = {cell: text and normalise(text) for cell, text in shown.items()}
        return cls(name, [words[cell] for cell in cells], spellings(written), table.places, members)

    @cached_property
    def counts(self) -> Counter[str]:
        """How many of the subjects' rows hold each word."""
        return Counter(filter(None, [self.words[row] for rows in self.members for row in rows]))

    @cached_property
    def blank_rows(self) -> set[int]:
        """The rows of the subjects for whom nothing at all is written in this column."""
        blank = (rows for rows in self.members if all(self.words[row] == "" for row in rows))
        return {row for rows in blank for row in rows}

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
        """The sets of values that seem to be one, each as a line for the audit."""
        return [
            f"{self.name}: " + " / ".join(f"'{self.spelling[w]}' ({self.counts[w]})" for w in each)
            for each in lookalikes(self.counts)
        ]

    def refuse_uncertain_code(self, recipe: Recipe) -> None:
        """1, -1 and blanks have two common readings, and the user must choose between them."""
        rule, words = recipe.column(self.name), self.counts.keys()
        is_settled = rule.kind or rule.values or rule.bins or "-1" in map(normalise, rule.map)
        if is_settled or not {"-1"} <= words <= {"1", "0", "-1"} or not self.blank_rows:
            return
        blank = rule.blank or (recipe.blank if "blank" in recipe.model_fields_set else None)
        if "0" not in words and blank == "missing":
            return
        first = (
            f"If -1, 0 and 1 are three grades, add --categorical '{self.name}'."
            if "0" in words
            else "If -1 means no and a blank means not recorded, add --blank missing."
        )
        raise UserError(
            f"{self.place('-1')}, and other cells are blank. {first} If -1 means uncertain and a "
            f"blank means no, as in chest X-ray tables, add --map '{self.name}:-1=' --blank absent."
        )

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
