"""The score corrected for selection: bootstrap bias correction (Tsamardinos et al. 2018).

Each round resamples groups within every fold, picks the winner on the subjects that were drawn,
and scores it on those that were not. A metric on a resample is its value plus the weighted sum of
the subjects' influence values, so all rounds and candidates are one matrix product.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from cbmtune.cbm.evaluation.metrics import Array, Measured

ROUNDS = 1000


@dataclass(frozen=True)
class FoldScores:
    """One fold's n subjects under every candidate: values [A], contributions [A, n].

    The values are NaN for a candidate that was stopped before this fold.
    """

    counts: Array
    """[ROUNDS, n] from `fold_counts`."""
    objective: Measured
    metric: Measured


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: tuple[float, float]

    @classmethod
    def of(cls, rounds: Array, ceiling: float) -> "Estimate":
        ends = np.percentile(rounds, [2.5, 97.5])
        value, low, high = np.clip([rounds.mean(), *ends], 0, ceiling).tolist()
        return cls(value, (low, high))


def draw_counts(groups: Array, random: np.random.Generator) -> Array:
    """[ROUNDS, n] how often each subject is drawn. A fold of one group resamples its subjects."""
    group_of = np.unique(groups, return_inverse=True)[1]
    if not group_of.any():
        group_of = np.arange(len(groups))
    count = group_of.max() + 1
    counts = np.empty((ROUNDS, len(groups)), np.float32)
    for row in counts:
        row[:] = np.bincount(random.integers(count, size=count), minlength=count)[group_of]
    return counts


def fold_counts(groups: Array, folds: Sequence[Array], seed: int) -> Iterator[Array]:
    """Each fold's `draw_counts`. Folds that overlap must agree on which subjects were drawn."""
    random = np.random.default_rng(seed)
    if np.bincount(np.concatenate(folds)).max() == 1:
        return (draw_counts(groups[subjects], random) for subjects in folds)
    counts = draw_counts(groups, random)
    return (counts[:, subjects] for subjects in folds)


def resampled(measured: Measured, weights: Array) -> Array:
    """[ROUNDS, A] the metric under each row of weights; a row of zeros leaves it as it is."""
    scale = weights.shape[1] / np.maximum(weights.sum(1, keepdims=True), 1)
    return np.asarray(measured.value + (weights * scale) @ measured.influence.T)


def corrected_score(folds: Iterable[FoldScores], ceiling: float = 1.0) -> Estimate:
    """Folds are read one at a time, so only one fold's contributions need be in memory.

    A candidate that racing stopped still competes on the folds that it has: leaving it out would
    hide the selection that stopped it. It is ranked by its paired gain over the round's best whole
    candidate. Where every candidate is whole, that is the plain rule.
    """
    drawn, undrawn = [], []
    for fold in folds:
        left_out = (fold.counts == 0).astype(np.float32)
        drawn.append(resampled(fold.objective, fold.counts))
        undrawn.append(np.where(left_out.any(1)[:, None], resampled(fold.metric, left_out), np.nan))
    rounds, best_whole = np.arange(ROUNDS), np.nanargmax(sum(drawn), 1)
    # Rounding keeps the noise of a sum from choosing among equal candidates.
    gains = np.round(sum(np.nan_to_num(d - d[rounds, best_whole, None]) for d in drawn), 6)
    scores = [
        held_out[rounds, np.where(np.isnan(own), -np.inf, gains).argmax(1)]
        for own, held_out in zip(drawn, undrawn, strict=True)
    ]
    return Estimate.of(np.ma.masked_invalid(scores).mean(0).compressed(), ceiling)
