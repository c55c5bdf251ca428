"""What every variant must do: learn, save and load, and take corrections."""

import json
import subprocess
import sys

import numpy as np
import pytest

from cbmtune.cbm.metrics import METRICS
from cbmtune.cbm.model import Model
from cbmtune.cbm.pretrained import Pretrained
from cbmtune.cbm.refit import refit
from cbmtune.cluster.errors import UserError
from cbmtune.cluster.storage import open_store

VARIANTS = [
    {"model": "mvcbm", "training": "sequential", "concept_epochs": 15, "lr": 1e-2},
    {"model": "mvcbm", "training": "joint", "fusion": "lstm", "gamma": 0.1},
    {"model": "mvcbm", "training": "joint", "bottleneck": "hard", "finetune": "last"},
    {"model": "coop", "alpha": 1, "finetune": "all"},
]


@pytest.fixture(scope="module", params=VARIANTS, ids=str)
def model(request, configure, measured_digits):
    config = configure(**request.param, epochs=15, batch=32, concept_layers="64")
    return refit(config, measured_digits, Pretrained(architecture="tiny"), seed=0)


def predict(model, dataset, known=None):
    return model.predict(dataset.pixels(8), dataset.offsets, known)


def auroc(dataset, prediction):
    return METRICS["auroc"](dataset.labels, prediction.classes).value


def test_it_learns_the_label_and_a_number_in_its_own_units(model, measured_digits):
    prediction, ink = predict(model, measured_digits), measured_digits.concepts[:, -1]
    assert auroc(measured_digits, prediction) > 0.8
    assert np.nanmean(np.abs(prediction.concepts[:, -1] - ink)) < 0.6 * np.nanstd(ink)


def test_true_concepts_improve_the_answer(model, measured_digits):
    corrected = predict(model, measured_digits, measured_digits.concepts)
    assert auroc(measured_digits, corrected) > auroc(
        measured_digits, predict(model, measured_digits)
    )


def test_a_correction_sets_a_whole_concept_and_no_other(model, measured_digits):
    known = model.corrections({"Majority": "odd", "has_0_or_6": "no", "ink": "1700"})
    plain, corrected = (predict(model, measured_digits, each) for each in (None, known))
    assert (corrected.concepts[:, [0, 5, 6, 7, 8]] == [0, 0, 0, 1, 1700]).all()
    np.testing.assert_array_equal(corrected.concepts[:, 1:5], plain.concepts[:, 1:5])
    with pytest.raises(UserError, match="Did you mean 'majority'"):
        model.corrections({"majorty": "odd"})


def test_it_loads_to_equal_predictions(model, measured_digits, tmp_path):
    model.save(open_store(tmp_path))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.json", "model.safetensors"]
    ours, loaded = (predict(m, measured_digits) for m in (model, Model.load(str(tmp_path))))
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
