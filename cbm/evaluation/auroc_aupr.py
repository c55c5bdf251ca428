"""AUROC and average precision of many columns at once, from a single sort.

scikit-learn takes one column at a time and gives no influence values. It is the tests' oracle.
"""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def nan_if_zero(counts: Array) -> Array:
    """A denominator that makes the quotient undefined where there is nothing to count."""
    return np.where(counts > 0, counts, np.nan)


class Ranking:
    """`scores` [..., C, n] against who is a positive and who a negative in each column [C, n].

    `present` and `absent` are flags, or else sample weights. A subject whose value is unknown is
    neither. A column that lacks the subjects that a metric needs gives NaN.
    """

    def __init__(self, present: Array, absent: Array, scores: Array) -> None:
        self.shape, n = scores.shape, scores.shape[-1]
        flat = np.ascontiguousarray(scores).reshape(-1, n)
        self.order = np.argsort(flat)
        places = (self.order + n * np.arange(len(flat))[:, None]).ravel()
        # From here on, each column is in ascending order, and the columns lie end to end.
        ranked, self.present, self.absent = (
            np.broadcast_to(each, self.shape).ravel()[places]
            for each in (flat.reshape(self.shape), present, absent)
        )
        starts = np.ones(len(ranked) + 1, bool)
        starts[1:-1], starts[::n] = ranked[1:] != ranked[:-1], True
        # The arrays below have an item for each positive. Its ties fill `first` up to `after`.
        self.at = np.flatnonzero(self.present)
        self.column, self.weight = self.at // n, self.present[self.at]
        self.first, self.after = self.at.copy(), self.at + 1
        tied, edges = ~(starts[self.first] & starts[self.after]), np.flatnonzero(starts)
        tie = np.searchsorted(edges, self.at[tied], "right")
        self.first[tied], self.after[tied] = edges[tie - 1], edges[tie]
        self.negatives_before = np.zeros(len(starts), np.result_type(absent, np.int32))
        np.cumsum(self.absent, out=self.negatives_before[1:])
        self.positives = nan_if_zero(self._column_sums(1.0))
        self.negatives = nan_if_zero(np.diff(self.negatives_before[::n]))

    @cached_property
    def auroc(self) -> Array:
        """[..., C]"""
        return self._column_means(self._placements)

    @cached_property
    def average_precision(self) -> Array:
        """[..., C]"""
        return self._column_means(self._hits / self._called)

    def auroc_influence(self, weights: Array) -> Array:
        """[..., n] of the columns' AUROCs, summed with `weights` [C]."""
        value, half = self.auroc.ravel(), 0.5 / self.positives[self.column]
        ranked = self._running(-half / self.negatives[self.column], self.first, self.after)
        ranked += ((1 - value) / self.negatives)[:, None]
        ranked *= self.absent.reshape(ranked.shape)
        ranked.ravel()[self.at] = 2 * half * (self._placements - value[self.column])
        return self._by_subject(ranked, weights)

    def average_precision_influence(self, weights: Array) -> Array:
        """[..., n] of the columns' average precisions, summed with `weights` [C]."""
        precision = self._hits / self._called
        ranked = -self._running(precision / self._called, self.first)
        ranked *= (self.present | self.absent).reshape(ranked.shape)
        raises = self._running(1 / self._called, self.first).ravel()[self.at]
        ranked.ravel()[self.at] += precision - self.average_precision.ravel()[self.column] + raises
        return self._by_subject(ranked / self.positives[:, None], weights)

    @cached_property
    def _placements(self) -> Array:
        """The share of its column's negatives that each positive outranks. A tie counts half."""
        before, start = self.negatives_before, self.column * self.shape[-1]
        outranked = (before[self.first] + before[self.after]) / 2 - before[start]
        return np.asarray(outranked / self.negatives[self.column])

    @cached_property
    def _hits(self) -> Array:
        """The positives that score at least as high as each positive."""
        before = np.append(0, self.weight.cumsum())
        ends = np.searchsorted(self.column, np.arange(len(self.order)), "right")
        return np.asarray(before[ends[self.column]] - before[np.searchsorted(self.at, self.first)])

    @cached_property
    def _called(self) -> Array:
        """The positives and negatives that score at least as high as each positive."""
        before, end = self.negatives_before, (self.column + 1) * self.shape[-1]
        return np.asarray(self._hits + before[end] - before[self.first])

    def _column_sums(self, values: Array | float) -> Array:
        return np.bincount(self.column, self.weight * values, len(self.order))

    def _column_means(self, values: Array) -> Array:
        return (self._column_sums(values) / self.positives).reshape(self.shape[:-1])

    def _running(self, values: Array, *starts: Array) -> Array:
        """[columns, n] a running sum, to which each positive adds its value at each of `starts`."""
        columns, n = self.order.shape
        places = np.concatenate([each + self.column for each in starts])
        steps = np.bincount(places, np.tile(values, len(starts)), columns * (n + 1))
        return steps.reshape(columns, n + 1)[:, :-1].cumsum(1, float)

    def _by_subject(self, ranked: Array, weights: Array) -> Array:
        *leading, columns, n = self.shape
        ranked = ranked.reshape(-1, columns, n)
        ranked *= weights[:, None]
        pairs = zip(self.order.reshape(ranked.shape), ranked, strict=True)
        sums = [np.bincount(order.ravel(), own.ravel(), n) for order, own in pairs]
        return np.reshape(sums, (*leading, n))
