"""Numbers and tables as plain text, which reads the same on a terminal and in a job's log."""

import math
from collections.abc import Sequence


def score_text(value: str | float | None) -> str:
    if value is None or value == "":
        return "-"
    return "undefined" if math.isnan(float(value)) else f"{float(value):.3f}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def some_names(names: Sequence[str], most: int = 10) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def text_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
