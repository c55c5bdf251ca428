"""Contributions, the concept to check first, and effects, on heads whose weights are known."""

import numpy as np
import pytest
import torch
from scipy.special import expit, logit

from cbmtune.cbm.config import Config
from cbmtune.cbm.evaluation.calibration import Calibration, Calibrator
from cbmtune.cbm.heads import HeadSpec, TargetHead
from cbmtune.cbm.interventions.bottleneck import Bottleneck, Ensemble, Scale
from cbmtune.cbm.interventions.effects import list_effects
from cbmtune.cbm.interventions.explanations import contributions, effects, expected_shifts
from cbmtune.cbm.training.inference import Logits
from cbmtune.cbm.training.targets import TrainStats
from cbmtune.datasets.schema import Concept, Schema

SCHEMA = Schema(
    classes=("benign", "malignant"),
    concepts=(
        Concept(name="halo", kind="binary", values=("no", "yes")),
        Concept(name="shape", kind="categorical", values=("oval", "round", "irregular")),
        Concept(name="size", kind="continuous"),
    ),
)
WEIGHTS = np.array([3, -1, -0.5, 2, 0.25])
MEAN = np.array([0.4, 0.5, 0.2, 0.3, 0])
SCALE = Scale(
    centre=[0, 0, 0, 0, 20],
    spread=[1, 1, 1, 1, 8],
    absent=[0] * 5,
    present=[1] * 5,
    mean=MEAN.tolist(),
    error=[0, 0, 0, 0, 0.5],
)
CALIBRATOR = Calibrator(calibration=Calibration(slope=0.5, offsets=(0, -1)))
READ = np.array([0.02, 0.45, 0.45, 0.1, 1.5])
UNSET = np.full(5, np.nan)


def member(layers="none", seed=0, scale=SCALE):
    head = TargetHead(HeadSpec(Config(target_layers=layers), SCHEMA, [(seed,)], 0)).eval()
    if layers == "none":
        head.classes.weight.data = torch.tensor(np.outer(WEIGHTS, [0, 1])).float()[None]
        head.classes.bias.data.zero_()
    logits = np.array([[*logit(READ[:4]), READ[4]]], np.float32)
    classes = head.scores(torch.tensor(READ).float()[None, None], None)[0].detach().numpy()
    return Bottleneck(head, Logits(logits, logits[:, :0], classes, logits), SCHEMA, scale)


def test_a_linear_head_adds_weight_times_the_distance_from_the_mean():
    baseline, shares = contributions(Ensemble([member()], CALIBRATOR), None, 1)
    each = 0.5 * WEIGHTS * (READ - MEAN)
    assert baseline == pytest.approx(0.5 * WEIGHTS @ MEAN - 1)
    assert shares == pytest.approx([each[0], each[1:4].sum(), each[4]], abs=1e-5)
    assert np.abs(shares).argmax() == 0  # It is the finding that was not seen.


def test_a_correction_changes_its_own_contribution_alone():
    ensemble = Ensemble([member()], CALIBRATOR)
    _, before = contributions(ensemble, UNSET, 1)
    _, after = contributions(ensemble, np.array([1, *UNSET[1:4], 12]), 1)
    assert after == pytest.approx([0.5 * 3 * 0.6, before[1], 0.5 * 0.25 * -1], abs=1e-5)


@pytest.mark.parametrize("scale", [SCALE, SCALE.model_copy(update={"mean": None})])
def test_an_ensemble_of_deep_heads_ignores_what_no_member_reads(scale):
    members = [member("16-8", seed, scale) for seed in range(3)]
    for own in members:
        next(own.head.hidden.parameters()).data[0, 1:4] = 0
    ensemble, known = Ensemble(members, CALIBRATOR), np.array([1, *UNSET[1:]])
    baseline, shares = contributions(ensemble, known, 1)
    assert baseline + shares.sum() == pytest.approx(logit(ensemble.predict(known).classes[0, 1]))
    assert shares[1] == 0 and shares[0] != 0


def test_a_doubtful_concept_comes_before_a_heavier_one_that_is_sure():
    shifts = expected_shifts(Ensemble([member()], Calibrator()), UNSET)
    now = WEIGHTS @ READ
    moved = np.abs(expit(now + 3 * (np.array([0, 1]) - 0.02)) - expit(now))
    size = np.abs(expit(now + np.array([-0.125, 0.125])) - expit(now)).mean()
    assert shifts[[0, 2]] == pytest.approx([moved @ [0.98, 0.02], size], abs=1e-5)
    assert shifts.argmax() == 1


def test_effects_are_a_linear_heads_weights():
    found = effects(Ensemble([member()], CALIBRATOR))
    assert found[:, 1] == pytest.approx(np.array([3, -1.75, -1, 2.75, 0.25]) / 2, abs=1e-5)
    halo, irregular, *_ = list_effects(SCHEMA, found, [found - 1, found, found + 1])
    assert (halo.change, halo.towards) == ("yes against no", "malignant")
    assert halo.spread == pytest.approx(1)
    assert irregular.change == "irregular against the other values"
    assert list_effects(SCHEMA, found, [found])[0].spread is None


def test_the_mean_is_of_what_the_head_reads_in_training():
    stats = TrainStats(*np.ones((2, 2)), np.array([0, 20.0]), np.array([1, 8.0]))
    logits, truth = np.array([[-1, 0.5], [3, -0.3]]), np.array([[0, 28], [1, np.nan]])
    for form, mean in [("logits", 1), ("hard", 0.5), ("probabilities", expit([-1, 3]).mean())]:
        scale = Scale.of(stats, Config(bottleneck=form), logits, truth)
        assert [*scale.mean, scale.errors[1]] == pytest.approx([mean, 0.1, 4])
