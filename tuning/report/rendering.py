"""The sections in their order, and the page that holds them with everything that it needs."""

import base64
from pathlib import PurePosixPath

from jinja2 import Environment, PackageLoader, StrictUndefined
from plotly.offline import get_plotlyjs

from cbmtune.tuning.outputs.text import counted
from cbmtune.tuning.report.blocks import Section
from cbmtune.tuning.report.sections import (
    compute,
    concepts,
    effects,
    failures,
    headline,
    history,
    importance,
    interventions,
    leaderboard,
    learning_curves,
    methods,
    roc,
    variants,
)
from cbmtune.tuning.report.source import Source

_SECTIONS = (
    *(headline, leaderboard, variants, history, importance, learning_curves, roc, concepts),
    *(effects, interventions, failures, compute, methods),
)
"""To add one, write a module in `sections/` with a function `section`, and list it here."""


def sections_of(source: Source) -> list[Section]:
    return [module.section(source) for module in _SECTIONS]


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
        plotly=get_plotlyjs(),
    )
    return page.encode(errors="replace")
