"""The module and loss of a user's own loop, against the stack that `train` runs."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from cbmtune.cbm.encoders.pretrained import Pretrained
from cbmtune.cbm.registry import MODELS
from cbmtune.cbm.saved.model import Model
from cbmtune.cbm.saved.own_loop.torch_parts import TorchParts
from cbmtune.cbm.saved.refit import refit
from cbmtune.cbm.training.features import FeatureCache
from cbmtune.cluster.errors import UserError

TINY = Pretrained(architecture="tiny")
CASES = [{"model": name} for name in MODELS if name not in ("label-free", "radiomics", "cem")]
CASES += [
    {"model": "ridge", "depths": 2, "pooling": "centre", "cross_fit": 0.1},
    {"depths": 1, "projection": 8, "fusion": "attention"},
    {"training": "independent", "optimiser": "sgd", "halve_every": 1, "weight_decay": 0.01},
    {"training": "sequential", "fusion": "attention", "standardise": True, "concept_noise": 0.3},
    {"finetune": "last", "encoders": "per-view", "fusion": "lstm", "optimiser": "sgd"},
    {"finetune": "all", "training": "sequential", "optimiser": "sgd", "encoder_lr_scale": 0.3},
]


@pytest.fixture(scope="module")
def few(measured_digits, clinical_digits):
    """With a continuous concept and clinical variables, some of them missing."""
    schema = measured_digits.schema.model_copy(
        update={"variables": clinical_digits.schema.variables}
    )
    both = replace(measured_digits, schema=schema, variables=clinical_digits.variables)
    some = both.where(np.arange(len(measured_digits)) < 60)
    return replace(some, fingerprint="sixty measured digits")


def parts_of(config, dataset):
    return TorchParts(config, FeatureCache(dataset, "float32", torch.device("cpu")), TINY, 0)


def whole(data):
    return data.collate(list(data))


def answers(model, dataset):
    return model.encode(dataset.pixels(8), dataset.offsets, variables=dataset.variables).predict()


@pytest.mark.parametrize("settings", CASES, ids=str)
def test_with_one_batch_an_epoch_the_loop_is_the_refit(configure, few, tmp_path, settings):
    config = configure(batch=64, epochs=3, concept_epochs=3, dropout=0.0, **settings)
    parts = parts_of(config, few)
    batch = whole(parts.dataset())
    for stage in parts.stages:
        parts.module.train_stage(stage.name)
        for _ in range(stage.epochs):
            stage.optimiser.zero_grad()
            stage.loss(parts.module(batch), batch).backward()
            stage.optimiser.step()
            stage.scheduler.step()
    parts.save(tmp_path)
    own, theirs = (
        answers(m, few)
        for m in (Model.load(str(tmp_path)), refit(config, few, TINY, 0, precision="float32"))
    )
    np.testing.assert_allclose(own.classes, theirs.classes, atol=2e-4)
    np.testing.assert_allclose(own.concepts, theirs.concepts, rtol=2e-4, atol=2e-4)
    if not config.kind.oracle:
        out = parts.module.eval()(whole(parts.dataset(pixels=True)))
        np.testing.assert_allclose(out.classes.exp().detach(), own.classes, atol=2e-4)


def test_only_training_is_random_or_reads_the_true_concepts(configure, few):
    parts = parts_of(configure(model="cem", augment="flips"), few)
    data, module = parts.dataset(), parts.module
    torch.manual_seed(0)
    assert not whole(data).views.equal(whole(data).views)
    batch = whole(parts.dataset(pixels=True))
    blind = batch._replace(concepts=batch.concepts * torch.nan)
    assert not module(blind).classes.equal(module(blind).classes)
    assert module.eval()(batch).classes.equal(module(blind).classes)
    plain = parts.dataset("all")
    assert plain[5].views.equal(plain[5].views)


def test_a_solved_model_can_be_trained_further(configure, few):
    parts = parts_of(configure(model="pcbm"), few)
    [stage], batch, losses = parts.stages, whole(parts.dataset()), []
    for _ in range(5):
        stage.optimiser.zero_grad()
        losses.append(stage.loss(parts.module(batch), batch))
        losses[-1].backward()
        stage.optimiser.step()
    assert stage.epochs == 0 and losses[-1] < losses[0]


@pytest.mark.parametrize(
    ("part", "value", "cause"), [("encoder", 1, "has changed"), ("heads", torch.nan, "finite")]
)
def test_a_module_that_would_not_load_as_it_is_is_not_saved(
    configure, few, tmp_path, part, value, cause
):
    parts = parts_of(configure(), few)
    next(getattr(parts.module, part).parameters()).data += value
    with pytest.raises(UserError, match=cause):
        parts.save(tmp_path)
    assert not list(tmp_path.iterdir())
