"""A run's corrected and nested scores, from the influence values in its ledger."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from cbmtune.cbm.evaluation.scoring import CORRECTION_GAP, GOALS
from cbmtune.datasets.dataset import Dataset
from cbmtune.tuning.outputs.progress import progress
from cbmtune.tuning.state.leaderboard import Leaderboard, TrialResult
from cbmtune.tuning.state.ledger import Fit, Ledger, at_once
from cbmtune.tuning.state.run import Run
from cbmtune.tuning.state.summary import Nested
from cbmtune.tuning.stats.bootstrap import (
    FEWEST_GROUPS,
    FoldScores,
    corrected_score,
    without_fold_bias,
)
from cbmtune.tuning.stats.design import Design
from cbmtune.tuning.stats.intervals import Estimate

_ARRAYS = ("objective", "metric", "by_class", CORRECTION_GAP)


def design_of(run: Run, dataset: Dataset) -> Design:
    metric = GOALS[run.spec.metric]
    return Design.of(metric, dataset.labels, run.classes, dataset.groups, run.read_folds())


def why_no_score(design: Design) -> str:
    """Empty if the data can support a corrected or nested score."""
    groups = int(design.effective_groups + 0.501)
    if groups >= FEWEST_GROUPS:
        return ""
    return (
        f"The data cannot support a score: it would rest on about {groups} "
        f"independent subjects or groups{' of the scarcer class' * (len(design.sides) > 1)}, and "
        f"it takes {FEWEST_GROUPS}. Add data or merge rare classes, until {FEWEST_GROUPS} folds "
        "can be drawn."
    )


def corrected(leaderboard: Leaderboard, design: Design) -> Estimate:
    spec = leaderboard.run.spec
    return corrected_score(candidates(leaderboard, design), GOALS[spec.metric], design, spec.seed)


def candidates(leaderboard: Leaderboard, design: Design) -> Iterator[FoldScores]:
    """Each fold's scores of all pairs of configuration and epoch count that selection saw."""
    run = leaderboard.run
    ended = [each for each in leaderboard.ranked() if each.ranks or each.status == "pruned"]

    def read(fold: int, result: TrialResult) -> FoldScores:
        if fit := next((fit for fit in result.fits if fit.fold == fold), None):
            return _read(run, fit, result.candidates, len(design.weights))
        values = np.full((len(result.candidates), len(design.weights)), np.nan)
        influence = np.zeros((len(values), len(design.folds[fold])), np.float32)
        return FoldScores(
            values[:, 0], influence, values[:, 0], influence, values, values[:, 0], influence
        )

    with progress("folds") as update:
        for fold in range(run.folds):
            update(fold, run.folds, "correcting the score")
            parts = at_once(run.store, partial(read, fold), ended)
            yield FoldScores(*map(np.concatenate, zip(*parts, strict=True)))


def nested(run: Run, dataset: Dataset, refits: Sequence[Leaderboard]) -> Nested | None:
    """From each outer fold's refit, which is a run of one configuration on that fold alone."""
    design = design_of(run, dataset)
    if why_no_score(design):
        return None
    folds = [
        _read(refit.run, winner.fits[0], [winner.epoch], len(design.weights))
        for refit in refits
        for winner in refit.leaders[:1]
    ]
    metric, scores = GOALS[run.spec.metric], tuple(float(fold.metric[0]) for fold in folds)
    return Nested(
        score=without_fold_bias(float(np.mean(scores)), metric, design),
        interval=corrected_score(folds, metric, design, run.spec.seed).interval,
        folds=scores,
    )


def _read(run: Run, fit: Fit, epochs: Sequence[int], columns: int) -> FoldScores:
    """One fit at these epochs. Where it has no value for each class, its mean stands for them."""
    arrays = Ledger(run.store).arrays(fit.key, lambda name: name.startswith(_ARRAYS))
    at = [fit.epochs.index(epoch) for epoch in epochs]
    metric = np.take(fit.scores[run.spec.metric], at)
    by_class = metric[:, None].repeat(columns, 1)
    if columns > 1:
        by_class[:] = [
            arrays.get(f"by_class.{e}", own) for e, own in zip(epochs, by_class, strict=True)
        ]
    objective, influence = (
        np.array([arrays[f"{kind}.{e}"] for e in epochs]) for kind in _ARRAYS[:2]
    )
    gaps = np.array([fit.gap(epoch) for epoch in epochs])
    of_gaps = np.array([arrays.get(f"{CORRECTION_GAP}.{e}", 0 * influence[0]) for e in epochs])
    values = np.take(fit.objective, at)
    return FoldScores(values, objective, metric, influence, by_class, gaps, of_gaps)
