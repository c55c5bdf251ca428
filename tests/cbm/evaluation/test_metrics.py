from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from sklearn import metrics
from sklearn.metrics import f1_score

from cbmtune.cbm.evaluation.metrics import METRICS
from cbmtune.cbm.evaluation.scoring import CONCEPT_AUROC, Prediction, Scorer, objective
from cbmtune.datasets.schema import Concept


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
    value, influence, _ = METRICS[name](labels, p)
    assert value == pytest.approx(ORACLES[name](labels, p))
    for direction in np.random.default_rng(0).normal(size=(3, len(labels))):
        moved = ORACLES[name](labels, p, sample_weight=1 + 1e-6 * direction)
        assert influence @ direction == pytest.approx((moved - value) / 1e-6, abs=1e-5)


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


def test_concept_f1_is_each_concepts_macro_f1_averaged(digits):
    random = np.random.default_rng(0)
    colour = Concept(name="colour", kind="categorical", values=("red", "green", "blue"))
    colours, first = random.integers(3, size=600), digits.concepts[:, 0]
    dataset = replace(
        digits,
        schema=digits.schema.model_copy(update={"concepts": (colour, digits.schema.concepts[0])}),
        concepts=np.column_stack([np.eye(3)[colours], first]),
    )
    said = 0.3 * np.nan_to_num(dataset.concepts) + 0.6 * random.random((600, 4))
    scorer, known = Scorer(dataset, [np.arange(600)]), ~np.isnan(first)
    found = scorer.measure(0, Prediction(np.full((600, 2), 0.5), said))["concept_f1"].value
    each = [(colours, said[:, :3].argmax(1)), (first[known], said[known, 3] > 0.5)]
    assert found == pytest.approx(np.mean([f1_score(*pair, average="macro") for pair in each]))


def test_influence_values_that_are_not_asked_for_change_no_value(digits):
    random, scorer = np.random.default_rng(0), Scorer(digits, [np.arange(600)])
    prediction = Prediction(random.dirichlet([1, 1], 600), random.random(digits.concepts.shape))
    full, quick = scorer.measure(0, prediction), scorer.measure(0, prediction, influence_of=())
    assert {n: m.value for n, m in quick.items()} == {n: m.value for n, m in full.items()}
    assert not quick["concept_aupr"].influence.size


@pytest.mark.parametrize("name", ["auroc", "aupr", "accuracy", "f1"])
def test_a_concept_metrics_influence_is_the_change_when_a_subject_counts_twice(digits, name):
    random = np.random.default_rng(0)
    classes, said = np.full((600, 2), 0.5), random.random(digits.concepts.shape).round(1)

    def measure(subjects):
        prediction = Prediction(classes[subjects], said[subjects])
        return Scorer(digits, [subjects]).measure(0, prediction)[f"concept_{name}"]

    once = measure(np.arange(600))
    changes = [measure(np.r_[:600, twice]).value - once.value for twice in range(20)]
    assert once.influence[:20] == pytest.approx(changes, abs=0.05 * np.abs(changes).max())
