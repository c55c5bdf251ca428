"""From a run to a model: ensembles, calibration, the card, and `evaluate`."""

import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from PIL import Image
from safetensors.numpy import load_file
from sklearn import metrics

import cbmtune
from cbmtune.cbm.encoders.encoder import Encoder
from cbmtune.cbm.training.stack import Stack
from cbmtune.cluster.documents import dump_yaml
from cbmtune.cluster.errors import UserError
from cbmtune.datasets.dataset import open_dataset
from cbmtune.tuning.cli.main import cli

ONE = {"model": "mvcbm", "training": "joint", "epochs": 6, "target_layers": "none", "batch": 16}


def typed(*words):
    return CliRunner().invoke(cli, list(map(str, words)), catch_exceptions=False).stdout


def column(rows, name):
    return np.array([row[name] for row in rows])


@pytest.mark.parametrize(
    "space",
    [
        {"model": "coop", "bottleneck": "logits"},
        {"training": "sequential", "concept_lr": 1e-2, "finetune": "last", "encoders": "per-view"},
        {"model": "pcbm"},
    ],
    ids=str,
)
def test_an_ensemble_is_the_runs_fold_models_on_one_frozen_encoder(
    local, make_data, tmp_path, monkeypatch, space
):
    data = make_data()
    local(ONE | space, data=data, sampler="grid")
    monkeypatch.setattr(Stack, "train", None)
    cbmtune.train(local.out, tmp_path / "model", ensemble=True)
    stored = load_file(tmp_path / "model/model.safetensors")
    assert sum(name.endswith("first.0.weight") for name in stored) == 1

    model, dataset, views = cbmtune.Model.load(str(tmp_path / "model")), open_dataset(data), []
    frozen = Encoder.frozen
    monkeypatch.setattr(Encoder, "frozen", lambda e, p: views.append(len(p)) or frozen(e, p))
    panel = model.encode(dataset.pixels(8), dataset.offsets)
    assert sum(views) == 48
    each = np.stack([member.predict().classes for member in panel.members])
    for row in pq.read_table(local.out / "predictions.parquet").to_pylist():
        own = each[row["fold"], list(dataset.ids).index(row["id"]), 1]
        assert own == pytest.approx(row["p_yes"], abs=1e-4)
    mean = model.card.decision.calibration(each).mean(0)
    np.testing.assert_allclose(panel.predict().classes, mean, atol=1e-6)

    no, yes = (cbmtune.predict(model, [tmp_path / "=47.png"], {"bright": v}) for v in ("no", "yes"))
    assert no.probabilities["yes"] < yes.probabilities["yes"]
    with Image.open(tmp_path / "=47.png") as image:
        for given in (image.convert("RGB"), [np.asarray(image)]):
            assert cbmtune.predict(model, given, {"bright": "yes"}, maps=tmp_path / "maps") == yes
    said = json.loads(typed("predict", tmp_path / "model", tmp_path / "=47.png", "--json"))
    assert (said["calibrated"], said["threshold"]) == (True, 0.5)
    assert said["probabilities"]["yes"] == pytest.approx(mean[47, 1], abs=1e-4)
    auroc = cbmtune.evaluate(model, data).scores["auroc"].value
    assert cbmtune.interventions(model, data).orders["cus"].scores[0] == pytest.approx(auroc)


@pytest.mark.parametrize(
    ("precision", "native"), [("float32", "bfloat16"), ("bfloat16", "float32")]
)
def test_a_model_trains_in_the_precision_of_its_threshold_and_answers_in_float32(
    local, make_data, tmp_path, monkeypatch, precision, native
):
    local(ONE, data=make_data(), sampler="grid", precision=precision)
    monkeypatch.setattr("cbmtune.tuning.api.train.native_precision", lambda _: native)
    monkeypatch.setenv("CBM_TUNE_CACHE", str(tmp_path / "empty"))
    used, frozen = [], Encoder.frozen
    monkeypatch.setattr(Encoder, "frozen", lambda e, *a: used.append(e.precision) or frozen(e, *a))
    for name, ensemble in (("refit", False), ("ensemble", True)):
        used.clear()
        cbmtune.train(local.out, tmp_path / name, ensemble=ensemble)
        assert ensemble or used[0] == precision
        used.clear()
        cbmtune.predict(tmp_path / name, [tmp_path / "=3.png"])
        assert used == ["float32"]


def test_a_shift_between_the_precisions_does_not_move_the_threshold(
    local, make_data, tmp_path, monkeypatch
):
    """Rounding is exaggerated here, to one offset in all the features of bfloat16."""
    frozen = Encoder.frozen
    monkeypatch.setenv("CBM_TUNE_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr(Encoder, "frozen", lambda e, *a: frozen(e, *a) + (e.precision != "float32"))
    linear = {"concept_layers": "none", "bottleneck": "logits"}
    local(ONE | linear, data=(data := make_data()), sampler="grid", precision="bfloat16")
    dataset = open_dataset(data)

    def answers(model):
        return model.encode(dataset.pixels(8), dataset.offsets).predict().classes

    model = cbmtune.train(local.out, tmp_path / "model")
    monkeypatch.setattr("cbmtune.cbm.saved.refit.after_shift", lambda then, _: then)
    plain = cbmtune.train(local.out, tmp_path / "plain")
    expected = answers(plain.in_training_precision())
    assert abs(answers(model) - expected).max() < 0.01 < 0.05 < abs(answers(plain) - expected).max()


def test_the_answer_the_card_and_the_report_give_reasons(local, make_data, tmp_path):
    local(ONE, data=make_data(), sampler="grid")
    model, words = tmp_path / "model", (tmp_path / "=47.png", "--set", "bright=no")
    [effect] = cbmtune.train(local.out, model).card.effects
    assert len(effect.folds) == 3 and min(effect.folds) > 0
    row = f"| bright | yes against no | yes | {effect.log_odds:+.2f} | {effect.spread:.2f} |"
    assert row in (model / "model-card.md").read_text()
    cbmtune.report(local.out, tables=tmp_path / "tables")
    shown = f"{np.mean(effect.folds):+.2f} ± {effect.spread:.2f}"
    assert shown in (tmp_path / "tables/effects.md").read_text()

    after = json.loads(typed("predict", model, *words, "--json"))
    for answer in (after, after["before"]):
        no, yes = answer["probabilities"].values()
        total = answer["baseline"] + sum(answer["contributions"].values())
        assert total == pytest.approx(np.log(yes / no))
    assert after["contributions"]["bright"] < 0 < after["before"]["contributions"]["bright"]
    assert "Prediction: no (before your corrections: yes)" in typed("predict", model, *words)


def test_an_encoder_whose_weights_changed_meets_no_cached_features(
    local, make_data, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "signed_net.py").write_text(
        "import pathlib, torch\n"
        "def encoder():\n"
        "    layer = torch.nn.Linear(192, 8)\n"
        "    layer.weight.data.abs_().mul_(int(pathlib.Path('sign').read_text()))\n"
        "    return torch.nn.Sequential(torch.nn.Flatten(), layer)\n"
    )
    (tmp_path / "sign").write_text("1")
    local(ONE | {"encoder": "signed_net:encoder"}, data=(data := make_data()), sampler="grid")
    assert cbmtune.train(local.out, "same", trust=True).card.evidence
    (tmp_path / "sign").write_text("-1")
    model = cbmtune.train(local.out, "changed", trust=True)
    assert "has changed" in model.card.untested
    assert cbmtune.evaluate(model, data).scores["auroc"].value > 0.9


def test_a_refit_of_any_seed_suits_the_threshold_of_its_folds(local, make_data, tmp_path):
    """A few epochs rank these subjects perfectly, but leave the logits where the seed put them."""
    local(ONE, data=(data := make_data()), sampler="grid")
    for seed in range(3):
        cbmtune.train(local.out, tmp_path / str(seed), seed=seed)
        assert cbmtune.evaluate(tmp_path / str(seed), data).scores["accuracy"].value > 0.9


def test_one_fold_makes_an_ensemble(local, make_data, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "cbmtune.tuning.api.preflight.validation_sets", lambda *_: [np.arange(16, 32)]
    )
    local(ONE, data=make_data(), sampler="grid", folds=None)
    model = cbmtune.train(local.out, tmp_path / "model", ensemble=True)
    assert len(model.members) == 1
    assert cbmtune.predict(tmp_path / "model", [tmp_path / "=47.png"]).label == "yes"


def test_the_threshold_is_fitted_out_of_fold_and_used_everywhere(local, tmp_path):
    found = local(ONE | {"batch": 64}, sampler="grid")
    model = tmp_path / "model"
    assert "specificity of 0.95" in typed("train", local.out, "--out", model, "--specificity", 0.95)
    decision = cbmtune.Model.load(str(model)).card.decision
    table = pq.read_table(local.out / "predictions.parquet").to_pandas()
    raw = table[["p_negative", "p_positive"]][table.label == "negative"].to_numpy()
    assert 0.95 <= (decision.labels(decision.calibrated(raw)) == 0).mean() < 0.955

    rows, truth = (
        cbmtune.predict_data(model, "builtin:digits"),
        open_dataset("builtin:digits").labels,
    )
    positive, called = column(rows, "p_positive"), column(rows, "prediction") == "positive"
    np.testing.assert_array_equal(called, positive >= column(rows, "threshold"))
    assert (called != (positive > 0.5)).any()
    scored = cbmtune.evaluate(model, "builtin:digits")
    assert scored.scores["macro_f1"].value == pytest.approx(
        metrics.f1_score(truth, called, average="macro")
    )
    rates = scored.rates["positive"]
    assert rates["sensitivity"].value == pytest.approx(metrics.recall_score(truth, called))
    assert rates["ppv"].value == pytest.approx(metrics.precision_score(truth, called))
    for name in ("auroc", "f1"):
        mean = np.mean([own[name].value for own in scored.concepts.values()])
        assert mean == pytest.approx(scored.scores[f"concept_{name}"].value)
    assert f"**auroc {found.summary.corrected:.3f}**" in (model / "model-card.md").read_text()


def test_only_the_configuration_that_was_scored_gets_its_calibration(local, make_data, tmp_path):
    data, out, file = make_data(), tmp_path / "model", tmp_path / "best.yaml"
    last = local(ONE | {"lr": [0.03, 0.01, 0.003, 1e-4]}, data=data, sampler="grid").leaderboard
    last = [row for row in last if row["rank"]][-1]

    def card(source=local.out, **options):
        return cbmtune.train(source, out, overwrite=True, **options).card

    winner, chosen = card(), cbmtune.best(local.out).model_dump()
    file.write_text(dump_yaml(chosen))
    moved = shutil.copytree(data, tmp_path / "moved")
    for same in (card(file), card(seed=1), card(epochs=6), card(data=moved)):
        assert (same.decision, same.evidence) == (winner.decision, winner.evidence)
    other = card(id=last["id"])
    assert (other.config.lr, other.evidence.corrected) == (float(last["lr"]), None)
    assert other.evidence.raw == pytest.approx(float(last["auroc"]), abs=1e-4)
    assert other.decision != winner.decision

    file.write_text(dump_yaml(chosen | {"settings": chosen["settings"] | {"dropout": 0.3}}))
    for options, cause in [
        ({"epochs": 3}, "in epochs"),
        ({"source": file}, "in dropout"),
        ({"data": make_data("fewer", each=10)}, "its data are not"),
    ]:
        stale = card(**options)
        assert (stale.evidence, stale.decision.calibration, stale.decision.threshold) == (None,) * 3
        assert cause in (out / "model-card.md").read_text()
        assert "not calibrated" in typed("predict", out, tmp_path / "=3.png")
    for options, cause in [
        ({"epochs": 3, "ensemble": True}, "--ensemble needs"),
        ({"epochs": 3, "specificity": 0.9}, "--specificity needs"),
        ({"id": last["id"], "ensemble": True}, "no fold weights"),
        ({"seed": 1, "ensemble": True}, "seed=1"),
        ({"specificity": 90}, "--specificity: value is 90"),
        ({"specificity": 0.9, "sensitivity": 0.9}, "one aim"),
        ({"source": file, "point": 1}, "Give a run"),
    ]:
        with pytest.raises(UserError, match=cause):
            card(**options)
    shutil.rmtree(local.out)
    assert "not found" in card(file).untested


def test_wide_data_loses_no_fit_to_a_configuration_without_predictions(
    local, make_data, tmp_path, monkeypatch
):
    monkeypatch.setattr("cbmtune.tuning.state.artifacts.WIDE", 1)
    found = local(ONE | {"lr": [0.03, 0.01, 0.003, 1e-4]}, data=make_data(), sampler="grid")
    first, *_, last = (row["id"] for row in found.leaderboard if row["rank"])
    fits = sorted(local.out.glob("ledger/fits/*"))
    assert cbmtune.train(local.out, tmp_path / "a", id=first).card.evidence
    assert not cbmtune.train(local.out, tmp_path / "b", id=last).card.evidence
    assert sorted(local.out.glob("ledger/fits/*")) == fits


def test_many_classes_by_site_and_with_hostile_names(local, make_data, tmp_path):
    data = make_data(classes=("<b>a</b>", "b|c", "[d](\x1b)"), each=12, keep=["site"])
    local(ONE, data=data, sampler="grid")
    with pytest.raises(UserError, match="needs two classes"):
        cbmtune.train(local.out, tmp_path / "model", specificity=0.9)
    model = cbmtune.train(local.out, tmp_path / "model")
    text = (tmp_path / "model/model-card.md").read_text()
    assert all(name not in text for name in model.card.meaning.classes)
    assert r"| b\|c | 12 |" in text

    words = "evaluate", tmp_path / "model", "--data", data, "--by", "Site"
    found = json.loads(typed(*words, "--json"), parse_constant=pytest.fail)
    sites, right = found["by"]["site"], found["rates"]["b|c"]["sensitivity"]["value"]
    assert {site: own["subjects"] for site, own in sites.items()} == {"0": 12, "1": 12, "2": 12}
    assert sites["1"]["scores"]["accuracy"]["value"] == pytest.approx(right)
    assert sites["1"]["scores"]["auroc"]["value"] is None
    shown = typed(*words)
    assert "1 (n=12)  undefined" in shown
    assert r"[d](\x1b)" in shown
    with pytest.raises(UserError, match="Did you mean 'site'"):
        cbmtune.evaluate(model, data, by="sites")


def test_new_images_of_training_patients_are_noticed(make_data, tmp_path):
    (tmp_path / "c.yaml").write_text(
        f"data: {make_data(each=4)}\nsettings: {{encoder: tiny, size: 8}}"
    )
    model = cbmtune.train(tmp_path / "c.yaml", tmp_path / "model", epochs=1)
    # The first eight visits are of the training patients, and four of them have the same image.
    make_data("unused", each=8)
    for path in (tmp_path / f"={number}.png" for number in range(4, 8)):
        Image.open(path).rotate(90).save(path)
    options = {"images": "{visit}.png", "group": "patient", "label": "label", "size": 8}
    later = tmp_path / "later"
    cbmtune.import_data(tmp_path / "table.csv", out=later, concepts=["bright"], **options)
    found = cbmtune.evaluate(model, later)
    assert (found.seen, found.same_group) == (4, 4)
    shutil.rmtree(tmp_path / "data")
    assert cbmtune.evaluate(model, later).same_group is None
