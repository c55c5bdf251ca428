"""The score corrected for selection: bootstrap bias correction (Tsamardinos et al. 2018).

Each round resamples groups within every fold, picks the winner on the subjects that were drawn,
and scores it on those that were not. A metric on a resample is its value plus the weighted sum of
the subjects' contributions (`cbm/metrics.py`), so all rounds and candidates are one matrix product.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from cbmtune.cbm.metrics import Array, Measured

ROUNDS = 1000


@dataclass(frozen=True)
class FoldScores:
    """One fold's n subjects under every candidate: values [A], contributions [A, n]."""

    groups: Array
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


def resampled(measured: Measured, weights: Array) -> Array:
    """[ROUNDS, A] the metric under each row of weights; a row of zeros leaves it as it is."""
    scale = weights.shape[1] / np.maximum(weights.sum(1, keepdims=True), 1)
    return np.asarray(measured.value + (weights * scale) @ measured.contributions.T)


def corrected_score(folds: Iterable[FoldScores], seed: int, ceiling: float = 1.0) -> Estimate:
    """Folds are read one at a time, so only one of them need be in memory."""
    random = np.random.default_rng(seed)
    drawn = undrawn = usable = np.zeros(1)
    for fold in folds:
        counts = draw_counts(fold.groups, random)
        left_out = counts == 0
        some = left_out.any(1, keepdims=True)
        drawn = drawn + resampled(fold.objective, counts)
        undrawn = undrawn + some * resampled(fold.metric, left_out.astype(np.float32))
        usable = usable + some
    # Rounding keeps the noise of a sum from choosing among equal candidates.
    winners = drawn.round(6).argmax(1)
    rounds = np.flatnonzero(usable)
    return Estimate.of(undrawn[rounds, winners[rounds]] / usable[rounds, 0], ceiling)
