"""Logistic regression from the true concepts and any clinical variables to the label.

It is the closed-form model's target head, and what any model's corrected answers are held to.
"""

import hashlib

import numpy as np

from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.layers import stream
from cbmtune.cbm.training.linear import Affine, cross_entropy, fit_linear, zeros
from cbmtune.cbm.training.targets import TrainStats
from cbmtune.datasets.cache import cached_rows
from cbmtune.datasets.dataset import Dataset

_PENALTIES = (3.0, 0.5, 0.08, 0.01)
_PARTS, _ENOUGH = 5, 500
"""Inner folds choose the penalty, as many of them as it takes to hold out so many subjects."""
_MOST_SUBJECTS = 30_000


def true_inputs(dataset: Dataset, training: Array, stats: TrainStats, subjects: Array) -> Array:
    """[n, K] some subjects' concepts, with numbers standardised and gaps at the training mean."""
    means = np.ma.masked_invalid(dataset.concepts[training]).mean(0).filled(0)
    values = dataset.concepts[subjects]
    return np.asarray((np.where(np.isnan(values), means, values) - stats.centre) / stats.spread)


def true_concept_head(
    dataset: Dataset, training: Array, stats: TrainStats, variables: Array
) -> Affine:
    """`variables` [n, T] are the training subjects' own, scaled. A node fits each head once."""
    chosen = np.sort(stream((), "head").permutation(len(training))[:_MOST_SUBJECTS])
    subjects = training[chosen]
    x = np.hstack([true_inputs(dataset, training, stats, subjects), variables[chosen]])
    labels, groups = dataset.labels[subjects], np.unique(dataset.groups[subjects], False, True)[1]
    content = hashlib.sha256(
        b"".join(each.tobytes() for each in (x, labels, groups, stats.classes))
    )

    def fill(*_: int) -> Array:
        head = _fit(x, labels, groups, stats.classes)
        return np.vstack([head.weight, head.bias])[None]

    weights = np.array(cached_rows(f"true concepts {content.hexdigest()}", 1, fill, 1)[0])
    return Affine(weights[:-1], weights[-1])


def _fit(x: Array, labels: Array, groups: Array, class_weights: Array) -> Affine:
    def fit(chosen: Array, start: Affine, penalty: float) -> Affine:
        loss = cross_entropy(labels[chosen], class_weights[labels[chosen]])
        return fit_linear(x[chosen], loss, start, penalty)

    parts = stream((), "inner").permutation(groups.max() + 1)[groups] % _PARTS
    count = min(_PARTS, -(-_ENOUGH * _PARTS // len(x)))
    held = [own for part in range(count) if 0 < (own := parts == part).mean() < 1]
    heads = [zeros(x.shape[1], len(class_weights))] * max(1, len(held))
    best = np.inf, _PENALTIES[0], heads[0]
    for penalty in _PENALTIES if held else ():
        heads = [fit(~own, head, penalty) for own, head in zip(held, heads, strict=True)]
        error = sum(
            cross_entropy(labels[own], class_weights[labels[own]])(head(x[own]))[0]
            for own, head in zip(held, heads, strict=True)
        )
        if error >= best[0]:
            break
        best = error, penalty, heads[0]
    return fit(np.ones(len(x), bool), best[2], best[1])
