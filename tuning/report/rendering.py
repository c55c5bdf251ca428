"""The sections in their order, and the page that holds them with everything that it needs."""

import base64
from importlib.resources import files
from pathlib import PurePosixPath

from jinja2 import Environment, PackageLoader, StrictUndefined

from cbmtune.tuning.outputs.text import counted
from cbmtune.tuning.report.blocks import Section
from cbmtune.tuning.report.sections import (
    compute,
    effects,
    headline,
    history,
    interventions,
    leaderboard,
    learning_curves,
    methods,
    predictions,
)
from cbmtune.tuning.report.source import Source

_SECTIONS = (
    headline.section,
    leaderboard.leaderboard,
    leaderboard.variants,
    history.history,
    history.settings,
    learning_curves.section,
    predictions.curves,
    predictions.concepts,
    effects.section,
    interventions.section,
    compute.failures,
    compute.compute,
    methods.section,
)


def sections_of(source: Source) -> list[Section]:
    return [section(source) for section in _SECTIONS]


def render(source: Source, sections: list[Section]) -> bytes:
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    environment.filters["counted"] = counted
    environment.filters["kind"] = lambda block: type(block).__name__
    leaderboard = source.leaderboard
    page = environment.get_template("page.html").render(
        name=PurePosixPath(source.run.store.uri).name,
        summary=source.summary,
        ended=len(leaderboard.all) - len(leaderboard.open),
        sections=sections,
        plotly=files("plotly").joinpath("package_data/plotly.min.js").read_text("utf-8"),
    )
    return page.encode(errors="replace")
