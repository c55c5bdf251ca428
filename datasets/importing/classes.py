"""From the label column to classes."""

from collections.abc import Mapping
from dataclasses import dataclass

from natsort import natsorted

from cbmtune.cluster.errors import UserError, nearest
from cbmtune.datasets.importing.cells import Cells
from cbmtune.datasets.words import YES, fold, is_yes_or_no, some

MAX_CLASSES = 5000
_TELLING_PAIRS = (("0", "1"), ("negative", "positive"), ("absent", "present"))


@dataclass(frozen=True)
class Classes:
    """The class names, and the class of each word of the label column that has one."""

    names: tuple[str, ...]
    of_word: Mapping[str, int]


def named_classes(cells: Cells, given: Mapping[str, tuple[str, ...]]) -> Classes:
    """The classes that the user listed."""
    if len(given) < 2 or len({fold(name) for name in given} - {""}) < len(given):
        raise UserError(
            f"--class names {some([repr(name) for name in given])}. Give it once for each of at "
            "least two different classes: --class benign --class malignant."
        )
    of_word: dict[str, int] = {}
    for position, (name, values) in enumerate(given.items()):
        for word in map(fold, values or [name]):
            if of_word.setdefault(word, position) != position:
                raise UserError(f"--class puts '{word}' in two classes. Keep it in one.")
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
