"""Poolings and projections that are fitted on a training part."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from cbmtune.cbm.encoders.pretrained import Pretrained
from cbmtune.cbm.saved.model import Model
from cbmtune.cbm.saved.refit import refit
from cbmtune.cbm.stages import restore
from cbmtune.cbm.training.batches import Member
from cbmtune.cbm.training.features import FeatureCache
from cbmtune.cluster.storage.uris import open_store
from cbmtune.datasets.dataset import Dataset

TINY, CPU = Pretrained(architecture="tiny"), torch.device("cpu")
FOCUS = {"size": 32, "depths": 1, "pooling": "focus"}


def test_a_learnt_focus_finds_the_region_in_new_views(configure, drawn, stack_of):
    stack = stack_of((configure(**FOCUS), 80), dataset=drawn.dataset)
    rows = FeatureCache(drawn.dataset, "float32", CPU).readings(stack.plan.config, TINY).rows
    readout, masks = stack.heads.readout, drawn.dataset.masks(16).reshape(240, -1)[160:]
    peaks = readout.inside(readout.patches(torch.tensor(rows[None, 160:])))[0].argmax(1).numpy()
    assert masks[np.arange(80), peaks][masks.any(1)].mean() > 0.9


def test_a_readout_reads_nothing_of_the_validation_subjects(configure, drawn, monkeypatch):
    config = configure(**FOCUS, projection=8)
    readings = FeatureCache(drawn.dataset, "float32", CPU).readings(config, TINY)
    fitted, masks = readings.fit(np.arange(80)), np.array(drawn.dataset.masks(64))
    rows = np.array(readings.rows)
    rows[160:], masks[160:] = 7, True
    monkeypatch.setattr(Dataset, "masks", lambda *_: masks)
    spoiled = replace(readings, rows=rows, key="spoiled")
    torch.testing.assert_close(spoiled.fit(np.arange(80)), fitted, atol=0, rtol=0)
    assert not spoiled.fit(np.arange(81))["focus"].equal(fitted["focus"])


@pytest.mark.parametrize(
    "settings",
    [
        FOCUS | {"model": "ridge", "cross_fit": 0.1},
        FOCUS | {"projection": 8, "fusion": "attention", "training": "sequential"},
        {"size": 32, "depths": 1, "pooling": "mask", "standardise": True, "augment": "flips"},
        {"size": 32, "projection": 8, "model": "coop"},
    ],
    ids=str,
)
def test_a_saved_model_answers_as_its_stack_does(configure, drawn, settings, tmp_path):
    config, dataset = configure(epochs=2, concept_epochs=2, **settings), drawn.dataset
    refit(config, dataset, TINY, 0, precision="float32").save(open_store(tmp_path))
    model, everyone = Model.load(str(tmp_path)), np.arange(len(dataset))
    assert model.card.needs_masks == (config.pooling == "mask")
    weights = [model.members[0].heads.state_dict()]
    inputs = FeatureCache(dataset, "float32", CPU)
    # Its own fit, on few subjects, must give way to the readout that is loaded.
    stack = restore(Member(config, everyone[:9], (1,)), "joint", inputs, TINY, weights)
    answered = model.encode(dataset.pixels(*config.framing), dataset.offsets).members[0].logits
    assert stack.predict([everyone])[0].concepts == pytest.approx(answered.concepts, abs=0.02)


@pytest.mark.parametrize("settings", [{"projection": 8, "augment": "flips"}, FOCUS], ids=str)
def test_a_member_trains_alike_alone_and_beside_other_folds(configure, drawn, stack_of, settings):
    config = configure(**{"size": 32, "standardise": True} | settings)
    alone = stack_of((config, 70), dataset=drawn.dataset)
    stack = stack_of((config, 90), (config, 70), dataset=drawn.dataset)
    stack.train(1)
    stack = stack.only([1])
    for each in (alone, stack):
        each.train(2)
    [one], [other] = (each.predict([np.arange(120)]) for each in (alone, stack))
    assert one.concepts == pytest.approx(other.concepts, abs=1e-3)


def test_large_vectors_of_several_folds_are_joined_on_disk(configure, drawn, monkeypatch):
    config = configure(size=32, projection=5, augment="flips")
    readings = FeatureCache(drawn.dataset, "float32", CPU).readings(config, TINY)
    fitted = [readings.fit(np.arange(count)) for count in (50, 60, 70)]
    each_view = readings.vectors(fitted, np.arange(241))
    monkeypatch.setattr("cbmtune.cbm.training.readings._MOST_IN_MEMORY", 0)
    monkeypatch.setattr("cbmtune.cbm.training.readings._CHUNK", 77)
    means = readings.vectors(fitted, drawn.dataset.offsets)
    assert isinstance(means, np.memmap)
    np.testing.assert_allclose(means, each_view.reshape(-1, 2, 5).mean(1), atol=1e-4)
