"""The sections in their order, and the page that holds them with everything that it needs."""

import base64
from pathlib import PurePosixPath

from jinja2 import Environment, PackageLoader, StrictUndefined
from plotly.offline import get_plotlyjs  # type: ignore[import-untyped]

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
    leaderboard, summary = source.leaderboard, source.summary
    ended = len(leaderboard.all) - len(leaderboard.open)
    facts = [
        f"{ended} of {summary.counts['planned']} configurations",
        counted(summary.counts["subjects"], "subject"),
        counted(summary.counts["folds"], "fold"),
        summary.updated.strftime("%Y-%m-%d %H:%M %Z"),
    ]
    name = PurePosixPath(source.run.store.uri).name
    return page(name, summary.state, facts, summary.data, summary.fingerprint, sections)


def page(
    name: str, state: str, facts: list[str], data: str, fingerprint: str, sections: list[Section]
) -> bytes:
    """`name`, `state` and `facts` head the page, and the data set stands at its foot."""
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    environment.filters["kind"] = lambda block: type(block).__name__
    text = environment.get_template("page.html").render(
        name=name,
        state=state,
        facts=facts,
        data=data,
        fingerprint=fingerprint,
        sections=sections,
        plotly=get_plotlyjs(),
    )
    return text.encode(errors="replace")
