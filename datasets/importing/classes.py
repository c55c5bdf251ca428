"""From the label column to classes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from natsort import natsorted

from cbmtune.cluster.errors import UserError, nearest
from cbmtune.datasets.importing.cells import Cells
from cbmtune.datasets.importing.recipe import Recipe
from cbmtune.datasets.words import NO, YES, is_yes_or_no, normalise, some

MAX_CLASSES = 5000
_WILDCARD = re.compile(r"[*?[]")
_TELLING_PAIRS = (("0", "1"), ("negative", "positive"), ("absent", "present"))


@dataclass(frozen=True)
class Classes:
    """The class names, and the class of each word of the label column that has one."""

    names: tuple[str, ...]
    of_word: Mapping[str, int]


def with_blanks_read(cells: Cells, recipe: Recipe) -> Cells:
    """The label column, in which a blank means no if only the positive subjects are marked."""
    if not recipe.classes:
        cells.refuse_uncertain_code(recipe)
    rule, words = recipe.column(cells.name), cells.counts.keys()
    if not cells.blank_rows or not words:
        return cells
    # With -1 mapped away, 1 and 0 are the stated findings, and a blank is one never mentioned.
    only_marks = len(words) == 1 or words <= YES or "-1" in map(normalise, rule.map)
    if (rule.blank or (only_marks and recipe.blank)) == "absent":
        named = (normalise(v) for name, values in recipe.classes.items() for v in values or [name])
        no = next((word for word in words if word in NO), "no")
        no = next((word for word in named if word not in words and word not in YES), no)
        filled = [no if row in cells.blank_rows else word for row, word in enumerate(cells.words)]
        return replace(cells, words=filled, spelling={no: no, **cells.spelling})
    if len(words) == 1 or words <= YES:
        raise UserError(
            f"{cells.name} is '{cells.spelling[next(iter(words))]}' or blank in every row. "
            "If a blank means no, add --blank absent."
        )
    return cells


def named_classes(cells: Cells, given: Mapping[str, tuple[str, ...]]) -> Classes:
    """The classes that the user listed."""
    if len(given) < 2 or len({normalise(name) for name in given} - {""}) < len(given):
        raise UserError(
            f"--class names {some([repr(name) for name in given])}. Give it once for each of at "
            "least two different classes: --class benign --class malignant."
        )
    # A value as it is written comes before a wildcard, and a lone * takes only what is left.
    tiers: tuple[dict[str, int], ...] = {}, {}, {}
    for position, (name, values) in enumerate(given.items()):
        for value in map(normalise, values or [name]):
            is_pattern = value not in cells.counts and bool(_WILDCARD.search(value))
            matches = [word for word in cells.counts if is_pattern and fnmatchcase(word, value)]
            tier = tiers[bool(matches) * (1 + (value == "*"))]
            for word in matches or [value]:
                if tier.setdefault(word, position) != position:
                    raise UserError(f"--class puts '{word}' in two classes. Keep it in one.")
    of_word = tiers[2] | tiers[1] | tiers[0]
    if is_yes_or_no(of_word.keys() | cells.counts.keys()):
        by_answer = {word in YES: position for word, position in of_word.items()}
        spelt = {word: by_answer[word in YES] for word in cells.counts if len(by_answer) == 2}
        of_word = spelt | of_word
    for position, (name, values) in enumerate(given.items()):
        if all(of_word.get(word) != position for word in cells.counts):
            value = next(iter(values), name)
            advice = nearest(value, map(cells.spelling.__getitem__, cells.counts))
            raise UserError(f"No row has '{value}' as its {cells.name}. {advice}")
    return Classes(tuple(given), of_word)


def found_classes(cells: Cells) -> Classes:
    """A class for every value. Of two, the positive one is never guessed."""
    words = natsorted(cells.counts)
    names = tuple(cells.spelling[word] for word in words)
    if is_yes_or_no(words) and len({word in YES for word in words}) == 2:
        pair = names if tuple(words) in _TELLING_PAIRS else ("no", "yes")
        return Classes(pair, {word: int(word in YES) for word in words})
    if len(names) == 2:
        options = " ".join(f"--class '{name}'" for name in names)
        raise UserError(
            f"{cells.name} has two classes. Name both, with the positive one last: {options}, "
            "or the other way round."
        )
    if not 2 <= len(names) <= MAX_CLASSES:
        raise UserError(
            f"{cells.name} has {len(names):,} value(s) ({some(names, 3)}), and a label needs 2 to "
            f"{MAX_CLASSES:,}. Check --label."
        )
    return Classes(names, {word: position for position, word in enumerate(words)})
