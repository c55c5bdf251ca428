"""The errors that reach a user as one short message, with no traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(ValueError):
    """A mistake in what the user gave. The message names the place, the value and the way out."""


class StorageError(UserError):
    """A folder or bucket could not be read or written, even after retries."""


def nearest(word: str, known: Iterable[str]) -> str:
    """Advice on a misspelt word: the closest known word, or else the first few known ones."""
    by_folded = {name.casefold(): name for name in known}
    if close := get_close_matches(word.casefold(), by_folded, n=1):
        return f"Did you mean '{by_folded[close[0]]}'?"
    names = list(by_folded.values())
    return f"Choose from: {', '.join(names[:20])}{', ...' if len(names) > 20 else '.'}"
