"""The sections in their order, and the page that holds them with everything that it needs."""

import base64
from importlib.resources import files
from pathlib import PurePosixPath

from jinja2 import Environment, PackageLoader, StrictUndefined

from cbmtune.tuning.outputs.text import counted
from cbmtune.tuning.report import (
    answer,
    correcting,
    costs,
    learning,
    methods,
    predictions,
    ranking,
    searching,
)
from cbmtune.tuning.report.blocks import Section
from cbmtune.tuning.report.source import Source

_SECTIONS = (
    answer.section,
    ranking.leaderboard,
    ranking.variants,
    searching.history,
    searching.settings,
    learning.section,
    predictions.curves,
    predictions.concepts,
    correcting.section,
    costs.failures,
    costs.compute,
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
    standings = source.standings
    page = environment.get_template("page.html").render(
        name=PurePosixPath(source.run.store.uri).name,
        summary=source.summary,
        ended=len(standings.all) - len(standings.open),
        sections=sections,
        plotly=files("plotly").joinpath("package_data/plotly.min.js").read_text("utf-8"),
    )
    return page.encode(errors="replace")
