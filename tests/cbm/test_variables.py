"""Clinical variables reach every target head, and nothing is learnt from held-out subjects."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from cbmtune.cbm.encoders.pretrained import Pretrained
from cbmtune.cbm.evaluation.metrics import METRICS
from cbmtune.cbm.interventions.explanations import contributions, effects
from cbmtune.cbm.registry import MODELS
from cbmtune.cbm.saved.refit import refit
from cbmtune.cbm.variables import VariableScaler

NAN = np.nan
READERS = [{"model": name} for name in MODELS if name not in ("radiomics", "random", "label-free")]
READERS += [{"model": "mvcbm", "training": "sequential", "target_layers": "16"}]


@pytest.fixture
def fit(configure, clinical_digits):
    def build(**settings):
        config = configure(
            **{"epochs": 6, "concept_epochs": 2, "batch": 100, "lr": 0.03} | settings
        )
        return refit(config, clinical_digits, Pretrained(architecture="tiny"), 0)

    return build


def encode(model, data, variables):
    return model.encode(data.pixels(8), data.offsets[: len(variables) + 1], variables=variables)


@pytest.mark.parametrize("settings", READERS, ids=str)
def test_every_model_reads_them_and_credits_the_one_that_matters(fit, clinical_digits, settings):
    model, data = fit(**settings), clinical_digits
    ensemble = encode(model, data, data.variables[:200])
    for known in (None, data.concepts[:200]):
        assert METRICS["auroc"](data.labels[:200], ensemble.predict(known).classes).value > 0.9
    if model.card.config.kind.has_concepts:
        oldest = ensemble.of([np.nanargmax(data.variables[:200, 0])])
        baseline, shares = contributions(oldest, None, 1)
        p = oldest.predict().classes[0].astype(float)
        assert baseline + shares.sum() == pytest.approx(np.log(p[1] / p[0]), abs=1e-5)
        assert len(shares) == len(data.schema.concepts) + 2
        assert shares[-2] == np.abs(shares).max()
        assert contributions(ensemble.of([0]), None, 1)[1][-2] == 0  # Its age is missing.


def test_a_linear_head_credits_weight_times_the_standardised_value(fit, clinical_digits):
    model, ages = fit(target_layers="none"), clinical_digits.variables[:, 0]
    one = encode(model, clinical_digits, clinical_digits.variables[:2]).of([1])
    against, towards = one.members[0].head.classes.weight[0, -5].tolist()
    expected = (towards - against) * (ages[1] - np.nanmean(ages)) / np.nanstd(ages)
    assert contributions(one, None, 1)[1][-2] == pytest.approx(expected, rel=1e-4)
    assert effects(one)[-5, 1] == pytest.approx(towards - against, rel=1e-3)
    with pytest.raises(TypeError, match="reads clinical variables"):
        model.encode(clinical_digits.pixels(8), clinical_digits.offsets[:2])


def test_missing_and_unseen_values_are_the_mean_and_numbers_stay_in_range(clinical_digits):
    scaler = VariableScaler(1, clinical_digits.schema)
    scaler.fit(0, np.array([[10, 1, 0, 0, 0], [30, 0, 1, 0, 0], [NAN] * 5]))
    given = [[30, 1, 0, 0, 0], [NAN] * 5, [900, 0, 0, 1, 0], [-5, 0, 1, 0, 0]]
    expected = [[1, 0.5, -0.5, 0, 0], [0] * 5, [1, 0, 0, 0, 0], [-1, -0.5, 0.5, 0, 0]]
    np.testing.assert_allclose(scaler(torch.tensor([given]))[0], expected, atol=1e-6)
    scaler.fit(0, np.array([[7, *[NAN] * 4]] * 3))
    assert not scaler(torch.tensor([given])).any()


@pytest.mark.parametrize("model", ["coop", "pcbm", "inputs-only"])
def test_a_member_learns_only_from_its_own_subjects(
    stack_of, configure, clinical_digits, lopsided_digits, model
):
    """It has a neighbour with more subjects, and some subjects have buckets of their own."""
    data = replace(clinical_digits, offsets=lopsided_digits.offsets)
    spoilt = data.variables.copy()
    spoilt[64:] = [1e6, 0, 0, 0, 1]
    config = configure(model=model, fusion="attention")
    together = stack_of((config, 100), (config, 64), dataset=replace(data, variables=spoilt))
    alone = stack_of((config, 64), dataset=data)
    answers = []
    for stack in (together, alone):
        stack.train(1)
        answers.append(stack.predict([np.arange(64)] * len(stack.members))[-1])
    np.testing.assert_allclose(answers[0].classes, answers[1].classes, atol=1e-4)
    ages = data.variables[:64, 0]
    scaled = np.nan_to_num((ages - np.nanmean(ages)) / np.nanstd(ages))
    np.testing.assert_allclose(answers[0].side[:, 0], scaled, atol=1e-5)
