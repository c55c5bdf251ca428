from functools import partial

import numpy as np
import pytest
from sklearn import metrics

from cbmtune.cbm.metrics import METRICS
from cbmtune.cbm.scoring import CONCEPT_AUROC, Prediction, Scorer, objective


def by_class(score, labels, p, **weights):
    columns = [1] if p.shape[1] == 2 else range(p.shape[1])
    return np.mean([score(labels == c, p[:, c], **weights) for c in columns])


def on_calls(score, labels, p, **options):
    return score(labels, p.argmax(1), **options)


ORACLES = {
    "auroc": partial(by_class, metrics.roc_auc_score),
    "aupr": partial(by_class, metrics.average_precision_score),
    "accuracy": partial(on_calls, metrics.accuracy_score),
    "balanced_accuracy": partial(on_calls, metrics.balanced_accuracy_score),
    "macro_f1": partial(on_calls, metrics.f1_score, average="macro"),
    "log_loss": metrics.log_loss,
}


def sample(classes, seed):
    """Scores with many ties."""
    random = np.random.default_rng(seed)
    labels = random.permutation(np.arange(31) % classes)
    p = random.integers(1, 4, (31, classes)) + np.eye(classes)[labels]
    return labels, p / p.sum(1, keepdims=True)


@pytest.mark.parametrize("name", METRICS)
@pytest.mark.parametrize("classes", [2, 4])
def test_value_and_contributions_match_scikit_learn(name, classes):
    labels, p = sample(classes, seed=classes)
    value, contributions = METRICS[name](labels, p)
    assert value == pytest.approx(ORACLES[name](labels, p))
    for direction in np.random.default_rng(0).normal(size=(3, len(labels))):
        moved = ORACLES[name](labels, p, sample_weight=1 + 1e-6 * direction)
        assert contributions @ direction == pytest.approx((moved - value) / 1e-6, abs=1e-5)


@pytest.mark.parametrize("name", ["auroc", "aupr", "balanced_accuracy", "macro_f1"])
def test_a_metric_that_lacks_a_class_is_undefined(name):
    assert np.isnan(METRICS[name](np.zeros(31, int), sample(2, 0)[1]).value)


def test_concept_auroc_masks_blanks_and_averages_within_a_concept(digits):
    folds = np.arange(len(digits)) % 2
    guess = np.nan_to_num(digits.concepts) + np.random.default_rng(0).normal(
        size=digits.concepts.shape
    )
    truth, own = digits.concepts[folds == 1], guess[folds == 1]
    each = [
        metrics.roc_auc_score(t[t == t], s[t == t]) for t, s in zip(truth.T, own.T, strict=True)
    ]
    expected = np.mean([np.mean(each[columns]) for columns in digits.schema.slices])
    measured = Scorer(digits, [np.flatnonzero(folds == fold) for fold in (0, 1)]).measure(
        1, Prediction(np.full((len(own), 2), 0.5), own)
    )
    assert measured[CONCEPT_AUROC].value == pytest.approx(expected)
    for name, oracle in (
        ("aupr", metrics.average_precision_score),
        ("accuracy", lambda t, s: np.mean(t == (s > 0.5))),
    ):
        each = [oracle(t[t == t], s[t == t]) for t, s in zip(truth.T, own.T, strict=True)]
        mean = np.mean([np.mean(each[columns]) for columns in digits.schema.slices])
        assert measured[f"concept_{name}"].value == pytest.approx(mean)
    assert objective(measured, "auroc", 0.25).value == pytest.approx(0.5 + 0.25 * expected)
    assert objective(measured, "log_loss", 0).value == pytest.approx(-np.log(2))


def test_a_concept_counts_only_if_every_fold_has_both_values(digits):
    folds = (digits.concepts[:, 0] == 1).astype(int)
    assert Scorer(
        digits, [np.flatnonzero(folds == fold) for fold in (0, 1)]
    ).columns.tolist() == list(range(1, digits.concepts.shape[1]))
