import itertools

import numpy as np
import pytest
import torch

from cbmtune.cbm.config import Config
from cbmtune.cbm.evaluation.impurity import oracle_impurity
from cbmtune.cbm.evaluation.metrics import METRICS
from cbmtune.cbm.heads import HeadSpec, Outputs, TargetHead
from cbmtune.cbm.interventions import policies
from cbmtune.cbm.interventions.bottleneck import Bottleneck, Scale
from cbmtune.cbm.training.inference import Logits
from cbmtune.cbm.training.targets import TrainStats
from cbmtune.cbm.variants.autoregressive import ChainTarget
from cbmtune.datasets.schema import Concept, Schema

BINARY = [Concept(name=name, kind="binary", values=("no", "yes")) for name in "abc"]
SCHEMA = Schema(classes=("x", "y"), concepts=BINARY)
NAN = np.nan


@pytest.fixture
def bottleneck():
    """One subject with probabilities 0.5, 0.9 and 0.1, and class y's weights 1, 2 and −9."""
    head = TargetHead(HeadSpec(Config(target_layers="none"), SCHEMA, [(0,)], 0)).eval()
    head.classes.weight.data = torch.tensor([[[0.0, 1], [0, 2], [0, -9]]])
    head.classes.bias.data.zero_()
    p = np.array([[0.5, 0.9, 0.1]], np.float32)
    logits = Logits(np.log(p / (1 - p)), p[:, :0], np.array([[0, 1.4]], np.float32), p)
    return Bottleneck(
        head, logits, SCHEMA, Scale(centre=[0] * 3, spread=[1] * 3, absent=[0] * 3, present=[1] * 3)
    )


def test_the_orders_by_hand(bottleneck):
    assert policies.uncertainty(bottleneck)[0] == pytest.approx([1, 0.469, 0.469], abs=1e-3)
    assert policies.influence(bottleneck)[0] == pytest.approx([0.5 / 1.8, 1, 0.5])
    combined = policies.priorities(bottleneck, (0, 2, 3), np.array([[1, 0, 1 / 3]]))
    assert combined[0] == pytest.approx([1 / 1.8 + 3, 2, 2])


def test_concepts_are_corrected_by_priority_and_blanks_are_passed_over(bottleneck):
    answers = policies.intervene(bottleneck, np.array([[1, NAN, 1]]), np.array([[1, 9, 2]]))
    odds = [np.log(p[0, 1] / p[0, 0]) for p in answers]
    assert odds == pytest.approx([1.4, 0.5 + 1.8 - 9, 1 + 1.8 - 9, 1 + 1.8 - 9], abs=1e-4)


def test_logits_that_the_truth_settles_stand_for_themselves():
    logits = np.array([[-2, -2, -2, 4, 50], [3, 3, 3, 3, 3], [9, -9, 5, 1, 0]]).T
    truth = np.array([[0, 0, 0, 1, NAN], [1] * 5, [7.5, 0, 3, 1, 1]]).T
    scale = Scale.of(TrainStats(*np.ones((4, 3))), Config(bottleneck="logits"), logits, truth)
    assert scale.absent[:2] + scale.present[:2] == pytest.approx([-2, -3, 4, 3])


def test_correcting_concepts_that_are_hard_to_predict_keeps_the_rarer_class():
    """Each logit is mostly one noisy guess at the label, as a joint model learns them."""
    random = np.random.default_rng(0)
    labels = random.random(2000) < 0.3
    truth = (random.random((2000, 3)) < np.where(labels, 0.8, 0.2)[:, None]).astype(np.float32)
    guess = labels + random.normal(0, 1, 2000) - 0.95
    logits = (guess[:, None] + random.normal(0, 0.2, truth.shape)).astype(np.float32)
    head = TargetHead(
        HeadSpec(Config(target_layers="none", bottleneck="logits"), SCHEMA, [(0,)], 0)
    ).eval()
    head.classes.weight.data = torch.tensor([[[0.0, 1]] * 3])
    head.classes.bias.data.zero_()
    scale = Scale.of(TrainStats(*np.ones((4, 3))), Config(bottleneck="logits"), logits, truth)
    nothing = logits[:, :0]
    bottleneck = Bottleneck(head, Logits(logits, nothing, nothing, nothing), SCHEMA, scale)
    before, after = logits.sum(1) > 0, bottleneck.predict(truth).classes[:, 1] > 0.5
    assert after[labels].mean() > before[labels].mean() > 0.4
    assert after[~labels].mean() < before[~labels].mean()


def test_a_fallible_supervisor_is_wrong_at_the_given_rate(digits):
    said = policies.supervise(digits.concepts, digits.schema, 0.3, np.random.default_rng(0))
    np.testing.assert_array_equal(np.isnan(said), np.isnan(digits.concepts))
    assert set(np.nansum(said[:, 5:], 1)) == {0, 1}
    for columns in digits.schema.slices:
        wrong = (np.abs(said - digits.concepts)[:, columns] > 0).any(1)
        assert wrong.mean() == pytest.approx(0.3, abs=0.06)


def test_the_chain_weighs_samples_as_exact_conditioning_does():
    head = ChainTarget(HeadSpec(Config(model="cbm-ar"), SCHEMA, [(0,)], 0)).eval()
    chain = torch.tensor([[0, 2.0, 3], [0, 0, -2], [0, 0, 0]])
    head.chain.weight.data, base = chain[None], torch.tensor([[[0.0, -1, -1]]])
    head.chain.bias.data.zero_()
    vectors = torch.tensor([(a, b, 1.0) for a, b in itertools.product((0, 1), repeat=2)])
    joint = ((base[0] + vectors @ chain) * (2 * vectors - 1)).sigmoid().prod(1)
    joint /= joint.sum()
    out = head(Outputs(base, side=base), torch.tensor([[[NAN, NAN, 1.0]]]))
    classes = head.scores(vectors[None], None).softmax(-1)[0]
    torch.testing.assert_close(out.classes.exp()[0, 0], joint @ classes, atol=0.01, rtol=0)


def test_impurity_is_low_for_the_truth_and_high_for_a_leak():
    random = np.random.default_rng(0)
    truth, groups = random.integers(2, size=(900, 3)).astype(np.float32), np.arange(900)
    clean = oracle_impurity(truth * 0.8 + 0.1, truth, groups)
    leaky = oracle_impurity(truth * 0.6 + np.roll(truth, 1, 1) * 0.3, truth, groups)
    assert clean < 0.05
    # Three of the nine probes go from 0.5 to 1.
    assert leaky == pytest.approx(2 * np.sqrt(3 * 0.25) / 3, abs=0.08)


@pytest.mark.parametrize("bottleneck", ["probabilities", "logits"])
def test_corrections_help_even_a_model_that_hardly_learnt_its_concepts(
    stack_of, configure, digits, bottleneck
):
    stack, held = stack_of((configure(alpha=0.01, bottleneck=bottleneck), 400)), np.arange(400, 600)
    stack.train(10)
    before = Bottleneck.of(stack, 0, stack.predict([np.arange(600)])[0], held)
    own, corrected = (
        METRICS["auroc"](digits.labels[held], before.predict(known).classes).value
        for known in (None, digits.concepts[held])
    )
    assert corrected > own
