"""The label's metrics, each with every subject's influence on it.

An influence value is the metric's derivative by the subject's weight. The values sum to zero, and
they turn the metric of any resample into one dot product (see `tuning/stats/bootstrap.py`).
A metric that is undefined, for want of a class, is NaN.

To add a metric, write a function like `_accuracy` and give it a line in `METRICS`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cbmtune.cbm.evaluation.auroc_aupr import Ranking, nan_if_zero

Array = NDArray[Any]
NOT_COMPUTED: Array = np.zeros(0)


class Measured(NamedTuple):
    value: Array
    """[...]"""
    influence: Array = NOT_COMPUTED
    """[..., n]"""
    by_class: Array = NOT_COMPUTED
    """[..., C] the values that `value` is the mean of, for a metric that averages over classes."""


@dataclass(frozen=True)
class Answers:
    """Probabilities [..., n, C] for subjects with `labels` [n], and the work that metrics share."""

    labels: Array
    probabilities: Array

    @cached_property
    def truth(self) -> Array:
        """[C, n] one-hot."""
        return np.asarray(np.arange(self.probabilities.shape[-1])[:, None] == self.labels)

    @cached_property
    def class_sizes(self) -> Array:
        return nan_if_zero(self.truth.sum(1))

    @cached_property
    def called(self) -> Array:
        """[..., n] the likeliest class."""
        return np.asarray(self.probabilities.argmax(-1))

    @cached_property
    def hits(self) -> Array:
        return np.asarray(self.called == self.labels, float)

    @cached_property
    def ranking(self) -> Ranking:
        """Each class against the rest. Of two classes, only the positive one."""
        first = int(len(self.truth) == 2)
        scores = self.probabilities.swapaxes(-1, -2)[..., first:, :]
        return Ranking(self.truth[first:], ~self.truth[first:], scores)


def _class_mean(by_class: Array, influence: Callable[[Array], Array] | None) -> Measured:
    weights = np.full(by_class.shape[-1], 1 / by_class.shape[-1])
    return Measured(by_class.mean(-1), influence(weights) if influence else NOT_COMPUTED, by_class)


def subject_mean(values: Array) -> Measured:
    value = values.mean(-1, keepdims=True)
    return Measured(value[..., 0], (values - value) / values.shape[-1])


def _auroc(answers: Answers, influence: bool) -> Measured:
    ranking = answers.ranking
    return _class_mean(ranking.auroc, ranking.auroc_influence if influence else None)


def _aupr(answers: Answers, influence: bool) -> Measured:
    ranking = answers.ranking
    influence_of = ranking.average_precision_influence if influence else None
    return _class_mean(ranking.average_precision, influence_of)


def _accuracy(answers: Answers, _: bool) -> Measured:
    return subject_mean(answers.hits)


def _log_loss(answers: Answers, _: bool) -> Measured:
    own = answers.probabilities[..., np.arange(len(answers.labels)), answers.labels]
    return subject_mean(-np.log(np.maximum(own.astype(float), np.finfo(np.float32).eps)))


def _balanced_accuracy(answers: Answers, _: bool) -> Measured:
    labels, sizes = answers.labels, answers.class_sizes
    recall = answers.hits @ answers.truth.T / sizes
    influence = (answers.hits - recall[..., labels]) / sizes[labels] / len(sizes)
    return Measured(recall.mean(-1), influence, recall)


def _macro_f1(answers: Answers, _: bool) -> Measured:
    labels, called, sizes = answers.labels, answers.called, answers.class_sizes
    total = sizes + (called[..., None] == np.arange(len(sizes))).sum(-2)
    f1 = 2 * answers.hits @ answers.truth.T / total
    influence = (2 * answers.hits - f1[..., labels]) / total[..., labels]
    influence -= np.take_along_axis(f1 / total, called, -1)
    return Measured(f1.mean(-1), influence / len(sizes), f1)


@dataclass(frozen=True)
class Metric:
    measure: Callable[[Answers, bool], Measured]
    """Its flag says whether influence values are wanted. They may be left out if not."""
    sign: int = 1
    """-1 where lower is better."""
    ceiling: float = 1.0
    averages_classes: bool = True
    """Whether a rare class counts as much as a common one. If not, every subject counts alike."""

    def __call__(self, labels: Array, probabilities: Array) -> Measured:
        """Score `probabilities` [..., n, C] against `labels` [n]."""
        return self.measure(Answers(labels, probabilities), True)


METRICS = {
    "auroc": Metric(_auroc),
    "aupr": Metric(_aupr),
    "accuracy": Metric(_accuracy, averages_classes=False),
    "balanced_accuracy": Metric(_balanced_accuracy),
    "macro_f1": Metric(_macro_f1),
    "log_loss": Metric(_log_loss, sign=-1, ceiling=np.inf, averages_classes=False),
}
