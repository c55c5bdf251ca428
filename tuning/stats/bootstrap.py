"""The score corrected for selection: bootstrap bias correction (Tsamardinos et al. 2018).

Each round resamples the groups of all folds together, picks the winner on the subjects that were
drawn, and scores it on those that were not. A metric on a resample is its value plus the weighted
sum of the subjects' influence values, so all rounds and candidates are a few matrix products.

Influence values are measured against their own fold, so a fold's lone positive has none. Each
fold's difference from the fold mean is therefore shared out among the subjects who made it.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.special import digamma

from cbmtune.cbm.evaluation.metrics import METRICS, Array, Metric
from cbmtune.cbm.evaluation.scoring import gap_penalty
from cbmtune.tuning.stats.design import Design, membership
from cbmtune.tuning.stats.intervals import Estimate, interval

ROUNDS = 1000
FEWEST_GROUPS = 5
"""With fewer effective groups than this, a sweep gives no corrected or nested score."""
_MOST_BLOCKS = 2000
_CROSS_VALIDATION = 1.5
"""Times the standard error under fixed models. Each subject also trains the other folds' models,
so a chance likeness of two subjects counts twice. On noise, that alone gives a factor of √2."""


class FoldScores(NamedTuple):
    """One fold's n subjects under each of A candidates: values [A] and influence values [A, n].

    The values are NaN for a candidate that was stopped before this fold.
    """

    objective: Array
    objective_influence: Array
    metric: Array
    metric_influence: Array
    by_class: Array
    """[A, C] the metric in each column of the `Design`."""
    gap: Array | None = None
    gap_influence: Array | None = None
    """The `correction_gap`, in a run whose winner must keep it small."""


def _resample(groups: Array, seed: int) -> tuple[Array, Array]:
    """Each subject's block [N], and how often each block is drawn in each round [ROUNDS, blocks].

    A block is a group. Very many groups are dealt at random into fewer blocks, to bound the cost.
    """
    random, group_of = np.random.default_rng(seed), np.unique(groups, return_inverse=True)[1]
    count = min(group_of.max() + 1, _MOST_BLOCKS)
    drawn = random.integers(count, size=(ROUNDS, count)) + count * np.arange(ROUNDS)[:, None]
    counts = np.bincount(drawn.ravel(), minlength=drawn.size).reshape(drawn.shape)
    return random.permutation(group_of.max() + 1)[group_of] % count, counts.astype(np.float32)


def corrected_score(
    folds: Iterable[FoldScores], metric: Metric, design: Design, seed: int
) -> Estimate:
    """The mean over the rounds. With a single candidate, that is its fold mean."""
    return corrected_rounds(folds, metric, design, seed)[0]


def corrected_rounds(
    folds: Iterable[FoldScores], metric: Metric, design: Design, seed: int
) -> tuple[Estimate, Array]:
    """The corrected score, and each round's score [ROUNDS]. One seed draws the same rounds.

    A candidate that racing stopped still competes on the folds that it has: leaving it out would
    hide the selection that stopped it. It is ranked by its paired gain over the round's best whole
    candidate. Where every candidate is whole, that is the plain rule.
    """
    block_of, counts = _resample(design.group_of, seed)
    left_out = (counts == 0) / np.float32((counts == 0).mean())
    scale = 1 / np.sqrt(np.float32(1 - design.leverage))
    inside, outside = ((weights - weights.mean(0)) * scale for weights in (counts, left_out))
    drawn, undrawn, by_class, gaps = [], [], [], []
    blocks = [membership(block_of[subjects], counts.shape[1]) for subjects in design.folds]
    for own, scores in zip(blocks, folds, strict=True):  # One fold is in memory at a time.
        drawn.append(scores.objective + inside @ (own @ scores.objective_influence.T))
        undrawn.append(scores.metric + outside @ (own @ scores.metric_influence.T))
        by_class.append(scores.by_class)
        if scores.gap is not None and scores.gap_influence is not None:
            gaps.append(scores.gap + inside @ (own @ scores.gap_influence.T))
    if gaps:
        penalty = gap_penalty(np.nanmean(gaps, 0))
        drawn = [own - penalty for own in drawn]
    for fold, luck in enumerate(_fold_luck(np.array(by_class)) * design.weights):
        shares = blocks[fold] @ design.shares(fold).T
        drawn[fold] += metric.sign * (inside @ shares) @ luck.T
        undrawn[fold] += outside @ shares @ luck.T
    rounds, best_whole = np.arange(ROUNDS), np.nanargmax(sum(drawn), 1)
    # Rounding keeps the noise of a sum from choosing among equal candidates.
    gains = np.round(sum(np.nan_to_num(d - d[rounds, best_whole, None]) for d in drawn), 6)
    winners = (np.where(np.isnan(own), -np.inf, gains).argmax(1) for own in drawn)
    held_out = np.mean([own[rounds, won] for own, won in zip(undrawn, winners, strict=True)], 0)
    value, variance = without_fold_bias(float(held_out.mean()), metric, design), held_out.var()
    if len(drawn) > 1:
        usual_winner = np.bincount(best_whole).argmax()
        fixed = np.mean([own[:, usual_winner] for own in undrawn], 0).var() / left_out.var()
        variance = max(variance, _CROSS_VALIDATION**2 * float(fixed))
    return Estimate(value, interval(value, float(variance), metric, design)), held_out


def _fold_luck(by_class: Array) -> Array:
    """[F, A, C] each fold's values less the fold mean. A missing fold counts as an average one."""
    whole = by_class[:, ~np.isnan(by_class).any((0, 2))].mean(1, keepdims=True)
    return np.asarray(by_class - np.where(np.isnan(by_class), whole, by_class).mean(0))


def without_fold_bias(mean: float, metric: Metric, design: Design) -> float:
    """A fold mean as it would be on many subjects, and within the metric's range.

    A guess's average precision is the prevalence on many subjects, and more on a fold with few
    positives. So its exact mean on these folds is moved down to the prevalence, and 1 stays 1.
    """
    if metric is not METRICS["aupr"]:
        return min(max(0.0, mean), metric.ceiling)
    negatives, positives = np.stack([design.sides[..., own].sum(-1) for own in design.folds], 1)
    n = negatives + positives
    guessed = (positives - 1 + negatives * (digamma(n + 1) - digamma(1)) / n) / (n - 1)
    return float(np.clip(1 - (1 - mean) * (negatives / n).mean() / (1 - guessed.mean()), 0, 1))
