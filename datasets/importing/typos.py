"""Values of a column that are probably one value typed in two ways."""

import re
from collections import defaultdict
from collections.abc import Mapping

_RARE, _COMMON = 2, 5
_BETWEEN_LETTERS = re.compile(r"(?<=[^\W\d_])[\s_.-]+(?=\w)")


def lookalikes(counts: Mapping[str, int]) -> list[list[str]]:
    """Sets of values that differ in spacing or a plural, or by a rare slip of one letter."""
    words = [word for word in counts if re.search(r"[^\W\d_]{3}", word)]
    alike = defaultdict(list)
    for word in words:
        alike[_BETWEEN_LETTERS.sub("", word).removesuffix("s")].append(word)
    found = [each for each in alike.values() if len(each) > 1]
    common = [word for word in words if counts[word] >= _COMMON]
    for word, *others in alike.values():
        if not others and counts[word] <= _RARE:
            found += [[usual, word] for usual in common if _is_slip(word, usual)][:1]
    return found


def _is_slip(typed: str, usual: str) -> bool:
    """Whether one letter, well inside a long word, is wrong, lost, doubled or swapped.

    Opposites and grades differ at the start of a word or in a short one: `irregular`, `atypical`,
    `macrolobulated`, `grade III`.
    """
    at = next((at for at, (a, b) in enumerate(zip(typed, usual, strict=False)) if a != b), None)
    at = min(len(typed), len(usual)) if at is None else at
    one, other = typed[at:], usual[at:]
    is_one_edit = other in (one[1:], one[1::-1] + one[2:]) or other[1:] in (one, one[1:])
    before, after = re.split(r"[\W\d_]", usual[:at])[-1], re.split(r"[\W\d_]", other)[0]
    changed = set(one[:1] + other[:1])
    return (
        is_one_edit
        and len(before) >= 3
        and len(before + after) >= 5
        and all(map(str.isalpha, changed))
    )
