"""One class against the rest: the rates of a diagnostic test, with 95% intervals."""

import math

import numpy as np

from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.tuning.stats.bootstrap import Estimate

UNDEFINED = Estimate(math.nan, (math.nan, math.nan))
_Z = 1.959964


def called_rates(truth: Array, called: Array, groups: Array) -> dict[str, Estimate]:
    """From who has the class and who was given it [n]."""
    among = {"sensitivity": truth, "specificity": ~truth, "ppv": called, "npv": ~called}
    return {name: share((truth == called)[own], groups[own]) for name, own in among.items()}


def share(hits: Array, groups: Array) -> Estimate:
    """With Wilson's interval, which unlike a bootstrap's stays wide when all are hits.

    Subjects of one group count for less, as far as they are alike (the design effect).
    """
    if not len(hits):
        return UNDEFINED
    value, group_of = float(hits.mean()), np.unique(groups, return_inverse=True)[1]
    if value in (0, 1):
        return _wilson(value, group_of.max() + 1)
    effect = (np.bincount(group_of, hits - value) ** 2).sum() / ((hits - value) ** 2).sum()
    return _wilson(value, len(hits) / max(1, effect))


def sensitivity_at(specificity: float, truth: Array, scores: Array, counts: Array) -> Estimate:
    """The best sensitivity with at least this specificity, on the ROC curve.

    Each resample in `counts` [rounds, n] finds its own threshold, so the interval includes the
    doubt about that. It is never narrower than Wilson's.
    """
    if truth.all() or not truth.any():
        return UNDEFINED
    order = np.flatnonzero(~truth)[np.argsort(scores[~truth])]

    def under(weights: Array) -> Array:
        passed, positives = weights[:, order].cumsum(1), weights[:, truth]
        needed = np.ceil((specificity * passed[:, -1:].astype(float)).round(6))
        cuts = scores[order][(passed >= needed).argmax(1), None]
        defined = (passed[:, -1] > 0) & positives.any(1)
        found = (positives * (scores[truth] > cuts)).sum(1)
        return np.asarray(found[defined] / positives.sum(1)[defined])

    least = _wilson(float(under(np.ones((1, len(truth))))[0]), truth.sum())
    low, high = Estimate.of(under(counts), 1).interval
    return Estimate(least.value, (min(low, least.interval[0]), max(high, least.interval[1])))


def _wilson(value: float, count: float) -> Estimate:
    extra = _Z**2 / count
    half = math.sqrt(extra * value * (1 - value) + extra**2 / 4)
    low, high = ((value + extra / 2 + sign * half) / (1 + extra) for sign in (-1, 1))
    return Estimate(value, (max(0.0, float(low)), min(1.0, float(high))))
