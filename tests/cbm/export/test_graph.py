import json
import os
from dataclasses import replace

import numpy as np
import pytest
from torch import nn

from cbmtune.cbm.encoders.pretrained import Pretrained
from cbmtune.cbm.evaluation.calibration import Calibration, Calibrator
from cbmtune.cbm.saved.refit import refit
from cbmtune.cluster.errors import UserError
from cbmtune.tuning.api.export import export

CALIBRATED = Calibrator(
    calibration=Calibration(slope=3, offsets=(0.4, -0.2)), threshold=0.3, fades=True
)
OTHERS = ("cem", "cbm-ar", "single-cbm", "pcbm-h", "standard", "late-fusion", "true-concepts")


@pytest.fixture
def train(configure, measured_digits):
    def build(seeds=1, precision="float32", **settings):
        config = configure(**{"epochs": 2, "concept_epochs": 2, "batch": 100} | settings)
        encoder = Pretrained(architecture=config.encoder)
        each = [
            refit(config, measured_digits, encoder, n, precision=precision) for n in range(seeds)
        ]
        scales = tuple(own.card.scales[0] for own in each)
        card = each[0].card.model_copy(update={"scales": scales, "decision": CALIBRATED})
        return replace(each[0], card=card, members=tuple(own.members[0] for own in each))

    return build


def run(folder):
    import onnxruntime  # Only after `export` has turned its telemetry off.

    session = onnxruntime.InferenceSession(folder / "model.onnx")
    return lambda pixels, known: session.run(None, {"pixels": pixels, "corrections": known})


def assert_agrees(model, graph, pixels, counts):
    for count in counts:
        for typed in ({}, {"majority": "odd", "ink": "1700"}):
            views, known = np.array(pixels[100 : 100 + count]), model.corrections(typed)
            classes, concepts = graph(views, known)
            expected = model.encode_subjects([views]).predict(known)
            np.testing.assert_allclose(classes, expected.classes[0], atol=1e-4)
            np.testing.assert_allclose(concepts, expected.concepts[0], atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {"seeds": 2, "fusion": "attention", "mirror": True},
        pytest.param({"fusion": "max", "depths": 1, "projection": 8}, marks=pytest.mark.long),
        {"model": "ridge", "depths": 1, "pooling": "centre", "cross_fit": 0.1},
        *(pytest.param({"model": name}, marks=pytest.mark.long) for name in OTHERS),
        pytest.param({"model": "ssmvcbm", "finetune": "all"}, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_the_graph_gives_predicts_answers_for_any_number_of_views(
    train, digits, tmp_path, settings
):
    export(model := train(**settings), tmp_path)
    assert_agrees(model, run(tmp_path), digits.pixels(8), (1, 2, 30))
    assert json.loads((tmp_path / "export.json").read_text())["threshold"] == 0.3
    assert b".py" not in (tmp_path / "model.onnx").read_bytes()
    with pytest.raises(UserError, match="--overwrite"):
        export(model, tmp_path)
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"


def test_an_unrolled_model_that_was_trained_in_bfloat16_agrees_too(train, digits, tmp_path):
    model = train(precision="bfloat16", fusion="lstm", finetune="last", encoders="per-view")
    found, graph = export(model, tmp_path), run(tmp_path)
    assert found.agreement.difference < 1e-5
    assert sorted(file.name for file in tmp_path.iterdir()) == ["export.json", "model.onnx"]
    assert_agrees(model, graph, digits.pixels(8), (1, 2, found.most_views))
    with pytest.raises(Exception, match="ScatterND"):
        graph(np.array(digits.pixels(8)[: found.most_views + 1]), model.corrections({}))


def test_a_model_that_cannot_be_exported_says_why_and_writes_nothing(train, tmp_path, monkeypatch):
    class Branching(nn.Module):
        def forward(self, views):
            return views.flatten(1) if views.mean() > 0 else -views.flatten(1)

    monkeypatch.setattr("cbmtune.cbm.encoders.backbones.build_encoder", lambda _: Branching())
    with pytest.raises(UserError, match=r"cannot be exported: torch .*data-dependent"):
        export(train(encoder="lab:branching"), tmp_path)
    assert not list(tmp_path.iterdir())
