"""The `ridge` model, from features to corrected answers."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from cbmtune.cbm.evaluation.calibration import Calibration, Calibrator
from cbmtune.cbm.interventions.bottleneck import Bottleneck, Ensemble
from cbmtune.cbm.interventions.explanations import contributions
from cbmtune.cbm.training import true_concepts
from cbmtune.cbm.training.true_concepts import true_concept_head, true_inputs

TRAINING, NEW = np.arange(400), np.arange(400, 600)


@pytest.fixture
def solved(configure, stack_of):
    def solve(dataset, cross_fit):
        stack = stack_of((configure(model="ridge", cross_fit=cross_fit), 400), dataset=dataset)
        stack.train(1)
        return stack, Bottleneck.of(stack, 0, stack.predict([np.arange(600)])[0], NEW)

    return solve


@pytest.mark.parametrize("cross_fit", [0, 1])
def test_with_every_concept_set_it_is_the_true_concept_model(solved, measured_digits, cross_fit):
    stack, bottleneck = solved(measured_digits, cross_fit)
    data, stats = measured_digits, stack.balance(0)
    head = true_concept_head(data, TRAINING, stats, np.zeros((400, 0)))
    expected = softmax(head(true_inputs(data, TRAINING, stats, NEW)), 1)
    whole = ~np.isnan(data.concepts[NEW]).any(1)
    assert whole.sum() > 50
    assert bottleneck.predict(data.concepts[NEW]).classes[whole] == pytest.approx(
        expected[whole], abs=1e-3
    )


def test_its_probabilities_and_numbers_hold_on_new_subjects(solved, measured_digits):
    stack, bottleneck = solved(measured_digits, 0.1)
    prediction = bottleneck.predict()
    labels, ink = measured_digits.labels[NEW], measured_digits.concepts[NEW, -1]
    assert roc_auc_score(labels, prediction.classes[:, 1]) > 0.8
    recalibrated = Calibrator.fit(prediction.classes, labels, None).calibrated(prediction.classes)
    assert log_loss(labels, prediction.classes) < log_loss(labels, recalibrated) + 0.03
    known = TRAINING[~np.isnan(measured_digits.concepts[TRAINING, -1])]
    oracle = make_pipeline(StandardScaler(), RidgeCV(np.logspace(0, 4, 9)))
    oracle.fit(stack.feed.rows[known], measured_digits.concepts[known, -1])
    errors = prediction.concepts[:, -1] - ink, oracle.predict(stack.feed.rows[NEW]) - ink
    assert np.nanmean(errors[0] ** 2) < 1.1 * np.nanmean(errors[1] ** 2)


def test_it_is_unsure_where_the_images_say_nothing(solved, digits):
    order = np.random.default_rng(0).permutation(600)
    shuffled = replace(digits, labels=digits.labels[order], concepts=digits.concepts[order])
    labels = shuffled.labels[NEW]
    guess = log_loss(labels, np.full(200, shuffled.labels[TRAINING].mean()))
    assert log_loss(labels, solved(shuffled, 0.1)[1].predict().classes) < guess + 0.03


def test_a_value_or_class_that_training_lacks_gives_finite_answers(solved, digits):
    concepts, labels = digits.concepts.copy(), digits.labels.copy()
    concepts[TRAINING, 0], concepts[TRAINING, 1], labels[TRAINING] = 0, np.nan, 1
    prediction = solved(replace(digits, concepts=concepts, labels=labels), 0.1)[1].predict()
    assert (prediction.classes[:, 1] > 0.99).all()
    assert (prediction.concepts[:, 0] < 0.02).all()
    assert np.isfinite(prediction.concepts).all()


def test_setting_one_concept_changes_no_other_contribution(solved, digits):
    ensemble = Ensemble([solved(digits, 1)[1]], Calibrator()).of(np.array([3]))
    known, columns = np.full(digits.concepts.shape[1], np.nan), digits.schema.slices[0]
    known[columns] = 1 - ensemble.predict().concepts[0, columns].round()
    before, after = (contributions(ensemble, each, 1)[1] for each in (None, known))
    assert abs(after[0] - before[0]) > 0.1
    assert after[1:] == pytest.approx(before[1:], abs=0.01)


def test_the_true_concept_head_is_scikit_learns_logistic_regression(
    stack_of, configure, digits, monkeypatch
):
    monkeypatch.setattr(true_concepts, "_PENALTIES", [2.0])
    stats = stack_of((configure(class_weights=False), 399)).balance(0)
    training = TRAINING[:399]
    x = true_inputs(digits, training, stats, training)
    head = true_concept_head(digits, training, stats, np.zeros((399, 0)))
    expected = LogisticRegression(C=1.0, tol=1e-6).fit(x, digits.labels[training])
    assert softmax(head(x), 1) == pytest.approx(expected.predict_proba(x), abs=2e-3)


@pytest.mark.parametrize("model", ["mvcbm", "coop", "true-concepts"])
def test_a_warm_start_answers_from_true_concepts_before_any_step(
    configure, stack_of, digits, model
):
    settings = {"model": model, "target_layers": "none", "bottleneck": "probabilities"}
    stack = stack_of((configure(**settings, warm_start=True, random_interventions=0.25), 400))
    bottleneck = Bottleneck.of(stack, 0, stack.predict([np.arange(600)])[0], NEW)
    assert log_loss(digits.labels[NEW], bottleneck.predict(digits.concepts[NEW]).classes) < 0.15


def test_the_max_fusion_finds_what_only_one_view_shows(configure, stack_of, digits):
    def auroc(fusion):
        stack = stack_of((configure(fusion=fusion, standardise=True, batch=50, lr=1e-2), 400))
        stack.train(15)
        known = ~np.isnan(digits.concepts[NEW, 0])
        return roc_auc_score(
            digits.concepts[NEW, 0][known], stack.predict([NEW[known]])[0].concepts[:, 0]
        )

    assert auroc("max") > auroc("mean") + 0.01


def test_a_fading_calibration_leaves_wholly_corrected_answers_alone(solved, digits):
    bottleneck, known = solved(digits, 0.1)[1], np.nan_to_num(digits.concepts[NEW])
    fixed = Calibrator(calibration=Calibration(slope=3, offsets=(0.4, -0.2)))
    fading = Ensemble([bottleneck], fixed.model_copy(update={"fades": True}))
    assert fading.predict().classes == pytest.approx(
        Ensemble([bottleneck], fixed).predict().classes
    )
    assert fading.predict(known).classes == pytest.approx(
        bottleneck.predict(known).classes, abs=1e-6
    )


def test_hidden_layers_learn_a_label_that_needs_concepts_in_combination(
    configure, stack_of, digits
):
    first, second = np.nan_to_num(digits.concepts[:, :2]).T
    either = replace(digits, labels=(first != second).astype(int))

    def aurocs(layers):
        stack = stack_of((configure(model="ridge", target_layers=layers), 400), dataset=either)
        stack.train(1)
        own = Bottleneck.of(stack, 0, stack.predict([np.arange(600)])[0], NEW)
        answers = (own.predict(known).classes[:, 1] for known in (None, either.concepts[NEW]))
        return np.array([roc_auc_score(either.labels[NEW], each) for each in answers])

    assert (aurocs("none") < [0.65, 0.8]).all()
    assert (aurocs("32") > [0.7, 0.97]).all()
    assert aurocs("16-8")[1] > 0.97
