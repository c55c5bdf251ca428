"""How typed text is compared, and the words that mean yes, no or nothing."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

YES = frozenset(
    {"yes", "y", "true", "t", "1", "+", "x", "present", "positive", "pos"}
    | {"ja", "oui", "si", "sí", "wahr", "vrai", "✓", "✔", "☑", "√"}
)
NO = frozenset(
    {"no", "n", "false", "f", "0", "-", "-1", "absent", "negative", "neg"}
    | {"nein", "non", "falsch", "faux"}
)
MISSING = frozenset(
    {"na", "n/a", "n.a", "#n/a", "<na>", "nan", "null", "?", "--", "–", "—"}
    | {"unknown", "not applicable", "not available"}
)
# Excel's errors as a CSV holds them, in any language: #DIV/0!, #NAME?, #NV. And LibreOffice's.
_SPREADSHEET_ERROR = re.compile(
    r"#[¡¿]?[^\W\d][\w/ .]*[!?]|#(?:n/?[abdv]|н/д|getting_data)|#{3,}|err:\d{3}"
)

_FULL_STOP = re.compile(r"(?<=[^\W\d_])\.$")
# Three zeros may be thousands.
_WHOLE_NUMBER = re.compile(r"(-?\d+)(?:[.,](?!000$)0+|(?:[.,]0+)?[eE]\+00)")


def tidy(text: str) -> str:
    """`text` without stray spaces, and `882.0` as `882`."""
    text = " ".join(unicodedata.normalize("NFC", text).replace("−", "-").split())
    return whole[1] if (whole := _WHOLE_NUMBER.fullmatch(text)) else text


def normalise(text: str) -> str:
    """`text` in the form that is compared: tidied, in lower case, with no closing full stop."""
    return _FULL_STOP.sub("", tidy(unicodedata.normalize("NFKC", text))).casefold()


def spellings(counts: Mapping[str, int]) -> dict[str, str]:
    """The commonest spelling of each normalised text; of equally common ones, the plainest."""
    return {
        normalise(text): text
        for text in sorted(
            counts, key=lambda text: (counts[text], text.isascii(), -len(text), text)
        )
    }


def is_yes_or_no(normalised: Iterable[str]) -> bool:
    """Whether these values can be read as yes and no without merging two that differ."""
    values = set(normalised)
    # Beside 0, -1 is a third state, and beside y, x is a letter.
    distinct_pair = {"0", "-1"} <= values or {"x", "y"} <= values
    return values <= YES | NO and not distinct_pair


def missing_markers(normalised: Iterable[str]) -> frozenset[str]:
    """The words that mean "not recorded" here. A dash does, except beside + or yes."""
    words = set(normalised)
    markers = MISSING | set(filter(_SPREADSHEET_ERROR.fullmatch, words))
    others = words - markers - {"-", ""}
    dash_means_no = others <= YES or any(word.strip("+") == "" for word in others)
    return markers if dash_means_no else markers | {"-"}


def printable(line: str) -> str:
    """`line` with control characters escaped, so that a cell cannot send terminal commands."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)


def some(items: Sequence[str], most: int = 5) -> str:
    """The first few items, and how many more there are."""
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more
