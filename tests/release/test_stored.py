"""What the first release stored opens whole. `make_archive.py` shows what that is.

A failure here is a user's loss on upgrading: mend the code or migrate, and leave the archive be.
"""

from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

import cbmtune
from cbmtune.cbm.config import complete
from cbmtune.datasets.dataset import open_dataset
from cbmtune.tuning.spec.sweep_spec import load_spec
from cbmtune.tuning.state.ledger import config_id
from cbmtune.tuning.state.run import default_out

FINISHED = ["finished", "pruned", "raced", "finalists", "sequential", "nested"]


def assert_holds(now, then, where=""):
    """All that the release answered is answered still, up to rounding. There may be more keys."""
    if isinstance(then, dict):
        for key in then:
            assert_holds(now[key], then[key], f"{where}.{key}")
    elif isinstance(then, list):
        assert len(now) == len(then), where
        for place, (ours, theirs) in enumerate(zip(now, then, strict=True)):
            assert_holds(ours, theirs, f"{where}[{place}]")
    elif isinstance(then, float):
        assert now == pytest.approx(then, abs=1e-4, nan_ok=True), where
    else:
        assert now == then, where


def numeric(rows):
    """Leaderboard rows with their decimals as numbers."""

    def value(text):
        return float(text) if "." in text and text.lstrip("-")[0].isdigit() else text

    return [{name: value(text) for name, text in row.items()} for row in rows]


def trained(local):
    return {key for stage in ("joint", "concepts", "target") for key in local.fits(stage)}


@pytest.mark.parametrize("split", ["development", "test"])
def test_a_data_set_has_its_subjects_and_pixels(answers, split):
    data, then = open_dataset("data", split), answers["data"][split]
    now = {name: getattr(data, name) for name in ("ids", "groups", "labels", "offsets", "concepts")}
    now |= {"fingerprint": data.fingerprint, "site": data.kept["site"], "masks": data.masks(8)}
    now |= {"pixels": data.pixels(8), "framed": data.pixels(8, 1.4, True)}
    for name, values in then.items():
        np.testing.assert_array_equal(now[name], values, name)


def test_a_data_set_is_inspected_and_verified(answers):
    inspection = cbmtune.inspect("data", sheet="sheet.png", verify=True)
    assert "shape" in str(inspection)
    assert Path("sheet.png").stat().st_size


def test_every_model_gives_its_answers(answers):
    for name, then in answers["models"].items():
        model = cbmtune.Model.load(f"models/{name}")
        now = {"test": cbmtune.predict_data(model, "data", "test"), "raw": []}
        if "corrected" in then:
            now["corrected"] = cbmtune.predict_data(model, "data", "test", {"bright": "yes"})
        for number in range(len(then["raw"])):
            views, masks = (sorted(Path(folder).glob(f"{number}_*")) for folder in ("raw", "masks"))
            now["raw"].append(cbmtune.predict(model, views, masks=masks).probabilities)
        assert_holds(now, then, name)


def test_a_model_is_evaluated(answers):
    rows = answers["models"]["winner"]["test"]
    labels = np.array(["no", "yes"])[answers["data"]["test"]["labels"]]
    accuracy = np.mean(labels == [row["prediction"] for row in rows])
    evaluation = cbmtune.evaluate("models/winner", "data", by="site")
    assert evaluation.scores["accuracy"].value == pytest.approx(accuracy)


@pytest.mark.parametrize("name", [*FINISHED, "interrupted"])
def test_a_run_is_read_reported_and_made_an_ensemble(answers, name):
    then = answers["runs"][name]
    out = then["out"]
    assert_holds(numeric(cbmtune.status(out).leaderboard), numeric(then["leaderboard"]))
    assert_holds(cbmtune.best(out).model_dump(), then["best"])
    assert_holds(cbmtune.best(out, id=then["best"]["id"]).model_dump(), then["best"])
    assert then["best"]["id"] in Path(cbmtune.report(out)).read_text()
    model = cbmtune.train(out, "ensemble", ensemble=True)
    assert_holds(cbmtune.predict_data(model, "data", "test"), then["ensemble"])
    assert_holds(asdict(cbmtune.interventions(out)), then["interventions"])


@pytest.mark.parametrize("name", FINISHED)
def test_the_same_command_finds_a_finished_run_and_trains_nothing(answers, local, name):
    then = answers["runs"][name]
    results = cbmtune.sweep(then["spec"])
    assert Path(results.out) == Path(then["out"]).resolve()
    assert not trained(local)
    assert_holds(numeric(results.leaderboard), numeric(then["leaderboard"]))
    facts = ("state", "raw", "best", "best_id", "front", "fingerprint", "precision")
    assert_holds(results.summary.model_dump(), {fact: then["summary"][fact] for fact in facts})
    if name == "nested":
        assert_holds(results.summary.nested.folds, then["summary"]["nested"]["folds"])


def test_more_trials_add_to_a_finished_run(answers, local):
    then = answers["runs"]["finished"]
    results = cbmtune.sweep(then["spec"], trials=then["spec"]["trials"] + 2)
    assert trained(local) and trained(local).isdisjoint(then["fits"])
    assert len(results.leaderboard) == len(then["leaderboard"]) + 2
    now = {row["id"]: row["objective"] for row in numeric(results.leaderboard)}
    assert_holds(now, {row["id"]: row["objective"] for row in numeric(then["leaderboard"])})


@pytest.mark.parametrize("name", ["finished", "finalists", "sequential", "nested"])
def test_a_run_is_widened_and_scored_by_another_metric(answers, local, name):
    then = answers["runs"][name]
    wider = {"out": then["out"], "space": {"model": "cbm", "epochs": [3, 5]}, "trials": 1}
    results = cbmtune.sweep(then["spec"], **wider, metric="accuracy", nested=False, finalists=0)
    assert trained(local) and trained(local).isdisjoint(then["fits"])
    now = {row["id"]: row for row in results.leaderboard}
    assert "cbm" in {row["model"] for row in now.values()}
    assert {row["id"] for row in then["leaderboard"]} < now.keys()
    now = {row["id"]: row["objective"] for row in numeric(cbmtune.sweep(then["spec"]).leaderboard)}
    assert_holds(now, {row["id"]: row["objective"] for row in numeric(then["leaderboard"])})


def test_an_interrupted_run_goes_on_from_its_checkpoint(answers, local):
    then = answers["runs"]["interrupted"]
    results = cbmtune.sweep(then["spec"])
    assert len(trained(local)) == 2 and trained(local).isdisjoint(then["fits"])
    rows = {row["fusion"]: row for row in results.leaderboard}
    assert [row["status"] for row in rows.values()] == ["complete", "complete"]
    assert float(rows["attention"]["seconds"]) > 3600  # What its checkpoint had on the clock.


def test_the_papers_configurations_and_tables_keep_their_names(answers):
    """A resumed grid lists its points anew, and would train a renamed one again."""
    for given, classes, then in answers["papers"]["ids"]:
        assert config_id(complete(given, classes)) == then, given
    data = open_dataset("data")
    for preset, then in answers["papers"]["outs"].items():
        assert Path(default_out(load_spec(preset, {}), data)).name == then, preset
