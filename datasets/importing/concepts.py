"""Encoding a table's column as binary, categorical or continuous concepts."""

import re
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from natsort import natsorted
from numpy.typing import NDArray

from cbmtune.cluster.errors import UserError, nearest
from cbmtune.datasets.importing.cells import Cells
from cbmtune.datasets.importing.numerals import read_numbers
from cbmtune.datasets.importing.recipe import Column, Recipe
from cbmtune.datasets.schema import Concept
from cbmtune.datasets.words import NO, YES, is_yes_or_no, normalise, tidy

MAX_VALUES = 100
_MOST_GRADES = 10
_NO_YES = ("no", "yes")
_NOTHING = frozenset({"no", "non", "none", "nil", "absent"})


@dataclass(frozen=True)
class Encoded:
    """The concepts that one column gives, their numbers [N, columns], and what looks odd."""

    concepts: Sequence[Concept]
    values: NDArray[np.float32]
    lookalikes: Sequence[str] = ()
    doubts: Sequence[str] = ()


def encode_column(cells: Cells, recipe: Recipe) -> Encoded:
    rule = recipe.column(cells.name)
    absent = (rule.blank or recipe.blank) == "absent"
    if not cells.counts and not absent and not rule.values:
        raise UserError(f"{cells.name} is empty for every subject. Leave it out of --concepts.")
    if rule.separators:
        return _multi_label(cells, rule, absent)
    cells.refuse_uncertain_code(recipe)
    if rule.values or rule.kind == "categorical":
        return _categories(cells, rule, absent)
    numeric = rule.kind == "continuous" or bool(rule.bins)
    if not numeric and is_yes_or_no(cells.counts):
        return _yes_or_no(cells, rule, absent)

    numbers = read_numbers(cells, recipe.decimal)
    strays = [word for word in cells.counts if word not in numbers]
    measured = len(numbers) > _MOST_GRADES or any(number % 1 for number in numbers.values())
    if not numeric and not (measured and len(numbers) > max(2, len(strays))):
        return _categories(cells, rule, absent)
    if strays:
        raise UserError(
            f"{cells.place(strays[0])}, which is not a number like the others. Correct it, "
            f"declare it with --missing, or add --categorical '{cells.name}'."
        )
    if rule.bins:
        return _binned(cells, rule, numbers)
    concept = Concept(name=cells.name, kind="continuous", group=rule.group)
    return Encoded([concept], _rows(cells, {word: [number] for word, number in numbers.items()}, 1))


def _rows(cells: Cells, code: Mapping[str, Sequence[float]], width: int) -> NDArray[np.float32]:
    """[N, width]: the encoding of each subject's value in `code`, or NaN if it is missing."""
    table = np.array([*code.values(), [np.nan] * width], np.float32)
    position: dict[str | None, int] = {word: at for at, word in enumerate(code)}
    return table[[position.get(word, -1) for word in cells.agreed(lambda word: tuple(code[word]))]]


def _coded(
    cells: Cells, rule: Column, values: Sequence[str], value_of: Callable[[str], str], blank: bool
) -> tuple[list[Concept], NDArray[np.float32]]:
    kind = "binary" if len(values) == 2 else "categorical"
    concept = Concept(name=cells.name, kind=kind, values=tuple(values), group=rule.group)
    code = {word: concept.encode(value_of(word)) for word in [*cells.counts, *[""] * blank]}
    return [concept], _rows(cells, code, len(concept.columns))


def _yes_or_no(cells: Cells, rule: Column, absent: bool) -> Encoded:
    concepts, values = _coded(cells, rule, _NO_YES, lambda word: _NO_YES[word in YES], absent)
    never_no = np.isnan(values).any() and not (values == 0).any()
    doubt = f"{cells.name} is yes or blank, never no; --blank absent reads blanks as no"
    return Encoded(concepts, values, doubts=[doubt] if never_no else [])


def _categories(cells: Cells, rule: Column, absent: bool) -> Encoded:
    names = {normalise(value): tidy(value) for value in rule.values} or {
        word: cells.spelling[word] for word in natsorted(cells.counts)
    }
    for word in cells.counts:
        if word not in names:
            advice = nearest(word, names.values())
            raise UserError(f"{cells.place(word)}, which is not among its values. {advice}")
    nothing = next((word for word in names if word in _NOTHING), None)
    blank = absent and "" in cells.agreed()
    if blank and nothing is None:
        names = {(nothing := "none"): "none", **names}
    if nothing and len(names) == 2 and not rule.values:
        names = {nothing: names[nothing], **names}
    _check_count(cells, list(names.values()), rule)

    concepts, values = _coded(
        cells, rule, list(names.values()), lambda word: word or nothing or "", blank
    )
    others = [names[word] for word in names if word not in YES | NO]
    is_nearly_yes_or_no = {"yes", "no"} <= names.keys() and not (rule.kind or rule.values)
    doubt = (
        f"{cells.name} is yes/no but for {', '.join(others or names.values())}, so each value is a "
        "category; --missing or --map makes it yes/no"
    )
    return Encoded(concepts, values, cells.lookalikes(), [doubt] if is_nearly_yes_or_no else [])


def _check_count(cells: Cells, values: Sequence[str], rule: Column) -> None:
    if len(values) == 1 and not rule.separators:
        raise UserError(
            f"{cells.name} has the one value '{values[0]}'. Leave it out of --concepts, "
            "or add --blank absent if a blank means that it is absent."
        )
    if not 0 < len(values) <= MAX_VALUES:
        raise UserError(
            f"{cells.name} has {len(values):,} different values, and a concept may have 2 to "
            f"{MAX_VALUES}. Merge them with --map, split them with --multi, or leave it out."
        )


def _binned(cells: Cells, rule: Column, numbers: Mapping[str, float]) -> Encoded:
    edges = [f"{edge:.12g}" for edge in rule.bins]
    names = [f"<{edges[0]}", *(f"{a} to <{b}" for a, b in pairwise(edges)), f">={edges[-1]}"]
    return Encoded(
        *_coded(cells, rule, names, lambda w: names[bisect_right(rule.bins, numbers[w])], False)
    )


def _multi_label(cells: Cells, rule: Column, absent: bool) -> Encoded:
    """A yes/no concept for each item that the cells list. The value map applies to items too."""
    splitter = re.compile("|".join(map(re.escape, rule.separators)), re.IGNORECASE)
    renamed = {normalise(old): new for old, new in rule.map.items()}
    items = {
        word: {
            renamed.get(normalise(item), tidy(item))
            for item in splitter.split(cells.spelling[word])
        }
        for word in cells.counts
    }
    found = {normalise(item): item for own in items.values() for item in sorted(filter(None, own))}
    names = {normalise(value): value for value in rule.values} or {
        word: found[word] for word in natsorted(found.keys() - _NOTHING)
    }
    _check_count(cells, list(names.values()), rule)
    if absent:
        items[""] = set()
    code = {
        word: [float(name in {normalise(item or "") for item in own}) for name in names]
        for word, own in items.items()
    }
    group = rule.group or cells.name
    concepts = [
        Concept(name=f"{cells.name}:{name}", kind="binary", values=_NO_YES, group=group)
        for name in names.values()
    ]
    return Encoded(concepts, _rows(cells, code, len(names)))
