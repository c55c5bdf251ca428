"""Every model in a search, the presets, interventions, shifts and users' own code."""

import sys

import pyarrow.parquet as pq
import pytest
from huggingface_hub import try_to_load_from_cache

import cbmtune
from cbmtune.cbm.registry import MODELS
from cbmtune.cluster.errors import UserError
from cbmtune.tuning.cli.display import describe_answer, describe_curves
from cbmtune.tuning.outputs.status_text import describe_run
from cbmtune.tuning.spec.presets import PRESETS

QUICK = {
    "encoder": "tiny",
    "size": 8,
    "finetune": "none",
    "epochs": 2,
    "concept_epochs": 2,
    "batch": 64,
}


def test_every_model_is_searched_and_no_reference_wins(local, make_data):
    names = [name for name in MODELS if name not in ("label-free", "inputs-only")]
    space = {"model": names, "training": "joint", "concept_epochs": 2}
    found = local(space, data=make_data(), trials=len(names) + 4, prune=True, interventions=True)
    assert found.summary.counts["failed"] == 0
    complete = [row for row in found.leaderboard if row["status"] == "complete"]
    assert {row["model"] for row in complete} == set(names)
    references = {row["model"] for row in complete if not row["rank"]}
    assert references == {"mvbm", "standard", "late-fusion", "radiomics", "true-concepts", "random"}
    assert all(bool(row["concept_auroc"]) == bool(row["rank"]) for row in complete)
    assert found.summary.best["model"] not in references
    assert "\nref " in describe_run(found)


def test_a_search_of_references_alone_has_no_winner(local, make_data):
    found = local({"model": "true-concepts", "epochs": 60}, data=make_data(), sampler="grid")
    assert (found.summary.best, float(found.leaderboard[0]["auroc"])) == (None, 1)


@pytest.mark.parametrize("sampler", ["tpe", "gp", "random"])
def test_models_with_their_own_spaces_share_a_sampler_and_resume(local, make_data, sampler):
    space, data = {"model": ["cbm", "mvcbm", "pcbm"], "concept_epochs": 1, "epochs": 1}, make_data()
    local(space, data=data, sampler=sampler, trials=11)
    found = local(space, data=data, sampler=sampler, trials=14)
    assert found.summary.counts["complete"] == 14
    variants = {row["variant"] for row in found.leaderboard}
    assert "cbm-independent-mean" in variants
    assert "mvcbm-independent-mean" not in variants


def test_label_free_learns_from_clip(local, make_data):
    if not try_to_load_from_cache(
        "timm/vit_base_patch32_clip_224.openai", "open_clip_model.safetensors"
    ):
        pytest.skip("CLIP's weights are not downloaded")
    found = local({"model": "label-free"}, data=make_data(), sampler="grid")
    assert float(found.leaderboard[0]["auroc"]) > 0.7


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_gives_its_table(local, make_data, name):
    found = cbmtune.sweep(name, data=make_data(), out=str(local.out), folds=2, space=QUICK)
    lines = describe_run(found).splitlines()[3:]
    for row, line in zip(PRESETS[name]["rows"], lines, strict=False):
        assert line.startswith(row)
        assert "±" in line
    assert found.summary.counts["complete"] == len(PRESETS[name]["rows"])


def test_each_row_has_its_own_epochs(local):
    rows = {"short": {"lr": 0.01, "epochs": 1}, "long": {"lr": 0.02, "epochs": 3}}
    spec = {
        "out": str(local.out),
        "sampler": "grid",
        "prune": False,
        "folds": 2,
        "resources": {"stack": 2},
    }
    found = cbmtune.sweep(spec, rows=rows, space={"batch": 256})
    assert {row["row"]: row["epochs"] for row in found.leaderboard} == {"short": "1", "long": "3"}
    with pytest.raises(UserError, match="'short' and 'long' are one configuration"):
        cbmtune.sweep(spec, rows=rows, space={"lr": 0.1}, out=str(local.out / "other"))


@pytest.mark.parametrize(
    "space",
    [
        {"model": "coop", "alpha": 1},
        {"training": "sequential", "concept_lr": 1e-2, "finetune": "last"},
    ],
    ids=str,
)
def test_curves_run_from_the_winners_score_to_its_intervened_one(local, space):
    space |= {"epochs": 30, "concept_epochs": 8}
    found = local(space, sampler="grid", metric="intervention_area", concept_weight=0)
    winner, curves = found.leaderboard[0], cbmtune.interventions(local.out)
    for curve in curves.orders.values():
        assert curve.scores[0] == pytest.approx(float(winner["auroc"]), abs=1e-4)
        assert curve.scores[-1] == pytest.approx(float(winner["intervened_auroc"]), abs=1e-4)
        assert (
            sum(c[n][-1] for c in (curve.corrected, curve.spoiled, curve.unchanged) for n in c)
            == 600
        )
    assert found.summary.raw == pytest.approx(curves.orders["random"].area, abs=0.02)
    assert found.summary.corrected == pytest.approx(found.summary.raw, abs=0.01)
    assert curves.orders["combined"].area > curves.orders["random"].area > float(winner["auroc"])
    assert cbmtune.interventions(local.out, error=1).orders["cus"].scores[-1] < 0.2
    assert "\narea " in describe_curves(curves)


def test_repeated_folds_give_each_subject_twice(local):
    found = local(sampler="grid", repeats=2)
    table = pq.read_table(local.out / "predictions.parquet").to_pandas()
    assert (table.fold.nunique(), set(table.id.value_counts())) == (6, {2})
    assert found.summary.corrected == pytest.approx(found.summary.raw, abs=0.02)
    assert local(sampler="grid", repeats=2).summary.raw == found.summary.raw


def test_a_shifted_sweep_trains_a_model_that_evaluates_under_shift(local, tmp_path):
    local({"epochs": 40}, sampler="grid", shift={"concept_share": 0.67})
    model = cbmtune.train(local.out, tmp_path / "model")
    assert len(model.card.meaning.concepts) == 4
    options = [{}, {"hard": True}, {"corruption": "noise", "severity": 5}]
    plain, hard, noisy = (cbmtune.evaluate(model, "builtin:digits", **o).scores for o in options)
    assert noisy["concept_auroc"].value < plain["concept_auroc"].interval[0]
    assert hard["concept_auroc"] == plain["concept_auroc"]
    assert hard["auroc"].value < plain["auroc"].value
    assert 0 < cbmtune.evaluate(model, "builtin:digits", impurity=True).impurity < 0.5
    assert cbmtune.interventions(model, "builtin:digits").steps == [0, 1, 2, 3, 4]


OWN_CODE = """
from torch import nn
from cbmtune.cbm.heads import ConceptHead
from cbmtune.cbm.parts import Parts

def encoder():
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 24), nn.Tanh(), nn.Linear(24, 12))

class Squashed(ConceptHead):
    def read(self, shared):
        return super().read(shared.tanh())

model = Parts(lower=Squashed)
"""


def test_own_code_runs_from_a_spec_and_otherwise_only_with_consent(
    local, make_data, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lab_nets.py").write_text(OWN_CODE)
    space = {
        "model": "lab_nets:model",
        "encoder": "lab_nets:encoder",
        "finetune": "last",
        "epochs": 30,
    }
    space["target_layers"] = "none"
    assert local(space, data=make_data(), sampler="grid").summary.raw > 0.9
    del sys.modules["lab_nets"]
    for refused in (
        lambda: cbmtune.train(local.out, "model"),
        lambda: cbmtune.interventions(local.out),
    ):
        with pytest.raises(UserError, match="--trust"):
            refused()
    assert "lab_nets" not in sys.modules
    cbmtune.train(local.out, "model", trust=True)
    with pytest.raises(UserError, match="--trust"):
        cbmtune.predict("model", ["=47.png"])
    answer = cbmtune.predict("model", ["=47.png"], trust=True)
    assert (answer.label, answer.check_first) == ("yes", "bright")
    assert answer.contributions["bright"] > 0
    assert describe_answer(answer).endswith("Check first: bright")
