"""The search that a user gets by giving only data: its closed form, its winner, and its end."""

import time
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import cbmtune
from cbmtune.cbm.evaluation.metrics import Measured
from cbmtune.cbm.saved.model import Model
from cbmtune.cbm.variants.gated import GatedTarget
from cbmtune.datasets.dataset import open_dataset
from cbmtune.tuning.outputs.status_text import describe_run
from cbmtune.tuning.state.leaderboard import read_leaderboard
from cbmtune.tuning.state.run import read_run
from cbmtune.tuning.worker import validation


@pytest.fixture
def lesions(tmp_path):
    """Two noisy findings, and a label that follows them and also a tint that no finding records."""
    random, lines = np.random.default_rng(0), ["id,label,left,right"]
    for number in range(150):
        left, right, tint = random.integers(2, size=3)
        pixels = random.normal(100, 30, (8, 8, 3))
        pixels[:, :4] += 15 * left
        pixels[:, 4:] += 15 * right
        pixels[..., 0] += 40 * tint
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(tmp_path / f"{number}.png")
        label = 3 * left + 2 * right + 2 * tint + random.logistic() > 3.5
        lines.append(f"{number},{int(label)},{left},{right}")
    (tmp_path / "table.csv").write_text("\n".join(lines))
    options = {"id": "id", "label": "label", "concepts": ["left", "right"], "size": 8}
    out = tmp_path / "data"
    return cbmtune.import_data(tmp_path / "table.csv", out=out, images="{id}.png", **options).uri


@pytest.fixture
def search(local, lesions, monkeypatch):
    monkeypatch.setattr("cbmtune.tuning.spec.defaults._SUBJECT_EPOCHS", 1)  # The fewest epochs

    def run(**spec):
        local.tasks.clear()
        return cbmtune.sweep(data=lesions, out=local.out, folds=3, precision="float32", **spec)

    return run


def test_the_closed_form_goes_first_and_sampling_ends_by_itself(search, local, lesions, tmp_path):
    found = search()
    assert {request.config.model for request in local.tasks[0].requests} == {"ridge"}
    assert {"ridge", "mvcbm", "coop"} <= {row["model"] for row in found.leaderboard}
    assert 17 <= len(found.leaderboard) < 50
    assert all(row["leakage"] for row in found.leaderboard if row["rank"])
    assert (search().leaderboard, local.tasks) == (found.leaderboard, [])
    assert len(search(trials=55).leaderboard) == 55 + 3 + 2

    cbmtune.train(local.out, tmp_path / "model")
    model, data = Model.load(str(tmp_path / "model")), open_dataset(lesions)
    corrected = model.encode(data.pixels(8), data.offsets).predict(data.concepts).classes
    reference = LogisticRegression().fit(data.concepts, data.labels).predict_proba(data.concepts)
    assert log_loss(data.labels, corrected) < log_loss(data.labels, reference) + 0.02


@pytest.mark.parametrize(("slow", "cut_short"), [("assist", False), ("execute", True)])
def test_a_time_limit_leaves_room_for_heads_and_finalists(
    search, local, monkeypatch, slow, cut_short
):
    """Half of the hour goes on the features, or else on the closed form."""
    clock = SimpleNamespace(ahead=0, monotonic=lambda: time.monotonic() + clock.ahead)
    monkeypatch.setattr("cbmtune.tuning.search.scheduler.time", clock)
    work = getattr(local, slow)

    def slowly(task):
        clock.ahead = 1800
        return work(task)

    setattr(local, slow, slowly)
    search(hours=1, trials=40, finalists=1)
    roles = [each.proposal.role for each in read_leaderboard(read_run(local.out)).all.values()]
    assert roles.count("finalist") == 1
    assert (roles.count("paper") + roles.count("sampled") < 40) == cut_short


@pytest.fixture
def dictate(monkeypatch):
    """Sets a measure to one value for the closed form, and to another for trained heads."""

    def set_measure(name, ridge, trained):
        def dictated(bottleneck, *arguments):
            value = ridge if isinstance(bottleneck.head, GatedTarget) else trained
            return Measured(np.float64(value), measure(bottleneck, *arguments).influence)

        measure = getattr(validation, name)
        monkeypatch.setattr(validation, name, dictated)

    return set_measure


def test_a_closed_form_that_leaks_less_wins_and_has_no_paper(search, dictate):
    dictate("leakage", ridge=0, trained=10)
    summary = search(trials=2).summary
    assert (summary.best["model"], summary.paper) == ("ridge", None)


def test_a_configuration_that_is_poor_when_corrected_cannot_win(search, local, dictate):
    dictate("leakage", ridge=0, trained=10)
    dictate("correction_gap", ridge=1, trained=0)
    said = describe_run(search(trials=2))
    assert "above 3 configurations with a higher objective but poor corrected answers" in said
    ranked = [each for each in read_leaderboard(read_run(local.out)).ranked() if each.ranks]
    assert [each.fails_corrections for each in ranked] == [False] * 2 + [True] * 3


def test_a_small_budget_goes_at_most_half_on_the_papers_settings(search, local):
    search(trials=4)
    roles = [each.proposal.role for each in read_leaderboard(read_run(local.out)).all.values()]
    assert (roles.count("paper"), roles.count("sampled")) == (2, 2)


def test_another_metric_rescores_the_rule_without_training(search, local):
    before = {row["id"]: row for row in search(trials=2).leaderboard}
    after = search(trials=2, metric="log_loss").leaderboard
    assert local.tasks == []
    for row in (row for row in after if row["rank"]):
        if row["epochs"] == before[row["id"]]["epochs"]:
            assert row["correction_gap"] == before[row["id"]]["correction_gap"]
        most = (
            -float(row["log_loss"]) + float(row["concept_auroc"]) / 4 - float(row["leakage"]) / 10
        )
        margin = most - float(row["objective"])
        assert margin == pytest.approx(0, abs=1e-4) if row["cross_fit"] else margin > 1e-4
