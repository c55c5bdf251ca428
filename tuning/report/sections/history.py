"""The search history: each configuration's objective, in the order tried."""

from collections.abc import Sequence

import numpy as np

from cbmtune.cbm.evaluation.scoring import CONCEPT_AUROC, GOALS, LEAKAGE_WEIGHT, MOST_GAP
from cbmtune.cbm.registry import Value
from cbmtune.tuning.report import plots
from cbmtune.tuning.report.blocks import NO_WINNER, Figure, Figures, Section
from cbmtune.tuning.report.source import Source
from cbmtune.tuning.report.words import metric_name
from cbmtune.tuning.state.leaderboard import TrialResult

KEY = "The star is the winner, and hollow points were pruned."


def rule_text() -> str:
    """How a run that checks corrections chooses its winner, beyond `objective_text`."""
    return (
        f"The objective also lost {LEAKAGE_WEIGHT:g} × leakage (the probability that moved between "
        "classes when every concept was confirmed as displayed), and one standard error "
        "for all but the linear closed form on its first pooling. With every recorded concept set, "
        f"the winner's log loss had to be within {MOST_GAP:g} of logistic regression's on them."
    )


def objective_text(source: Source) -> str:
    spec = source.run.spec
    metric = ("minus " if GOALS[spec.metric].sign < 0 else "") + metric_name(spec.metric)
    if spec.concept_weight and all(CONCEPT_AUROC in s.fits[0].scores for s in source.tried):
        return f"{metric} plus {spec.concept_weight:g} × mean concept AUROC"
    return metric


def tip(result: TrialResult) -> str:
    return f"{result.name} {result.proposal.id}: objective {result.objective:.3f}"


def markers(
    source: Source, own: Sequence[TrialResult], x: Sequence[Value], name: str, colour: str
) -> plots.Json:
    shapes = ["star" if s is source.winner else "circle" if s.ranks else "circle-open" for s in own]
    sizes = [15 if s is source.winner else 8 for s in own]
    y = [s.objective for s in own]
    return plots.dots(
        x,
        y,
        name,
        colour,
        map(tip, own),
        symbol=shapes,
        size=sizes,
        line={"width": 1.2, "color": colour},
    )


def section(source: Source) -> Section:
    if not source.winner:
        return Section("history", "Search history", [NO_WINNER])
    complete = [s for s in source.tried if s.ranks]
    best = np.maximum.accumulate([s.objective for s in complete])
    x = [s.proposal.number + 1 for s in (*complete, source.tried[-1])]
    data = [plots.line(x, [*best, best[-1]], "best so far", plots.GREY, shape="hv", width=1.5)]
    for place, name in enumerate(dict.fromkeys(s.config.variant for s in source.tried)):
        own = [s for s in source.tried if s.config.variant == name]
        colour, x = plots.COLOURS[place % len(plots.COLOURS)], [s.proposal.number + 1 for s in own]
        data.append(markers(source, own, x, "", colour) | {"legendgroup": plots.plain(name)})
        data.append(
            plots.dots([None], [None], name, colour, []) | {"legendgroup": plots.plain(name)}
        )
    across = plots.axis(
        "Configuration, in the order tried", dtick=1 if len(source.ranked) < 12 else None
    )
    figure = Figure("", data, {"xaxis": across, "yaxis": plots.axis("Objective")}, 380)
    caption = f"{KEY} If the line still rises at the right, more trials may help."
    return Section("history", "Search history", [Figures([figure], caption)])
