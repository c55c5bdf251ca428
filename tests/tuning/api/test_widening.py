"""A run that goes on under another spec, and one that starts from another run."""

import json
from dataclasses import replace

import pytest
from PIL import Image

import cbmtune
from cbmtune.cluster.errors import UserError
from cbmtune.tuning.api import widening
from cbmtune.tuning.outputs import corrected_scores
from cbmtune.tuning.outputs.status_text import describe_run
from cbmtune.tuning.search import optuna_sampler
from cbmtune.tuning.search.tasks import Outcome
from cbmtune.tuning.state import artifacts
from cbmtune.tuning.state.leaderboard import read_leaderboard
from cbmtune.tuning.state.run import read_run
from cbmtune.tuning.worker.run_task import run_task

COOP = {"model": "coop"}
RATES = COOP | {"lr": [1e-3, 1e-2]}
GRID = {"sampler": "grid"}
SEQUENTIAL = {"model": "mvcbm", "training": "sequential", "concept_lr": 1e-2}


@pytest.fixture
def sweep(local, make_data):
    data = make_data()
    return lambda space=(), **spec: local(space, **{"data": data} | spec)


def column(found, name="objective"):
    return {row["id"]: row[name] for row in found.leaderboard}


def results(out):
    return list(read_leaderboard(read_run(out)).all.values())


def test_a_wider_space_adds_trials_and_the_score_counts_all(sweep, local, monkeypatch):
    first = sweep(COOP, trials=3)
    done, offered, told = set(local.fits("joint")), [], []
    correct, start = corrected_scores.corrected_score, optuna_sampler.OptunaSampler.__init__

    def spy(folds, *rest):
        offered[:] = folds
        return correct(offered, *rest)

    def watch(self, leaderboard):
        start(self, leaderboard)
        told.append([trial.value for trial in self.study.trials])

    monkeypatch.setattr(corrected_scores, "corrected_score", spy)
    monkeypatch.setattr(optuna_sampler.OptunaSampler, "__init__", watch)
    wider = {"model": ["coop", "cem"], "lr": {"log": [1e-3, 1e-1]}}
    second = sweep(wider, trials=4)
    assert len(local.fits("joint")) == 4 * 3 and done.isdisjoint(local.fits("joint"))
    assert column(first).items() < column(second).items()
    assert "cem" in column(second, "model").values()
    assert len(offered[0].metric) == 7 * 2
    sampled = [s.objective for s in results(local.out)[1:3]]  # The paper's lies outside the space.
    assert told[0] == sampled

    for space, trials in ((COOP, 3), (wider, 4)):  # A script of both commands, run again.
        assert column(sweep(space, trials=trials)) == column(second)
        assert not local.tasks
    assert "cem" in (local.out / "report.html").read_text()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"folds": 2}, "folds was 3 and is now 2"),
        ({"repeats": 2}, "repeats was 1"),
        ({"data": "builtin:digits"}, "data was"),
        ({"shift": {"concept_share": 0.5}}, "shift was"),
        ({"first": [{"model": "mvcbm", "beta": 1}]}, "sets beta for mvcbm-joint-mean"),
        ({"first": [{"lr": [1, 2]}]}, "one value"),
        ({"first": [{"silhouette": True}]}, "needs masks"),
        ({"from": "nowhere"}, "holds no run"),
    ],
)
def test_a_command_that_is_refused_changes_nothing(sweep, local, change, message):
    sweep(COOP, **GRID)
    before = (local.out / "run.json").read_text()
    with pytest.raises(UserError, match=message):
        sweep(RATES, **GRID | change)
    assert (local.out / "run.json").read_text() == before


@pytest.mark.parametrize(
    ("space", "change"),
    [
        (RATES, {"epochs": [3, 6]}),
        (RATES, {"epochs": 2}),
        (RATES, {"size": 4}),
        (SEQUENTIAL | {"concept_epochs": 1}, {"concept_epochs": [1, 3]}),
    ],
)
def test_a_changed_grid_gives_its_own_scores_and_keeps_the_old(sweep, tmp_path, space, change):
    def scores(out):
        return {(str(s.settings), s.listed): round(s.objective, 5) for s in results(out)}

    sweep(space, **GRID)
    before = scores(tmp_path / "run")
    sweep(space | change, **GRID)
    sweep(space | change, **GRID, out=str(tmp_path / "alone"))
    assert scores(tmp_path / "run") == before | scores(tmp_path / "alone")


def test_the_leaders_are_tried_first_at_other_epoch_counts(sweep, local):
    sweep(COOP, trials=4)
    leaders = [s.config for s in read_leaderboard(read_run(local.out)).leaders if s.proposal.number]
    sweep(COOP | {"epochs": 8}, trials=1)
    *longer, last = results(local.out)[4:]
    assert [s.config for s in longer] == [c.model_copy(update={"epochs": 8}) for c in leaders]
    assert {s.epoch for s in (*longer, last)} == {8}


@pytest.mark.parametrize(
    ("change", "wide", "trains"),
    [
        ({"metric": "log_loss", "concept_weight": 1}, False, False),
        ({"metric": "log_loss"}, True, True),
        ({"interventions": True}, False, True),
        ({"precision": "bfloat16"}, False, True),
    ],
)
def test_another_score_is_that_of_a_new_run(sweep, local, monkeypatch, change, wide, trains):
    monkeypatch.setattr(artifacts, "is_wide", lambda _: wide)
    first = sweep(RATES, **GRID)
    sweep(COOP | {"lr": 3e-3}, **GRID)
    changed = sweep(COOP | {"lr": 3e-3}, **GRID, **change)
    # The winner trains again for its weights, if the new score prefers another epoch count.
    assert len(local.fits("joint")) in ((9,) if trains else (0, 3))
    fresh = sweep(COOP | {"lr": [1e-3, 1e-2, 3e-3]}, **GRID, **change, out=f"{local.out}-fresh")
    for name in ("objective", "intervention_area"):
        ours, theirs = (
            {id_: float(cell or -1) for id_, cell in column(each, name).items()}
            for each in (changed, fresh)
        )
        assert ours == pytest.approx(theirs, abs=1e-4)
    assert changed.summary.interval == pytest.approx(fresh.summary.interval, abs=1e-3)
    assert column(first).items() < column(sweep(RATES, **GRID)).items()
    assert not local.tasks


def test_unfinished_work_outside_the_new_space_waits_for_its_own_command(sweep, local):
    large = COOP | {"lr": [1e-3, 2e-3, 3e-3], "finetune": "last"}

    def execute(task):
        if len(local.tasks) > 4:
            raise KeyboardInterrupt
        return Outcome(error="broken") if len(local.tasks) == 1 else run_task(task)

    local.execute = execute
    with pytest.raises(KeyboardInterrupt):
        sweep(large, **GRID)
    local.execute = run_task
    found = sweep(COOP, **GRID)
    assert len(local.fits("joint")) == 3 and found.summary.state == "finished"
    assert sorted(column(found, "status").values()) == ["complete", "failed", "pruned"]
    assert list(column(sweep(large, **GRID), "status").values()) == ["complete"] * 4


def test_a_search_that_failed_whole_goes_on_once_it_is_mended(sweep):
    with pytest.raises(UserError, match="first 5 configurations all failed"):
        sweep(COOP | {"lr": 1e30}, trials=50)
    assert sweep(COOP, trials=2).summary.counts["complete"] == 2


@pytest.mark.parametrize("epochs", [[7, 8], 8], ids=["halving", "racing"])
def test_without_pruning_the_pruned_are_completed(local, epochs):
    space = COOP | {"lr": [1e-2, 1e-7], "epochs": epochs}
    assert local(space, **GRID, prune=True, resources={"slots": 1}).summary.counts["pruned"] == 1
    assert local(space, **GRID).summary.counts["complete"] == 2


def test_a_nested_run_widens_its_inner_searches(sweep, local):
    sweep(COOP, **GRID, nested=True)
    widened = sweep(RATES, **GRID, nested=True).summary.nested
    assert len(results(local.out / "nested/0")) == 2
    fresh = sweep(RATES, **GRID, nested=True, out=f"{local.out}-fresh").summary.nested
    assert widened.folds == pytest.approx(fresh.folds)


def test_named_configurations_go_first_once_and_on_top(sweep, local):
    first = [{"model": "cem", "lr": 0.5}, {"alpha": 7, "epochs": 3}]
    sweep(COOP, trials=2, first=first, prune=True)
    cem, coop, *others = results(local.out)
    assert (cem.config.model, cem.config.lr, cem.config.batch) == ("cem", 0.5, 128)
    assert (coop.config.model, coop.config.alpha, coop.listed) == ("coop", 7, (3,))
    assert (cem.status, coop.status, len(others)) == ("complete", "complete", 2)
    sweep(COOP, trials=2, first=[*first, {"alpha": 8}], prune=True)
    assert len(local.fits("joint")) == 3


@pytest.mark.parametrize(
    ("models", "added"),
    [
        ("cem", {"standard", "true-concepts"}),
        ("pcbm", {"standard", "true-concepts"}),
        (["coop", "standard"], {"true-concepts"}),
        ("mvbm", set()),
    ],
)
def test_references_follow_the_models_that_the_user_names(sweep, local, models, added):
    sweep({"model": models}, trials=2, references=True)
    references = [s for s in results(local.out) if s.proposal.role == "reference"]
    assert {s.config.model for s in references} == added
    assert all(s.status == "complete" and s.config.lr < 0.1 for s in references)
    sweep({"model": models, "size": 4}, trials=1, references=True)
    sweep({"model": models, "size": 4}, trials=1, references=True)
    assert not local.tasks


def test_a_trial_that_was_a_reference_before_is_counted(sweep, local):
    sweep({"model": "pcbm"}, trials=1, references=True)
    [box] = (s.config.settings() for s in results(local.out) if s.config.model == "standard")
    for trains in (3, 0):
        sweep(box | {"epochs": [2, 4], "weight_decay": [0, 0.1]}, trials=2)
        assert len(local.fits("joint")) == trains


def test_a_table_of_rows_follows_a_search_and_may_lose_to_it(sweep, tmp_path):
    sweep(COOP | {"epochs": 12}, trials=1)
    found = sweep(COOP | {"lr": 1e-9}, **GRID, rows={"Slow": {}})
    assert "The winner is coop-mean" in (text := describe_run(found)) and "Slow" in text
    cbmtune.report(found.out, study=tmp_path / "study.log")
    assert "Slow" in (tmp_path / "study.log").read_text()


def test_code_that_only_a_stored_search_names_is_not_run(sweep, local):
    sweep(COOP, **GRID)
    sweep(RATES, **GRID)
    document = json.loads((local.out / "run.json").read_text())
    document["other_searches"]["0"]["spec"]["space"]["encoder"] = "theirs:encoder"
    document["encoders"]["tiny"]["architecture"] = "theirs:encoder"
    (local.out / "run.json").write_text(json.dumps(document))
    with pytest.raises(UserError, match="names the code 'theirs:encoder'"):
        sweep(RATES, **GRID)


def test_a_winner_keeps_its_scores_if_it_cannot_train_again_for_its_weights(sweep, local):
    first = sweep(RATES, **GRID)
    for path in (local.out / "leaders").iterdir():
        path.unlink()
    local.execute = lambda task: Outcome(error="broken")
    assert column(sweep(RATES, **GRID)) == column(first)
    assert local.tasks


def test_data_without_masks_starts_from_a_run_that_read_them(local, make_data, tmp_path):
    for number in range(48):
        Image.new("L", (8, 8), 255).save(tmp_path / f"mask={number}.png")
    masked, earlier = (
        make_data("masked", mask="mask{visit}.png", cut=False),
        str(tmp_path / "earlier"),
    )
    local(COOP | {"silhouette": True, "alpha": 7}, data=masked, out=earlier, **GRID)
    local(COOP, data=make_data(), trials=1, from_=earlier)
    first = results(local.out)[0]
    assert (first.status, first.config.alpha, first.config.silhouette) == ("complete", 7, False)


def test_a_run_starts_from_the_best_of_another(local, make_data, tmp_path):
    before = make_data("before", each=24)
    local({"model": "coop", "size": 4}, data=before, trials=7, out=str(tmp_path / "earlier"))
    best = [s.config for s in read_leaderboard(read_run(tmp_path / "earlier")).ranked()[:5]]
    grown = make_data("grown", each=30)
    found = local(COOP | {"epochs": 3}, data=grown, trials=2, from_=str(tmp_path / "earlier"))
    own = results(local.out)
    assert [s.config for s in own[:5]] == [c.model_copy(update={"epochs": 3}) for c in best]
    assert len(own) == 7 and {s.config.size for s in own} == {4}
    assert found.summary.variants[0].tried == 2
    assert found.summary.shared_subjects == 48  # Six of them are copies in another brightness.
    assert "48 of these 60 subjects" in (local.out / "report.html").read_text()

    (tmp_path / "earlier/run.json").unlink()  # The new run has all that it needs of it.
    local(COOP | {"epochs": 3}, data=grown, trials=2, from_=str(tmp_path / "earlier"))
    assert not local.tasks


def test_another_time_limit_keeps_the_features_of_a_widened_run(sweep, local, monkeypatch):
    def sized_by_hours(spec, *arguments):
        found = guess_defaults(spec, *arguments)
        return replace(found, space=found.space | {"size": 4 if spec.hours else 6})

    guess_defaults = widening.guess_defaults
    monkeypatch.setattr(widening, "guess_defaults", sized_by_hours)
    sweep(COOP, trials=1, hours=1)
    sweep(RATES, trials=1)
    assert read_run(local.out).defaults["size"] == 8
