"""Names and numbers as the report writes them."""

import math
from collections.abc import Iterable

from cbmtune.cbm.registry import Value

_METRICS = {"auroc": "AUROC", "aupr": "AUPR", "f1": "F1"}
_GREEK = {"alpha": "α", "beta": "β", "gamma": "γ", "lambda": "λ"}


def metric_name(name: str) -> str:
    return " ".join(_METRICS.get(word, word) for word in name.split("_"))


def setting_name(name: str) -> str:
    return f"{_GREEK[name]} ({name})" if name in _GREEK else name


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def value_text(value: Value) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def signed_text(value: float) -> str:
    return "undefined" if math.isnan(value) else f"{value:+.3f}".replace("-", "−")


def p_text(p: float) -> str:
    return "< 0.001" if p < 0.001 else f"{p:.3f}"


def listing(items: Iterable[str], last: str = "and") -> str:
    *others, final = list(items) or [""]
    return f"{', '.join(others)} {last} {final}" if others else final


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
