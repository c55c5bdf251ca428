"""What the name of a split says: that it is for development, that it is sealed, or neither."""

import re
from functools import cache

_FILLER = r"(?:[ _.-]*(?:set|split|data|cohort|part))?"
_USUAL = {
    "train": re.compile(rf"(?:train|training|development|derivation|all){_FILLER}"),
    "val": re.compile(rf"(?:val|valid|validation|dev){_FILLER}"),
    "test": re.compile(rf"(?:test|testing){_FILLER}"),
}
_DEVELOPMENT = re.compile(
    r"(?:train(?:ing)?|trn?|val(?:id(?:ation)?)?|dev(?:elopment)?|tun(?:e|ing)|derivation)+"
)
_SEALED = re.compile(
    r"test(?:ing|set|data)?[a-z]?|tst|ext(?:ernal)?(?:test|val(?:idation)?)?|h[eo]ldout|sealed"
    r"|unseen|independent|prospective|temporal|ood|(?:public|private|final|internal|hidden)test"
)
_NEUTRAL = re.compile(r"set|split|data|cohort|part|extra|and|[a-z]")
_CONTRARY = re.compile(r"train\w*|not?|non|pre")


def usual_name(word: str) -> str:
    """`train`, `val` or `test` for the common ways to write those, and any other name as it is."""
    return next((name for name, ways in _USUAL.items() if ways.fullmatch(word)), word)


@cache
def is_sealed(split: str) -> bool:
    """Whether sweeps must stay away from a split of this name, such as `external validation`."""
    words = _words(split)
    return any(map(_SEALED.fullmatch, words)) and not any(map(_CONTRARY.fullmatch, words))


def is_for_development(split: str) -> bool:
    words = [word for word in _words(split) if not _NEUTRAL.fullmatch(word)]
    return bool(words) and all(map(_DEVELOPMENT.fullmatch, words))


def _words(split: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(h[eo]ld)[\W_]+out", r"\1out", split))
