"""A report's figures as SVG and PDF files. Matplotlib draws them, as Plotly needs a browser."""

import html
import io
import re
import warnings
from collections.abc import Iterator

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure as Canvas

from cbmtune.tuning.report.blocks import Export, Figures
from cbmtune.tuning.report.plots import GREY, Json

_COLUMN_INCHES = 3.3


def figure_files(block: Figures) -> Iterator[Export]:
    """For figures of lines, dots and heat maps. Text stays text, in fonts that journals accept."""
    style: Json = {"font.size": 8, "text.parse_math": False, "svg.fonttype": "none"}
    style |= {"pdf.fonttype": 42, "axes.spines.top": False, "axes.spines.right": False}
    for figure in block.figures:
        files = []
        with matplotlib.rc_context(style), warnings.catch_warnings(action="ignore"):  # type: ignore[arg-type]
            canvas = Canvas((_COLUMN_INCHES, _COLUMN_INCHES * figure.height / 300))
            axes = canvas.subplots()
            for trace in figure.data:
                (_heat_map if trace.get("type") == "heatmap" else _series)(axes, trace)
            _label(axes, figure.layout)
            if block.key and sum("line" in trace for trace in figure.data) >= len(block.key):
                lines = [axes.plot([], [], color=colour)[0] for _, colour in block.key]
                names = [name for name, _ in block.key]
                axes.legend(lines, names, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
            name = "-".join(re.findall(r"\w+", figure.title.lower()))[:60]
            for kind in ("svg", "pdf"):
                canvas.savefig(file := io.BytesIO(), format=kind, bbox_inches="tight")
                files.append(Export(kind.upper(), f"{name}.{kind}", file.getvalue()))
        yield from files


def _series(axes: Axes, trace: Json) -> None:
    x, y, line = trace["x"], trace["y"], trace.get("line", {})
    if isinstance(y[0], str):
        axes.set_yticks(range(len(y)), list(map(html.unescape, y)))
        axes.set_ylim(len(y) - 0.5, -0.5)
        y = range(len(y))
    colour = (line or trace["marker"])["color"]
    if "lines" in trace["mode"]:
        dashes = ":" if line.get("dash") else "-"
        steps = "steps-pre" if line.get("shape") == "vh" else "default"
        axes.plot(x, y, dashes, color=colour, linewidth=0.6 * line.get("width", 2), drawstyle=steps)
    if "markers" in trace["mode"]:
        bars = trace.get("error_x")
        reach = np.array([bars["arrayminus"], bars["array"]], float).clip(0) if bars else None
        axes.errorbar(x, y, xerr=reach, fmt="o", color=colour, markersize=4, capsize=2)


def _heat_map(axes: Axes, trace: Json) -> None:
    colours = LinearSegmentedColormap.from_list("", trace["colorscale"])
    places = np.arange(len(trace["x"]))
    axes.pcolormesh(places, places, trace["z"], cmap=colours, vmin=0, vmax=1)
    names = list(map(html.unescape, trace["x"]))
    slant: Json = {"rotation": 45, "ha": "right"} if len(names) > 2 else {}
    axes.set_xticks(places, names, **slant)
    axes.set_yticks(places, names)
    axes.invert_yaxis()
    for (row, column), share in np.ndenumerate(trace["z"]):
        ink = "white" if share > 0.6 else "black"
        axes.text(column, row, trace["text"][row][column], ha="center", va="center", color=ink)


def _label(axes: Axes, layout: Json) -> None:
    for side in "xy":
        own = layout[f"{side}axis"]
        axes.set(**{f"{side}label": html.unescape(own["title"]["text"])})
        if "range" in own:
            axes.set(**{f"{side}lim": own["range"]}, box_aspect=1)
    for shape in layout.get("shapes", ()):
        axes.axvline(shape["x0"], color=GREY, linestyle=":", linewidth=1)
