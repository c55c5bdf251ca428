"""The winner's learning curves."""

from collections.abc import Sequence

import numpy as np

from cbmtune.cbm.evaluation.scoring import CONCEPT_AUROC
from cbmtune.tuning.report import plots
from cbmtune.tuning.report.blocks import NO_WINNER, Figure, Figures, Section, Text
from cbmtune.tuning.report.source import Source
from cbmtune.tuning.report.words import metric_name
from cbmtune.tuning.state.leaderboard import TrialResult
from cbmtune.tuning.state.ledger import Fit

_TITLE = "Learning curves"


def section(source: Source) -> Section:
    if not (winner := source.winner):
        return Section("learning", _TITLE, [NO_WINNER])
    if winner.config.kind.solver:
        why = Text("The winner is solved in one step, so it has no such curve.", style="note")
        return Section("learning", _TITLE, [why])
    figures = [_validation(winner, source.summary.metric)]
    below = [fit for key in winner.concept_keys if (fit := source.leaderboard.fits.get(key))]
    if below:
        figures.append(_loss("Training loss, concept stage", below, winner.config.concept_epochs))
    elif CONCEPT_AUROC in winner.fits[0].scores:
        figures.append(_validation(winner, CONCEPT_AUROC))
    figures.append(
        _loss("Training loss" + ", target stage" * bool(below), winner.fits, winner.epoch)
    )
    caption = (
        "The winner's mean over the folds. The band runs from the lowest fold to the highest: it "
        "is a spread, not an interval. "
    ) * (source.run.folds > 1) + "Validation scores are flattered by selection."
    return Section("learning", _TITLE, [Figures(figures, caption, len(figures))])


def _validation(winner: TrialResult, metric: str) -> Figure:
    folds = np.array([winner.scores(metric, epoch) for epoch in winner.scored]).T
    data = plots.banded(winner.scored, folds, "fold mean", plots.BLUE)
    return _figure(f"Validation {metric_name(metric)}", data, winner.epoch)


def _loss(title: str, fits: Sequence[Fit], chosen: int) -> Figure:
    epochs = min(len(fit.losses) for fit in fits)
    folds = np.array([fit.losses[:epochs] for fit in fits])
    return _figure(
        title, plots.banded(range(1, epochs + 1), folds, "fold mean", plots.ORANGE), chosen
    )


def _figure(title: str, data: list[plots.Json], chosen: int) -> Figure:
    layout = {"xaxis": plots.axis("Epoch"), **plots.rule(chosen, "chosen")}
    return Figure(title, data, {**layout, "showlegend": False, "margin": {"t": 22, "r": 26}}, 270)
