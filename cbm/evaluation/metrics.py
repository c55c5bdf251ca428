"""Metrics in NumPy, each with every subject's contribution to it.

A contribution is the metric's derivative by the subject's weight. Contributions sum to zero, and
they turn the metric of any resample into one dot product (see `tuning/stats/bootstrap.py`).

Shapes: `truth` [C, n] is 1, 0, or NaN where unknown; `scores` [..., C, n]. A metric that is
undefined, for want of a class, is NaN.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Measured(NamedTuple):
    value: Array
    """[...]"""
    influence: Array
    """[..., n]"""

    def mean(self) -> "Measured":
        """Average over the last leading dimension."""
        return Measured(self.value.mean(-1), self.influence.mean(-2))


class _Ranking:
    """Sums over the subjects that score below, or no higher than, each subject."""

    def __init__(self, scores: Array) -> None:
        self.shape = scores.shape
        flat = scores.reshape(-1, scores.shape[-1])
        rows, n = flat.shape
        row = np.arange(rows)[:, None]
        self.order = np.argsort(flat, axis=-1) + row * n
        ranked = flat.ravel()[self.order]
        starts = np.ones((rows, n + 1), bool)
        starts[:, 1:-1] = ranked[:, 1:] != ranked[:, :-1]
        place = np.arange(n + 1)
        first = np.maximum.accumulate(np.where(starts, place, 0), axis=-1)[:, :-1]
        after = np.minimum.accumulate(np.where(starts, place, n)[:, :0:-1], axis=-1)[:, ::-1]
        self.bounds = np.empty((2, rows * n), np.intp)
        self.bounds[:, self.order] = np.stack([first, after]) + row * (n + 1)

    def sums(self, values: Array) -> Array:
        """[2, ...]: the sum of `values` strictly below each subject, and up to its ties."""
        ranked = np.broadcast_to(values, self.shape).ravel()[self.order]
        running = np.zeros((len(ranked), ranked.shape[1] + 1))
        np.cumsum(ranked, axis=-1, out=running[:, 1:])
        return running.ravel()[self.bounds].reshape(2, *self.shape)


def _count(members: Array) -> Array:
    total = members.sum(-1, keepdims=True)
    return np.where(total > 0, total, np.nan)


def column_auroc(truth: Array, scores: Array) -> Measured:
    """The AUROC of each column, from its placement values."""
    present, absent = truth == 1, truth == 0
    positives, negatives = _count(present), _count(absent)
    ranking = _Ranking(scores)
    beats = ranking.sums(absent).mean(0) / negatives
    beaten = 1 - ranking.sums(present).mean(0) / positives
    value = (beats * present).sum(-1, keepdims=True) / positives
    shares = present * (beats - value) / positives + absent * (beaten - value) / negatives
    return Measured(value[..., 0], shares)


def column_average_precision(truth: Array, scores: Array) -> Measured:
    present, known = truth == 1, ~np.isnan(truth)
    positives = _count(present)
    ranking = _Ranking(scores)
    hits = positives - ranking.sums(present)[0]
    called = np.maximum(_count(known) - ranking.sums(known)[0], 1)
    precision = hits / called
    value = (precision * present).sum(-1, keepdims=True) / positives
    raises = ranking.sums(present / called)[1]
    dilutes = ranking.sums(present * precision / called)[1]
    return Measured(
        value[..., 0], (present * (precision - value + raises) - known * dilutes) / positives
    )


def column_accuracy(truth: Array, calls: Array) -> Measured:
    known, hits = ~np.isnan(truth), truth == calls
    value = hits.sum(-1, keepdims=True) / _count(known)
    return Measured(value[..., 0], (hits - known * value) / _count(known))


def column_f1(truth: Array, calls: Array) -> Measured:
    present, calls = truth == 1, calls & ~np.isnan(truth)
    hits, total = 2 * (present & calls), _count(present) + calls.sum(-1, keepdims=True)
    f1 = hits.sum(-1, keepdims=True) / total
    return Measured(f1[..., 0], (hits - f1 * (1 * present + calls)) / total)


def _one_against_rest(column: Callable[[Array, Array], Measured]) -> Callable[..., Measured]:
    def metric(truth: Array, scores: Array) -> Measured:
        first = 1 if len(truth) == 2 else 0
        return column(truth[first:], scores[..., first:, :]).mean()

    return metric


def _called(scores: Array) -> Array:
    return np.equal(scores.argmax(-2)[..., None, :], np.arange(scores.shape[-2])[:, None])  # type: ignore[no-any-return]


def _subject_mean(values: Array) -> Measured:
    value = values.mean(-1, keepdims=True)
    return Measured(value[..., 0], (values - value) / values.shape[-1])


def _accuracy(truth: Array, scores: Array) -> Measured:
    return _subject_mean((truth * _called(scores)).sum(-2))


def _log_loss(truth: Array, scores: Array) -> Measured:
    floor = np.finfo(np.float32).eps
    return _subject_mean(-np.log(np.maximum((truth * scores).sum(-2), floor)))


def _balanced_accuracy(truth: Array, scores: Array) -> Measured:
    hits, members = truth * _called(scores), _count(truth)
    recall = hits.sum(-1, keepdims=True) / members
    return Measured(recall[..., 0], (hits - truth * recall) / members).mean()


def _macro_f1(truth: Array, scores: Array) -> Measured:
    return column_f1(truth, _called(scores)).mean()


@dataclass(frozen=True)
class Metric:
    measure: Callable[[Array, Array], Measured]
    sign: int = 1
    """-1 where lower is better."""
    ceiling: float = 1.0

    def __call__(self, labels: Array, probabilities: Array) -> Measured:
        """Score `probabilities` [..., n, C] against `labels` [n]."""
        truth = np.equal(np.arange(probabilities.shape[-1])[:, None], labels).astype(float)
        return self.measure(truth, probabilities.swapaxes(-1, -2))


METRICS = {
    "auroc": Metric(_one_against_rest(column_auroc)),
    "aupr": Metric(_one_against_rest(column_average_precision)),
    "accuracy": Metric(_accuracy),
    "balanced_accuracy": Metric(_balanced_accuracy),
    "macro_f1": Metric(_macro_f1),
    "log_loss": Metric(_log_loss, sign=-1, ceiling=np.inf),
}
