"""The tables, figures and text that make up a section. Their text is escaped when it is written."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.table_formats import to_csv, to_latex, to_markdown
from cbmtune.tuning.outputs.text import score_text
from cbmtune.tuning.report.words import signed_text, value_text

_FLATTERED = "Not corrected for selection: the same folds chose the winner."


class Number(NamedTuple):
    """A cell with its text, and its exact parts for CSV by the ending of their column's name."""

    text: str
    parts: Mapping[str, float | None]
    bar: float | None = None
    """From 0 to 1, to be drawn beside it."""


def score(value: float) -> Number:
    return Number(score_text(value), {"": value})


def share(value: float, bar: bool = False) -> Number:
    text = "< 1%" if 0 < value < 0.01 else "> 99%" if 0.99 < value < 1 else f"{value:.0%}"
    return Number(text, {"": value}, value if bar else None)


def spread(folds: Array, bar: float | None = None) -> Number:
    """The mean and standard deviation over folds."""
    mean, sd = float(folds.mean()), float(folds.std(ddof=1)) if len(folds) > 1 else None
    rest = "" if sd is None or math.isnan(mean) else f" ± {sd:.3f}"
    return Number(score_text(mean) + rest, {"": mean, " sd": sd}, bar)


def span(low: float, high: float) -> Number:
    return Number(f"{signed_text(low)} to {signed_text(high)}", {" low": low, " high": high})


Cell = Number | str | bool | int | float | None


class Export(NamedTuple):
    label: str
    name: str
    content: bytes


@dataclass(frozen=True)
class Table:
    name: str
    caption: str
    rows: Sequence[Mapping[str, Cell]]
    shown: int = 12
    """Further rows wait behind a button."""
    marked: int | None = None
    """The row that stands out."""
    flattered: bool = False
    """Whether its scores come from the folds that chose the winner. Its exports then say so."""

    @cached_property
    def columns(self) -> list[str]:
        """Those that are not empty, in the rows' order."""
        names = dict.fromkeys(name for row in self.rows for name in row)
        return [n for n in names if any(row.get(n) not in (None, "") for row in self.rows)]

    @cached_property
    def numeric(self) -> list[bool]:
        return [
            not any(isinstance(row.get(name), str | bool) for row in self.rows)
            for name in self.columns
        ]

    @cached_property
    def texts(self) -> list[list[str]]:
        return [[_text(row.get(name)) for name in self.columns] for row in self.rows]

    def exports(self) -> list[Export]:
        exact: list[dict[str, Any]] = [{} for _ in self.rows]
        columns: dict[str, None] = {}
        for name in self.columns:
            for row, own in zip(self.rows, exact, strict=True):
                if (cell := row.get(name)) is not None:
                    parts = cell.parts if isinstance(cell, Number) else {"": cell}
                    own |= {name + ending: part for ending, part in parts.items()}
                    columns |= dict.fromkeys(name + ending for ending in parts)
        texts, note = [self.columns, *self.texts], _FLATTERED * self.flattered
        if note:
            exact, columns = [row | {"caveat": note} for row in exact], columns | {"caveat": None}
        return [
            Export("CSV", f"{self.name}.csv", to_csv(exact, list(columns))),
            Export("Markdown", f"{self.name}.md", to_markdown(texts, self.numeric, note)),
            Export("LaTeX", f"{self.name}.tex", to_latex(texts, self.numeric, note)),
        ]


def _text(cell: Cell) -> str:
    return cell.text if isinstance(cell, Number) else "" if cell is None else value_text(cell)


@dataclass(frozen=True)
class Figure:
    """`data` and `layout` are Plotly's, with text that `plots.py` has escaped."""

    title: str
    data: list[dict[str, Any]]
    layout: dict[str, Any]
    height: int = 300


@dataclass(frozen=True)
class Figures:
    figures: Sequence[Figure]
    caption: str = ""
    across: int = 1
    """How many stand side by side where there is room."""
    key: Sequence[tuple[str, str]] = ()
    """Names and colours, for figures too small to hold a legend."""


@dataclass(frozen=True)
class Text:
    text: str
    command: str = ""
    style: str = ""
    """A class of the style sheet: headline, lead, warning, note or quote."""


@dataclass(frozen=True)
class Points:
    points: Sequence[tuple[str, str]]
    """A heading and its sentences."""


Block = Table | Figures | Text | Points


@dataclass(frozen=True)
class Section:
    id: str
    title: str
    blocks: Sequence[Block]


NO_WINNER = Text("No concept model is complete, so there is nothing to show here.", style="note")
