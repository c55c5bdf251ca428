"""What every variant must do: learn, save and load, and take corrections."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from cbmtune.cbm.encoders.pretrained import Pretrained
from cbmtune.cbm.evaluation.metrics import METRICS
from cbmtune.cbm.interventions.explanations import contributions, effects, expected_shifts
from cbmtune.cbm.registry import INPUTS_ONLY, MODELS
from cbmtune.cbm.saved.model import Model
from cbmtune.cbm.saved.refit import refit
from cbmtune.cluster.errors import UserError
from cbmtune.cluster.storage.uris import open_store

VARIANTS = [
    *({"model": name} for name in MODELS if name != INPUTS_ONLY),
    {"model": "mvcbm", "training": "sequential", "fusion": "attention"},
    {"model": "mvcbm", "fusion": "lstm", "gamma": 0.1, "plateau": 3, "patience": 5},
    {"model": "mvcbm", "bottleneck": "hard", "finetune": "last", "encoders": "per-view"},
    {"model": "cbm", "training": "independent", "optimiser": "sgd", "lr": 0.1, "concept_lr": 0.02},
    {"model": "coop", "finetune": "all", "concept_noise": 0.2},
    {"model": "ssmvcbm", "finetune": "last"},
]
WEAK = {"single-cbm": 0.6, "late-fusion": 0.7, "radiomics": 0.7}


@pytest.fixture(scope="module", params=VARIANTS, ids=str)
def model(request, configure, measured_digits):
    """CLIP cannot read these digits, so a noisy copy of the truth stands in for it."""
    common = {"epochs": 12, "concept_epochs": 12, "batch": 32, "concept_layers": "64", "alpha": 1}
    config = configure(**common | {"lr": 1e-2, "concept_lr": 1e-2} | request.param)
    pretrained = Pretrained(architecture=config.encoder, clip=Pretrained(architecture="clip"))
    truth = np.nan_to_num(measured_digits.concepts, nan=0.5)
    truth[:, -1] = 0
    matches = truth + np.random.default_rng(0).normal(0, 0.1, truth.shape).astype(np.float32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cbmtune.cbm.training.clip_similarity.similarities", lambda *_: matches)
        return refit(config, measured_digits, pretrained, seed=0)


@pytest.fixture(scope="module")
def bottleneck(model, measured_digits):
    return model.encode(measured_digits.pixels(8), measured_digits.offsets)


@pytest.fixture
def prediction(model, bottleneck, measured_digits):
    return bottleneck.predict(measured_digits.concepts if model.card.config.kind.oracle else None)


def auroc(dataset, prediction):
    return METRICS["auroc"](dataset.labels, prediction.classes).value


def test_it_learns(model, prediction, measured_digits):
    config = model.card.config
    if config.model == "random":
        assert auroc(measured_digits, prediction) == pytest.approx(0.5, abs=0.07)
        assert 0.3 < prediction.classes.argmax(1).mean() < 0.7
        return
    assert auroc(measured_digits, prediction) > WEAK.get(config.model, 0.8)
    if config.kind.competes and config.model not in ("label-free", "single-cbm"):
        ink = measured_digits.concepts[:, -1]
        assert np.nanmean(np.abs(prediction.concepts[:, -1] - ink)) < 0.65 * np.nanstd(ink)


def test_true_concepts_improve_a_concept_model(model, bottleneck, prediction, measured_digits):
    plain, corrected = prediction, bottleneck.predict(measured_digits.concepts)
    if model.card.config.kind.competes:
        assert auroc(measured_digits, corrected) > auroc(measured_digits, plain)
    elif model.card.config.model != "mvbm":
        np.testing.assert_allclose(corrected.classes, plain.classes, atol=1e-6)


def test_a_subject_alone_gets_the_same_answer(model, measured_digits):
    pixels, offsets = measured_digits.pixels(8), measured_digits.offsets
    together = model.encode(pixels[: offsets[9]], offsets[:10]).predict()
    for subject in (0, 4, 8):
        own = pixels[offsets[subject] : offsets[subject + 1]]
        alone = model.encode(own, np.array([0, len(own)])).predict()
        np.testing.assert_allclose(alone.classes[0], together.classes[subject], atol=1e-3)


def test_a_correction_sets_a_whole_concept_and_no_other(model, bottleneck):
    known = model.corrections({"Majority": "odd", "has_0_or_6": "no", "ink": "1700"})
    plain, corrected = bottleneck.predict(), bottleneck.predict(known)
    assert (corrected.concepts[:, [0, 5, 6, 7, 8]] == [0, 0, 0, 1, 1700]).all()
    same = np.allclose(corrected.concepts[:, 1:5], plain.concepts[:, 1:5])
    assert same == (model.card.config.model != "cbm-ar")
    with pytest.raises(UserError, match="Did you mean 'majority'"):
        model.corrections({"majorty": "odd"})


def test_the_contributions_add_up_to_the_answer(model, bottleneck):
    if not model.card.config.kind.has_concepts:
        pytest.skip("a black box has no concepts")
    one, unset = bottleneck.of([3]), model.corrections({})
    for known in (unset, model.corrections({"majority": "odd", "ink": "1700"})):
        baseline, shares = contributions(one, known, 1)
        p = one.predict(known).classes[0].astype(float)
        assert baseline + shares.sum() == pytest.approx(np.log(p[1] / p[0]), abs=1e-6)
    assert expected_shifts(one, unset).max() > 0
    assert np.isfinite(effects(bottleneck.of([3, 4]))).all()


def test_it_loads_to_equal_predictions(model, measured_digits, tmp_path):
    model.save(open_store(tmp_path))
    files = {path.name for path in tmp_path.iterdir()}
    assert files == {"model.json", "model.safetensors", "model-card.md"}
    offsets, both = measured_digits.offsets[:41], (model, Model.load(str(tmp_path)))
    ours, loaded = (m.encode(measured_digits.pixels(8), offsets).predict() for m in both)
    np.testing.assert_array_equal(loaded.classes, ours.classes)
    np.testing.assert_array_equal(loaded.concepts, ours.concepts)


@pytest.fixture
def saved(configure, digits, tmp_path):
    refit(configure(epochs=1), digits, Pretrained(architecture="tiny"), 0).save(
        open_store(tmp_path)
    )
    return tmp_path


def test_damaged_weights_are_refused(saved):
    (saved / "model.safetensors").write_bytes(
        (saved / "model.safetensors").read_bytes()[:-1] + b"!"
    )
    with pytest.raises(UserError, match="damaged"):
        Model.load(str(saved))


def test_a_newer_format_is_refused_by_name(saved):
    card = json.loads((saved / "model.json").read_text())
    (saved / "model.json").write_text(json.dumps(card | {"format": 99}))
    with pytest.raises(UserError, match="format 99"):
        Model.load(str(saved))


def test_training_and_loading_need_no_ray_optuna_boto3_or_network(tmp_path):
    (tmp_path / "c.yaml").write_text("data: builtin:digits\nsettings: {encoder: tiny, size: 8}")
    program = """
import sys
sys.modules.update(ray=None, optuna=None, boto3=None)
sys.addaudithook(lambda event, _: event == "socket.connect" and sys.exit("network"))
import cbmtune
cbmtune.train("c.yaml", "model", epochs=1)
print(len(cbmtune.predict_data("model", "builtin:digits")))
"""
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == "600\n", done.stderr


def test_training_leaves_the_callers_generator_alone(configure, digits):
    before = torch.manual_seed(7).get_state()
    refit(
        configure(epochs=1, finetune="all", batch=600), digits, Pretrained(architecture="tiny"), 0
    )
    assert torch.equal(torch.get_rng_state(), before)
