"""Scoring a run's finished fits anew from their predictions, when its metric or objective changes.

The new entries have keys of their own, so the old ones are there if the change is taken back.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache

import numpy as np

from cbmtune.cbm.config import Config
from cbmtune.cbm.evaluation.metrics import Array, Measured
from cbmtune.cbm.evaluation.scoring import (
    CONCEPT_AUROC,
    CORRECTION_GAP,
    INTERVENTION_AREA,
    LEAKAGE,
    Prediction,
    Scorer,
    objective,
)
from cbmtune.tuning.outputs.progress import say
from cbmtune.tuning.outputs.text import counted
from cbmtune.tuning.state import artifacts
from cbmtune.tuning.state.leaderboard import Leaderboard, TrialResult
from cbmtune.tuning.state.ledger import Fit, Ledger
from cbmtune.tuning.state.run import Run

_OF_WEIGHTS = (LEAKAGE, CORRECTION_GAP)
"""Scores that predictions alone do not give, and that no change of the metric alters."""


def scored(
    measured: dict[str, Measured], run: Run, config: Config, epoch: int
) -> tuple[float, dict[str, Array]]:
    """A fit's objective at an epoch, and the arrays from which the corrected score is made."""
    spec = run.spec
    goal, metric = objective(measured, spec.metric, spec.concept_weight), measured[spec.metric]
    value = float(goal.value)
    if CORRECTION_GAP in measured and not _is_incumbent(config, run):
        # The one-standard-error rule: the best of many that leads by less is likelier just lucky.
        value -= float(np.linalg.norm(goal.influence)) * (spec.repeats / run.folds) ** 0.5
    arrays = {"metric": metric.influence, "objective": goal.influence}
    arrays |= {"by_class": metric.by_class} if metric.by_class.size > 2 else {}
    if CORRECTION_GAP in measured:
        arrays |= {name: measured[name].influence for name in _OF_WEIGHTS}
    return value, {f"{n}.{epoch}": a.astype(np.float32) for n, a in arrays.items()}


def _is_incumbent(config: Config, run: Run) -> bool:
    """Whether it is the linear closed form on the first pooling, which rivals must beat."""
    pooling = run.space(0, "").dimensions.get("pooling")
    usual = not config.pools_patches or not pooling or config.pooling == pooling.nearest("")
    return (config.model, config.target_layers) == ("ridge", "none") and usual


def rescore(leaderboard: Leaderboard) -> None:
    """Enter every missing fit that an earlier scoring has the predictions of."""
    run, ledger = leaderboard.run, Ledger(leaderboard.run.store)
    scorer = cache(lambda: Scorer(run.dataset(), run.read_folds(), run.pools_concepts))
    missing = [each for s in leaderboard.open.values() for each in _earlier_fits(leaderboard, s)]
    weights = set(run.store.list(f"{artifacts.FOLDER}/") if missing else ())
    for result, key, earlier in missing:
        if key in leaderboard.fits or not _suffices(earlier, result, run):
            continue
        with suppress(KeyError):  # Of large data, the ledger has no predictions.
            fit, arrays = _rescored(earlier, result, scorer, run)
            for epoch in fit.epochs:
                if (name := artifacts.weights_name(earlier.key, epoch)) in weights:
                    run.store.write(artifacts.weights_name(key, epoch), run.store.read(name))
            ledger.enter(fit := fit.model_copy(update={"key": key}), arrays)
            leaderboard.enter([fit])
    if again := {key for _, key, _ in missing} - leaderboard.fits.keys():
        say(f"{counted(len(again), 'fit')} must train again to be given the new score.")


def _earlier_fits(
    leaderboard: Leaderboard, result: TrialResult
) -> Iterator[tuple[TrialResult, str, Fit]]:
    """Each missing fit's key, with that fit under any earlier scoring."""
    run, config = leaderboard.run, result.config
    for scoring in run.scorings:
        for fold, key in enumerate(result.keys):
            then = run.key(config, config.stages[-1], fold, result.proposal.epochs, scoring)
            if key not in leaderboard.fits and then in leaderboard.fits:
                yield result, key, leaderboard.fits[then]


def _suffices(fit: Fit, result: TrialResult, run: Run) -> bool:
    """Scores with corrected concepts take the model's weights, and not only its predictions."""
    lacks = run.scoring.intervenes and INTERVENTION_AREA not in fit.scores
    return run.spec.metric != INTERVENTION_AREA and not (lacks and result.config.kind.competes)


def _rescored(
    fit: Fit, result: TrialResult, scorer: Callable[[], Scorer], run: Run
) -> tuple[Fit, dict[str, Array]]:
    if fit.cause:
        return fit, {}
    objectives = []
    read = ("classes.", "concepts.", *_OF_WEIGHTS)
    arrays = Ledger(run.store).arrays(fit.key, lambda name: name.startswith(read))
    for at, epoch in enumerate(fit.epochs):
        prediction = Prediction(arrays[f"classes.{epoch}"], arrays[f"concepts.{epoch}"])
        wanted = (run.spec.metric, CONCEPT_AUROC)
        measured = scorer().measure(fit.fold, prediction, result.config.kind.competes, wanted)
        for name in _OF_WEIGHTS if CORRECTION_GAP in fit.scores else ():
            measured[name] = Measured(np.array(fit.scores[name][at]), arrays[f"{name}.{epoch}"])
        value, own = scored(measured, run, result.config, epoch)
        objectives.append(value)
        arrays |= own
    kept = fit.scores if run.scoring.intervenes else {*measured, LEAKAGE}
    scores = {name: fit.scores[name] for name in fit.scores if name in kept}
    return fit.model_copy(update={"objective": tuple(objectives), "scores": scores}), arrays
