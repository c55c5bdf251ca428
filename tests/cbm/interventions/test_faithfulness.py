"""Leakage and the correction gap, on a head of one concept whose answers are known exactly."""

import numpy as np
import pytest
import torch
from scipy.special import expit

from cbmtune.cbm.heads import HeadSpec, TargetHead
from cbmtune.cbm.interventions.bottleneck import Bottleneck, Scale
from cbmtune.cbm.interventions.faithfulness import correction_gap, leakage
from cbmtune.cbm.training.inference import Logits
from cbmtune.cbm.training.linear import Affine
from cbmtune.datasets.schema import Concept


@pytest.fixture
def bottleneck(configure, digits):
    """Its log-odds are `slope` × (the concept's probability − 0.5)."""

    def build(logits, slope):
        schema = digits.schema.model_copy(update={"concepts": (Concept(name="a", kind="binary"),)})
        head = TargetHead(HeadSpec(configure(target_layers="none"), schema, [(0,)], 1))
        weights = {"weight": [[[0.0, slope]]], "bias": [[[0.0, -slope / 2]]]}
        head.classes.load_state_dict({name: torch.tensor(own) for name, own in weights.items()})
        logits = np.float32(logits)[:, None]
        classes = head.scores(torch.tensor(expit(logits))[None], None)[0].detach().numpy()
        scale = Scale(centre=[0], spread=[1], absent=[0], present=[1])
        return Bottleneck(
            head, Logits(logits, logits[:, :0], classes, logits[:, :0]), schema, scale
        )

    return build


def test_an_answer_that_rests_on_exact_scores_leaks_and_one_on_sure_concepts_does_not(bottleneck):
    sure, unsure = bottleneck([-12, 12], 4), bottleneck([-0.1, 0.1], 4)
    assert leakage(sure, sure.predict()).value == pytest.approx(0, abs=1e-4)
    moved = expit(2) - expit(4 * (expit(0.1) - 0.5))
    assert leakage(unsure, unsure.predict()).value == pytest.approx(moved, abs=1e-4)


@pytest.mark.parametrize("slope", [4, -4])
def test_the_gap_is_the_log_loss_beyond_the_true_concept_models(bottleneck, slope):
    own, truth = bottleneck([3, -3, 0], slope), np.array([[0], [1], [np.nan]])
    reference = Affine(np.array([[0.0, 4.0]]), np.array([0.0, -2.0]))
    gap = correction_gap(own, own.predict(), truth, np.array([0, 1, 1]), reference, np.ones(2))
    assert gap.value == pytest.approx(2 / 3 * np.log(expit(2) / expit(slope / 2)), abs=1e-4)
