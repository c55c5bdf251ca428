"""Pieces of Plotly figures. Plotly reads tags in its text, so all text passes through `plain`."""

import html
import math
from collections.abc import Iterable
from typing import Any

from cbmtune.cbm.evaluation.metrics import Array

Json = dict[str, Any]
COLOURS = ("#0b6aa8", "#d9730d", "#1a9470", "#b5549a", "#6d5bd0", "#a68a00", "#3fa9d6", "#8c564b")
BLUE, ORANGE, GREEN = COLOURS[:3]
GREY = "#8793a0"


def plain(text: str) -> str:
    return html.escape(text, quote=False)


def _values(values: Iterable[Any]) -> list[Any]:
    def one(value: Any) -> Any:
        if isinstance(value, str):
            return plain(value)
        return float(f"{value:.5g}") if value is not None and math.isfinite(value) else None

    return list(map(one, values))


def trace(x: Iterable[Any], y: Iterable[Any], name: str = "", **rest: Any) -> Json:
    """One with no name stays out of the legend."""
    return {"x": _values(x), "y": _values(y), "name": plain(name), "showlegend": bool(name)} | rest


def line(x: Iterable[Any], y: Iterable[Any], name: str, colour: str, **style: Any) -> Json:
    rest = {} if name else {"hoverinfo": "skip"}
    return trace(x, y, name, mode="lines", line={"color": colour, "width": 2.2} | style, **rest)


def dots(
    x: Iterable[Any], y: Iterable[Any], name: str, colour: str, tips: Iterable[str], **style: Any
) -> Json:
    marker = {"color": colour, "size": 8, "opacity": 0.85} | style
    hover = {"hovertext": _values(tips), "hoverinfo": "text"}
    return trace(x, y, name, mode="markers", marker=marker, **hover)


def banded(x: Iterable[float], folds: Array, name: str, colour: str) -> list[Json]:
    """The mean of `folds` [folds, x], in a band from the lowest fold to the highest."""
    x = list(x)
    outline = line([*x, *reversed(x)], [*folds.min(0), *folds.max(0)[::-1]], "", colour, width=0)
    band = outline | {"fill": "toself", "fillcolor": f"{colour}22"}
    mean = line(x, folds.mean(0), name, colour) | ({"mode": "markers"} if len(x) == 1 else {})
    return [band | {"legendgroup": plain(name)}, mean | {"legendgroup": plain(name)}]


def whiskers(values: list[float], ends: list[tuple[float, float]], colour: str) -> Json:
    above = _values(high - value for value, (_, high) in zip(values, ends, strict=True))
    below = _values(value - low for value, (low, _) in zip(values, ends, strict=True))
    return {"array": above, "arrayminus": below, "color": colour, "thickness": 2.5, "width": 5}


def rule(x: float, label: str = "") -> Json:
    """A dotted upright line, as part of a layout."""
    shape = {"type": "line", "x0": x, "x1": x, "yref": "paper", "y0": 0, "y1": 1}
    text = {"text": plain(label), "x": x, "yref": "paper", "y": 1, "yanchor": "bottom"}
    return {
        "shapes": [shape | {"line": {"color": GREY, "width": 1.5, "dash": "dot"}}],
        "annotations": [text | {"showarrow": False}] if label else [],
    }


def axis(title: str = "", **rest: Any) -> Json:
    return {"title": {"text": plain(title)}} | rest


def rows_axis() -> Json:
    """Names down the side, the first at the top."""
    return axis(type="category", autorange="reversed", showline=False, dtick=1)
