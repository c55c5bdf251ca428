"""New subjects' clinical variables in a model's terms, whether typed or in a table or data set."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.saved.alignment import Names, name_key, renamed_values
from cbmtune.cbm.saved.card import Card
from cbmtune.cluster.errors import UserError, nearest
from cbmtune.datasets.dataset import Dataset
from cbmtune.datasets.importing.cells import Cells
from cbmtune.datasets.importing.numerals import read_numbers
from cbmtune.datasets.importing.recipe import Recipe
from cbmtune.datasets.schema import Concept
from cbmtune.datasets.spreadsheet.tables import Table
from cbmtune.datasets.words import NO, YES, missing_markers, normalise, some

Typed = Mapping[str, str | float | None]
"""Values by the variable's name. None, NaN and a blank mean that it is not known."""

_MARGIN = 0.25
"""A number further outside the training range than this share of its width is taken for a slip."""
_MOST_REFUSED = 0.2
"""A data set is refused if a larger share of a variable's values would be."""


@dataclass(frozen=True)
class Reading:
    """A value as the model reads it."""

    value: str | float | None
    """None counts as the training subjects' average."""
    note: str = ""
    """Why that differs from what was given."""


@dataclass(frozen=True)
class _Variable:
    meaning: Concept
    ranges: Array
    """[columns, 2] the lowest and highest value in training, or NaN if there was none."""

    def read(self, given: str | float | None, strict: bool = True) -> Reading:
        """With `strict`, a number far outside the training range is refused."""
        name, text = self.meaning.name, "" if given is None else str(given).strip()
        word = normalise(text)
        known = [normalise(value) for value in self.meaning.values]
        gaps = missing_markers([word, *known]) | ({""} if known else {"", "-"})
        if word in gaps - set(known):
            return Reading(None)
        if self.meaning.kind == "continuous":
            return self._number(self.meaning.encode(text)[0], strict)
        if known == ["no", "yes"] and word in YES | NO:
            word = known[word in YES]
        seen = {normalise(value): value for value in self.meaning.values if self._seen(value)}
        if word in seen:
            return Reading(seen[word])
        others = f" They had {some(list(seen.values()))}." if seen else ""
        return Reading(
            None, f"No training subject had {name} '{text}', so it counts as missing.{others}"
        )

    def columns(self, value: str | float | None) -> list[float]:
        return [np.nan] * len(self.ranges) if value is None else self.meaning.encode(str(value))

    def _seen(self, value: str) -> bool:
        columns = self.columns(value)
        return bool((np.clip(columns, *self.ranges.T) == columns).all())

    def _number(self, number: float, strict: bool) -> Reading:
        name, (low, high) = self.meaning.name, self.ranges[0].tolist()
        if not low < high:
            return Reading(None, f"{name} did not vary in training, so the model ignores it.")
        held = min(max(number, low), high)
        outside = f"{name} is {number:g}, and ran from {low:g} to {high:g} in training"
        if strict and abs(number - held) > _MARGIN * (high - low):
            raise UserError(
                f"{outside}. Check its unit. If it is right, give {held:g}, which is as far as "
                "the model goes. If it is not known, leave it blank."
            )
        return Reading(held, "" if held == number else f"{outside}, so it counts as {held:g}.")


def _variables(card: Card) -> dict[str, _Variable]:
    schema, ranges = card.meaning.of_variables, np.array(card.data.variable_ranges, float)
    pairs = zip(schema.concepts, schema.slices, strict=True)
    return {meaning.name: _Variable(meaning, ranges[columns]) for meaning, columns in pairs}


def by_variable(card: Card, typed: Typed) -> dict[str, str | float | None]:
    """`typed` under the model's own spelling of each name."""
    names = {name_key(own.name): own.name for own in card.meaning.variables}
    for name in typed:
        if name_key(name) not in names:
            advice = nearest(name, names.values()) if names else "It reads none."
            raise UserError(f"The model has no clinical variable '{name}'. {advice}")
    if len(set(map(name_key, typed))) < len(typed):
        raise UserError(f"One clinical variable is given twice among {', '.join(typed)}.")
    return {names[name_key(name)]: value for name, value in typed.items()}


def read_variables(card: Card, typed: Typed) -> dict[str, Reading]:
    """One subject's variables. Each must be named, so that none is missing by oversight."""
    given, variables = by_variable(card, typed), _variables(card)
    if lacking := [name for name in variables if name not in given]:
        raise UserError(
            f"This model also reads {', '.join(lacking)}. Give each as an input, as in "
            f"--input '{lacking[0]}=VALUE', with nothing after the = if it is not known."
        )
    return {name: variable.read(given[name]) for name, variable in variables.items()}


def variable_columns(card: Card, readings: Mapping[str, Reading]) -> Array:
    """[T] what `Model.encode_subjects` takes of one subject."""
    each = (own.columns(readings[name].value) for name, own in _variables(card).items())
    return np.array([column for columns in each for column in columns], np.float32)


def stored_readings(card: Card, columns: Array) -> dict[str, Reading]:
    """The readings of a subject's row [T] of a data set that is in the model's terms."""
    pairs = zip(_variables(card).items(), card.meaning.of_variables.slices, strict=True)
    return {
        name: own.read(_values(own.meaning, columns[None, at])[0], strict=False)
        for (name, own), at in pairs
    }


def table_values(variable: Concept, cells: Sequence[str], ids: Sequence[str]) -> list[str | float]:
    """A table's cells, with numbers read as an import reads them, such as `54 y` and `1,5`."""
    if variable.kind != "continuous":
        return list(cells)
    table = Table({variable.name: cells}, ids, [Path()] * len(ids))
    column = Cells.read(table, variable.name, Recipe(), [range(len(ids))])
    numbers = read_numbers(column, None)
    return [numbers.get(word or "", cell) for word, cell in zip(column.words, cells, strict=True)]


def align_variables(dataset: Dataset, card: Card, names: Names) -> tuple[Dataset, list[str]]:
    """The data with the model's variables, and a sentence on each that was not read as given."""
    renamed = {name_key(old): new for old, new in names.concepts.items()}
    theirs = zip(dataset.schema.variables, dataset.schema.of_variables.slices, strict=True)
    sources = {name_key(renamed.get(name_key(v.name), v.name)): (v, at) for v, at in theirs}
    variables, notes, blocks = _variables(card), [], [dataset.variables[:, :0]]
    if lacking := [name for name in variables if name_key(name) not in sources]:
        raise UserError(
            f"The model also reads {', '.join(lacking)}, which {dataset.uri} lacks. Import it with "
            f"--inputs '{','.join(variables)}'; a column that is not known may be empty. If one "
            "has another name there, use --map-concept DATA=MODEL."
        )
    for name, variable in variables.items():
        other, at = sources[name_key(name)]
        new = {normalise(a): b for a, b in renamed_values(names, other.name, name).items()}
        values = [new.get(normalise(str(v)), v) for v in _values(other, dataset.variables[:, at])]
        counts = Counter(values)
        readings = _read_all(variable, counts, dataset.uri)
        # A number stays as it is, for the model to hold within its range.
        columns = {
            value: [value]
            if isinstance(value, float) and isinstance(own.value, float)
            else variable.columns(own.value)
            for value, own in readings.items()
        }
        blocks.append(np.array([columns[value] for value in values], np.float32))
        notes += _notes(name, counts, readings)
    schema = dataset.schema.model_copy(update={"variables": card.meaning.variables})
    return replace(dataset, schema=schema, variables=np.hstack(blocks)), notes


def _values(variable: Concept, columns: Array) -> list[str | float | None]:
    """Subjects' values, from their stored columns [n, width]."""
    found: Iterable[str | float] = (float(str(number)) for number in columns[:, 0])
    if variable.kind != "continuous":
        places = columns[:, 0] > 0 if variable.kind == "binary" else columns.argmax(1)
        found = (variable.values[int(at)] for at in places)
    return [None if gap else own for own, gap in zip(found, np.isnan(columns[:, 0]), strict=True)]


def _read_all(
    variable: _Variable, counts: Counter[str | float | None], uri: str
) -> dict[str | float | None, Reading]:
    """A few far numbers are allowed, as they are in a sweep's validation folds."""
    readings, refused = {}, []
    for value, count in counts.items():
        try:
            readings[value] = variable.read(value)
        except UserError as error:
            refused += [str(error)] * count
            readings[value] = (
                variable.read(value, False)
                if isinstance(value, float)
                else Reading(None, str(error))
            )
    if len(refused) > _MOST_REFUSED * (counts.total() - counts[None]):
        raise UserError(
            f"{len(refused):,} subjects of {uri} have a value that does not suit the model. "
            f"{refused[0]}"
        )
    return readings


def _notes(
    name: str, counts: Counter[str | float | None], readings: Mapping[str | float | None, Reading]
) -> list[str]:
    notes = []
    if missing := sum(n for value, n in counts.items() if readings[value] == Reading(None)):
        notes.append(f"{name} is missing for {missing:,} subject(s), where its mean stands in.")
    if changed := [value for value, _ in counts.most_common() if readings[value].note]:
        total = sum(counts[value] for value in changed)
        notes.append(
            f"{name} is not read as given for {total:,} subject(s). {readings[changed[0]].note}"
        )
    return notes
