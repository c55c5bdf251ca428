import numpy as np
import pytest
from scipy.special import softmax

from cbmtune.cbm.evaluation.calibration import Aim, Calibration, Calibrator


def distorted(priors, count=20_000):
    """True probabilities, labels drawn from them, and an overconfident, class-weighted model's."""
    random = np.random.default_rng(0)
    logits = random.normal(0, 1, (count, len(priors)))
    true = softmax(logits + np.log(priors), 1)
    labels = (random.random((count, 1)) > true.cumsum(1)[:, :-1]).sum(1)
    return true, labels, softmax(3 * logits, 1).astype(np.float32)


@pytest.mark.parametrize("priors", [(0.9, 0.1), (0.7, 0.2, 0.05, 0.05)])
def test_calibration_undoes_overconfidence_and_class_weights(priors):
    true, labels, raw = distorted(priors)
    calibration = Calibration.fit(raw, labels)
    assert calibration.slope == pytest.approx(1 / 3, abs=0.015)
    assert np.abs(calibration(raw) - true).mean() < 0.005


def test_the_default_threshold_is_as_good_as_the_best_point_of_the_curve():
    _, labels, raw = distorted((0.9, 0.1))
    decision = Calibrator.fit(raw, labels)
    calibrated = decision.calibrated(raw)
    others = [Calibrator(threshold=at) for at in np.linspace(0.02, 0.5, 25)]
    own, *rest = (
        each.measure("balanced_accuracy", labels, calibrated).value for each in [decision, *others]
    )
    assert own > max(rest) - 0.005 > rest[-1]


@pytest.mark.parametrize("value", [0.05, 0.9, 1])
@pytest.mark.parametrize(("rate", "label"), [("specificity", 0), ("sensitivity", 1)])
def test_a_threshold_reaches_its_aim_and_no_more(rate, label, value):
    _, labels, raw = distorted((0.6, 0.4), 200)
    decision = Calibrator.fit(raw, labels, Aim(rate=rate, value=value))
    right = decision.labels(decision.calibrated(raw))[labels == label] == label
    assert right.sum() == np.ceil(value * len(right))


@pytest.mark.parametrize("labels", [[0, 0, 1, 1], [1, 1, 0, 0]])
def test_perfect_and_perverse_answers_keep_their_order_and_stay_uncertain(labels):
    raw = np.array([[1, 0], [0.8, 0.2], [0.2, 0.8], [0, 1]])
    positive = Calibration.fit(raw, np.array(labels))(raw)[:, 1]
    assert (np.diff([0.05, *positive, 0.95]) > 0).all()
