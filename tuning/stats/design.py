"""How much a sample can say about a metric, from its labels, groups and folds alone.

A score of 200 subjects may rest on six positives, or on three large groups. Its interval has to
know that, because so few cannot show their own variance reliably.
"""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array

from cbmtune.cbm.evaluation.metrics import Array, Metric


def membership(group_of: Array, count: int) -> csr_array:
    """[count, n] a matrix that sums the subjects of each group."""
    n = len(group_of)
    return csr_array((np.ones(n, np.float32), (group_of, np.arange(n))), shape=(count, n))


class Design:
    """A metric as a weighted sum over columns (classes or concepts), averaged over folds.

    Each column has two sides, its negatives and its positives, which `sides` [2, C, N] flags. A
    metric that counts every subject alike has a single side. The subjects of a group are taken to
    be as alike in their scores as they are in their labels.
    """

    def __init__(
        self, sides: Array, weights: Array, labels: Array, groups: Array, folds: Sequence[Array]
    ) -> None:
        self.sides, self.weights, self.folds = sides, weights, folds
        self.group_of = np.unique(groups, return_inverse=True)[1]
        self.members = membership(self.group_of, self.group_of.max() + 1)
        alike = _label_correlation(labels, self.group_of)
        # Each side's mean has these variances [2, C], if a group or a subject has a variance of 1.
        self._variances, by_groups, cubes = np.zeros((3, *sides.shape[:2]))
        of_group = np.zeros(self.members.shape[0])
        for at in np.ndindex(sides.shape[:2]):
            shares = np.zeros(len(labels))
            for subjects in folds:
                own = subjects[sides[at][subjects]]
                shares[own] += 1 / max(1, len(own)) / len(folds)
            sums = self.members @ shares
            squares = sums**2
            variances = alike * squares + (1 - alike) * (self.members @ shares**2)
            of_group += weights[at[1]] ** 2 * variances
            self._variances[at], by_groups[at] = variances.sum(), squares.sum()
            cubes[at] = squares @ sums
        self.effective_subjects = 1 / float(of_group.sum())
        """So many independent subjects would be worth as much."""
        self.effective_groups = 1 / float(weights**2 @ by_groups.max(0))
        """So many equal groups would be worth as much (Kish), on the columns' scarcer sides."""
        self.leverage = float(weights**2 @ cubes.sum(0) / (weights**2 @ by_groups.sum(0)))
        """The share of the variance that residuals hide, as each group pulls the mean its way."""
        self.freedom = (1 - self.leverage) * float(of_group.sum() ** 2 / (of_group**2).sum())
        """Satterthwaite's degrees of freedom of a variance that is estimated from the groups."""

    @classmethod
    def of(
        cls, metric: Metric, labels: Array, classes: int, groups: Array, folds: Sequence[Array]
    ) -> "Design":
        """For a metric of the label. Two classes make one column, since each mirrors the other."""
        if not metric.averages_classes:
            return cls.of_subjects(labels, groups, folds)
        truth = np.arange(int(classes == 2), classes)[:, None] == labels
        weights = np.full(len(truth), 1 / len(truth))
        return cls(np.stack([~truth, truth]), weights, labels, groups, folds)

    @classmethod
    def of_subjects(cls, labels: Array, groups: Array, folds: Sequence[Array] = ()) -> "Design":
        """For a mean over subjects: by default, over all of them at once."""
        sides = np.ones((1, 1, len(labels)), bool)
        return cls(sides, np.ones(1), labels, groups, folds or [np.arange(len(labels))])

    def shares(self, fold: int) -> Array:
        """[C, n] each subject's part in a column's luck on this fold. The scarcer side has most.

        The parts are scaled so that resampling groups restores the variance that the fold hid.
        """
        sides = self.sides[..., self.folds[fold]]
        sides = sides / np.maximum(sides.sum(-1, np.float32, keepdims=True), 1)
        luck = (self._variances / self._variances.sum(0)).astype(np.float32)
        shares = np.einsum("sc,scn->cn", luck, sides)
        groups, group_of = np.unique(self.group_of[self.folds[fold]], return_inverse=True)
        members = membership(group_of, len(groups))
        restored, *hidden = (((members @ each.T) ** 2).sum(0) for each in (shares, *sides))
        return np.asarray(shares * np.sqrt((luck * hidden).sum(0) / restored)[:, None])


def _label_correlation(labels: Array, group_of: Array) -> float:
    """1 if every group has a single label, and 0 if groups are as mixed as the whole sample."""
    cells = np.unique(group_of * (labels.max() + 1) + labels, return_counts=True)[1]
    sizes = np.bincount(group_of)
    unlike_pairs = (sizes**2).sum() - (cells**2).sum()
    if not unlike_pairs:
        return 1.0
    by_chance = 1 - ((np.bincount(labels) / len(labels)) ** 2).sum()
    return max(0.0, 1 - float(unlike_pairs / (sizes * (sizes - 1)).sum() / by_chance))
