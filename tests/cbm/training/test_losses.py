import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from cbmtune.cbm.config import Config
from cbmtune.cbm.heads import Outputs
from cbmtune.cbm.training.losses import Loss, concept_loss, orthogonal_loss
from cbmtune.cbm.training.targets import TrainStats, Truth, pair_weights
from cbmtune.datasets.schema import Concept, Schema

NAN, LOG2, LOG3 = math.nan, math.log(2), math.log(3)


def col(shared, concepts, weight):
    shared, concepts = (
        torch.tensor(np.array(x), dtype=torch.float32)[None] for x in (shared, concepts)
    )
    signs = (2 * concepts - 1).nan_to_num()
    return orthogonal_loss(shared, signs, pair_weights(signs), torch.tensor([weight])).item()


def test_col_gives_the_worked_example():
    shared, concepts = [(1, 0), (1, 0), (0, 1), (1, 1)], [(1, 0), (1, 1), (0, 1), (0, 1)]
    assert col(shared, concepts, 0.05) == pytest.approx(0.398031, abs=1e-6)
    assert col(shared, concepts, 0.0) == pytest.approx(1 - 0.624264, abs=1e-6)


@pytest.mark.parametrize("seed", range(25))
def test_col_equals_a_plain_loop(seed):
    random = np.random.default_rng(seed)
    count, columns = random.integers(1, 7, 2)
    shared, concepts = random.normal(size=(count, 3)), random.choice([0, 1, NAN], (count, columns))
    same, differ = [], []
    for i, j, k in np.ndindex(count, count, columns):
        if i != j and not np.isnan(concepts[i, k] + concepts[j, k]):
            cosine = shared[i] @ shared[j] / np.linalg.norm(shared[i]) / np.linalg.norm(shared[j])
            (same if concepts[i, k] == concepts[j, k] else differ).append(cosine)
    expected = (1 - np.mean(same) if same else 0) + (0.7 * abs(np.mean(differ)) if differ else 0)
    assert col(shared, concepts, 0.7) == pytest.approx(expected, abs=1e-5)


def test_col_has_a_gradient_where_a_vector_is_zero():
    shared = torch.tensor([[[0.0, 0.0], [1.0, 2.0]]], requires_grad=True)
    signs = torch.ones(1, 2, 1)
    orthogonal_loss(shared, signs, pair_weights(signs), torch.ones(1)).backward()
    assert shared.grad.isfinite().all()


def test_the_concept_loss_and_its_gradient_are_torchs():
    torch.manual_seed(0)
    logits = (torch.randn(2, 9, 4) * torch.tensor([0, 1, 10, 200])).requires_grad_()
    truth, weights = torch.rand(2, 2, 9, 4)
    ours = concept_loss(logits, SimpleNamespace(noisy=truth, concept_weights=weights), None)
    each = torch.binary_cross_entropy_with_logits(logits, truth, weights, reduction=0)
    theirs, scales = each.sum((1, 2)), torch.tensor([1.0, 3])
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(x @ scales, logits) for x in (ours, theirs)))


def loss_of(config, stage, out, concepts, kinds, weighted):
    """Four subjects, of classes 0, 0, 0 and 1, in a batch with one empty place."""
    named = [Concept(name=str(k), kind=kind) for k, kind in enumerate(kinds)]
    dataset = SimpleNamespace(
        labels=np.array([0, 0, 0, 1]),
        concepts=np.array(concepts, np.float32),
        schema=Schema(classes=("a", "b"), concepts=named),
    )
    truth = Truth(
        dataset, [TrainStats.of(dataset, np.arange(4), weighted)], True, torch.device("cpu")
    )
    block = truth(torch.tensor([[[0, 1, 2, 3, 0]]]), torch.tensor([[[True] * 4 + [False]]]))
    [targets] = block.steps(torch.tensor([0]))
    return Loss([config], stage, truth.continuous)(out, targets).item()


def rows(*values):
    return torch.tensor([[list(values)] * 5])


def test_mvcbm_loss_by_hand():
    # Every concept and class 1 has probability 3/4. Subjects weigh 2/3, 2/3, 2/3 and 2.
    out = Outputs(rows(LOG3, LOG3), shared=rows(1.0), classes=rows(0.0, LOG3).log_softmax(-1))
    concepts = [(1, 1), (0, 1), (NAN, 1), (0, 1)]
    hit, miss = -math.log(3 / 4), -math.log(1 / 4)
    target = (3 * 2 / 3 * miss + 2 * hit) / 4
    varied = (2 / 3 * 3 / 2 * hit + 2 / 3 * 3 / 4 * miss + 2 * 3 / 4 * miss) / 3
    constant = (3 * 2 / 3 + 2) * hit / 4
    kinds = ["binary", "binary"]
    joint = loss_of(Config(alpha=0.3), "joint", out, concepts, kinds, True)
    assert joint == pytest.approx(target + 0.3 * (varied + constant))
    lower = loss_of(
        Config(alpha=0.3),
        "concepts",
        Outputs(out.concepts, shared=out.shared),
        concepts,
        kinds,
        True,
    )
    assert lower == pytest.approx(varied + constant)
    upper = loss_of(
        Config(), "target", Outputs(out.concepts, classes=out.classes), concepts, kinds, True
    )
    assert upper == pytest.approx(target)


def test_coop_loss_by_hand():
    shared = torch.tensor([[(1.0, 0), (1, 0), (0, 1), (1, 1), (5, -3)]])
    heads = {"auxiliary": rows(0.0, LOG3).log_softmax(-1), "classes": rows(-LOG2, -LOG2)}
    out = Outputs(rows(0.0, 0.0), shared=shared, **heads)
    config = Config(model="coop", alpha=0.1, beta=0.2, gamma=0.3)
    auxiliary = -(3 * math.log(1 / 4) + math.log(3 / 4)) / 4
    loss = loss_of(config, "joint", out, [(1, 0), (1, 1), (0, 1), (0, 1)], ["binary"] * 2, False)
    assert loss == pytest.approx(LOG2 + 0.1 * 2 * LOG2 + 0.2 * auxiliary + 0.3 * 0.398031)


def test_a_continuous_concept_has_squared_error_and_neither_weights_nor_col():
    out = Outputs(rows(0.5), shared=torch.randn(1, 5, 3))
    loss = loss_of(Config(gamma=1), "concepts", out, [[0], [1], [0], [1]], ["continuous"], True)
    assert loss == pytest.approx((1.5**2 + 0.5**2) / 2)
