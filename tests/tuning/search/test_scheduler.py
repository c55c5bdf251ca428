"""Whole sweeps, through the ledger and the run's files."""

import json
import shutil
import threading
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import cbmtune
from cbmtune.cbm.evaluation.scoring import Scorer
from cbmtune.cbm.training.stack import Stack
from cbmtune.cluster.errors import UserError
from cbmtune.cluster.runtime.connect import Cluster
from cbmtune.tuning.outputs import corrected_scores, publisher
from cbmtune.tuning.search.tasks import Outcome, TrialResources
from cbmtune.tuning.state import artifacts
from cbmtune.tuning.state.leaderboard import read_leaderboard
from cbmtune.tuning.state.ledger import Ledger, pack, unpack
from cbmtune.tuning.state.run import read_run
from cbmtune.tuning.worker.run_task import run_task

PAPER = {"model": "mvcbm", "standardise": False, "dropout": 0, "class_weights": True}
PAPER |= {"target_layers": 6}
SEQUENTIAL = {"model": "mvcbm", "training": "sequential", "concept_lr": 1e-2}


def scores(found):
    return {row["id"]: float(row["objective"]) for row in found.leaderboard}


def statuses(found):
    return [row["status"] for row in sorted(found.leaderboard, key=lambda row: int(row["number"]))]


def test_raw_is_the_fold_mean_of_the_predictions(local):
    found = local({"model": "coop"}, trials=5)
    table = pq.read_table(local.out / "predictions.parquet").to_pandas()
    each = [roc_auc_score(f.label == "positive", f.p_positive) for _, f in table.groupby("fold")]
    summary = json.loads((local.out / "summary.json").read_text())
    assert summary["raw"] == pytest.approx(np.mean(each), abs=1e-9)
    assert float(found.leaderboard[0]["auroc_sd"]) == pytest.approx(np.std(each, ddof=1))
    assert summary["interval"][0] < summary["corrected"] < summary["interval"][1]
    assert summary["best"] == cbmtune.best(local.out).settings
    assert list(scores(found).values()) == sorted(scores(found).values(), reverse=True)

    boards = sorted((local.out / "tensorboard").glob("0*"))
    assert len(boards) == 5
    [winner] = [EventAccumulator(str(b)).Reload() for b in boards if summary["best_id"] in b.name]
    assert [event.step for event in winner.Scalars("training/loss")] == [1, 2, 3, 4]
    assert winner.Scalars("best/auroc")[0].value == pytest.approx(summary["raw"])

    leaders = read_leaderboard(read_run(local.out)).leaders
    wanted = {artifacts.weights_name(key, s.epoch) for s in leaders for key in s.keys}
    assert {f"leaders/{path.name}" for path in (local.out / "leaders").iterdir()} == wanted


def test_the_epoch_is_chosen_on_the_fold_mean(local):
    local({"epochs": [10, 20, 30, 40], "lr": 0.05}, sampler="grid")
    [standing] = read_leaderboard(read_run(local.out)).leaders
    curves = np.array([fit.objective for fit in standing.fits])
    assert cbmtune.best(local.out).settings["epochs"] == 10 * (1 + curves.mean(0).argmax())
    assert standing.objective == pytest.approx(curves.mean(0).max())


def test_no_group_is_on_both_sides_and_the_test_split_is_not_read(local, make_data, tmp_path):
    data = make_data(test=0.25)
    manifest = json.loads((tmp_path / "data/manifest.json").read_text())
    [sealed] = [split for split in manifest["splits"] if split["name"] == "test"]
    shutil.copytree(data, tmp_path / "whole")
    for part in (sealed["index"], *(shard["part"] for shard in sealed["shards"])):
        (tmp_path / "data" / part["name"]).unlink()
    local(data=data, trials=1)
    table = pq.read_table(local.out / "predictions.parquet").to_pandas()
    assert len(table) == 36
    assert table.groupby("group").fold.nunique().max() == 1
    assert table.groupby("group").size().min() == 2

    cbmtune.train(local.out, tmp_path / "model", epochs=30)
    held_out = cbmtune.evaluate(tmp_path / "model", tmp_path / "whole")
    assert (held_out.subjects, held_out.seen) == (12, 0)
    assert held_out.scores["auroc"].value > 0.9
    assert cbmtune.evaluate(tmp_path / "model", tmp_path / "whole", "all").seen == 36


def test_each_variant_starts_from_its_paper_where_the_space_allows(local):
    found = local({"concept_epochs": 2, "alpha": {"log": [0.5, 2]}}, trials=6)
    latest_first = sorted(found.leaderboard, key=lambda row: -int(row["number"]))
    rows = {row["variant"]: row for row in latest_first}
    assert float(rows["mvcbm-joint-mean"]["alpha"]) == 1
    assert float(rows["mvcbm-sequential-mean"]["concept_lr"]) == 1e-4
    assert [float(rows["coop-mean"][name]) for name in ("beta", "gamma", "lambda")] == [
        0.01,
        0.01,
        0.05,
    ]
    assert 0.5 <= float(rows["coop-mean"]["alpha"]) <= 2


def test_a_finite_space_is_tried_once_and_the_search_ends(local):
    found = local(PAPER | {"training": "joint", "alpha": [1, 2, 3], "epochs": 1}, trials=10)
    assert sorted(row["alpha"] for row in found.leaderboard) == ["1.0", "2.0", "3.0"]
    assert found.summary.state == "finished"


@pytest.mark.parametrize("finetune", ["none", "all"])
def test_a_shared_concept_stage_gives_exactly_what_its_own_would(local, tmp_path, finetune):
    space, spec = (
        SEQUENTIAL | {"finetune": finetune},
        {"sampler": "grid", "resources": {"stack": 1}},
    )
    shared = local(space | {"concept_epochs": [1, 2], "lr": [1e-3, 1e-2]}, **spec)
    assert (len(local.fits("concepts")), len(local.fits("target"))) == (3, 12)
    alone = local(space | {"concept_epochs": 1}, **spec, out=str(tmp_path / "alone"))
    assert scores(alone).items() <= scores(shared).items()


def test_independent_and_sequential_training_share_their_concept_stage(local):
    local(
        SEQUENTIAL | {"training": ["independent", "sequential"], "concept_epochs": 1},
        sampler="grid",
    )
    assert (len(local.fits("concepts")), len(local.fits("target"))) == (3, 6)


def test_tpe_tries_several_targets_on_each_concept_stage(local):
    rates = {"log": [1e-3, 1e-2]}
    local(
        PAPER | SEQUENTIAL | {"concept_lr": rates, "lr": rates, "concept_epochs": [1, 2]}, trials=6
    )
    assert (len(local.fits("concepts")), len(local.fits("target"))) == (2 * 3, 6 * 3)


def test_resuming_repeats_nothing_and_may_add_trials(local):
    first = local({"model": "coop"}, trials=3)
    done = set(local.fits("joint"))
    assert local({"model": "coop"}, trials=3).summary.corrected == first.summary.corrected
    assert not local.tasks
    more = local({"model": "coop"}, trials=5)
    assert len(local.fits("joint")) == 6
    assert done.isdisjoint(local.fits("joint"))
    assert scores(first).items() <= scores(more).items()
    with pytest.raises(UserError, match="other data or folds: seed was 0 and is now 1"):
        local({"model": "mvcbm"}, seed=1)


def test_a_folder_of_other_files_is_not_used(local):
    (local.out / "leaders").mkdir(parents=True)
    (local.out / "leaders/mine.txt").write_text("precious")
    with pytest.raises(UserError, match="holds other files"):
        local(trials=1)


def test_a_damaged_entry_is_named_and_redone(local, caplog):
    first = local({"alpha": [1, 2]}, sampler="grid")
    cut, flipped = sorted((local.out / "ledger/fits").iterdir())[:2]
    cut.write_bytes(cut.read_bytes()[:-40])
    flipped.write_bytes(flipped.read_bytes()[:3000] + b"oops" + flipped.read_bytes()[3004:])
    again = local({"alpha": [1, 2]}, sampler="grid")
    assert sorted(local.fits("joint")) == [cut.stem, flipped.stem]
    assert cut.name in caplog.text
    assert scores(again) == pytest.approx(scores(first), abs=1e-3)


@pytest.mark.parametrize("finetune", ["none", "all"])
def test_a_fit_that_runs_out_of_time_goes_on_from_its_checkpoint(local, tmp_path, finetune):
    space = {"finetune": finetune, "epochs": [1, 2], "batch": 256}
    whole = local(space, sampler="grid", out=str(tmp_path / "whole"))
    local.execute = lambda task: run_task(replace(task, seconds_left=0))
    assert scores(local(space, sampler="grid")) == scores(whole)
    assert len(local.tasks) == 4 * (3 if finetune == "all" else 1)
    assert not list((local.out / "checkpoints").iterdir())


def test_a_time_limit_leaves_a_run_that_resumes(local):
    with pytest.raises(UserError, match="No configuration was complete"):
        local(sampler="grid", hours=1e-9)
    assert cbmtune.status(local.out).summary.state == "out of time"
    assert statuses(local(sampler="grid")) == ["complete"]


def test_a_failed_fold_fails_its_configuration(local, monkeypatch):
    """The failure hits the configuration that would win, after two good folds."""
    measure = Scorer.measure

    def faulty(self, fold, *rest):
        if fold == 2 and local.tasks[-1].requests[0].config.lr == 1e-2:
            raise RuntimeError("bad\nfold")
        return measure(self, fold, *rest)

    space = {"finetune": "last", "lr": [1e-6, 1e-2]}
    with monkeypatch.context() as patch:
        patch.setattr(Scorer, "measure", faulty)
        found = local(space, sampler="grid")
    failed = found.leaderboard[-1]
    assert (failed["status"], failed["folds"], failed["rank"], failed["auroc"]) == (
        "failed",
        "2",
        "",
        "",
    )
    assert failed["cause"] == "fold 2: RuntimeError: bad fold"
    assert found.summary.best["lr"] == 1e-6
    assert local(space, sampler="grid").summary.best["lr"] == 1e-2
    assert len(local.fits("joint")) == 1


def test_divergence_fails_one_configuration_and_not_its_stack(local):
    found = local(
        {"lr": [1e30, *np.linspace(1e-3, 1e-2, 15).tolist()]},
        sampler="grid",
        resources={"stack": 4},
    )
    assert statuses(found) == ["failed"] + ["complete"] * 15
    assert "diverged" in found.leaderboard[-1]["cause"]
    assert len(local.tasks) == 4


def test_an_exception_fails_one_configuration_and_not_its_stack(local, monkeypatch):
    steps = Stack.steps

    def faulty(self):
        if any(member.config.lr == 2e-3 for member in self.members):
            raise RuntimeError("bad rate")
        return steps(self)

    monkeypatch.setattr(Stack, "steps", faulty)
    found = local({"lr": [1e-3, 2e-3, 3e-3]}, sampler="grid", resources={"stack": 3, "slots": 1})
    assert len(local.tasks[0].requests) == 9
    assert statuses(found) == ["complete", "failed", "complete"]
    assert found.leaderboard[-1]["cause"] == "fold 0: RuntimeError: bad rate"


@pytest.mark.parametrize("finetune", ["none", "all"])
def test_a_concept_stage_keeps_its_weights_for_more_trials_and_no_logits(
    local, make_data, finetune
):
    data = make_data()
    space = PAPER | SEQUENTIAL | {"finetune": finetune, "concept_epochs": [1, 2]}
    local(space, data=data, trials=1)
    local(space, data=data, trials=2)
    assert (len(local.fits("concepts")), len(local.fits("target"))) == (0, 3)
    run = read_run(local.out)
    for leader in read_leaderboard(run).leaders:
        assert not artifacts.missing(run, artifacts.weight_files(leader))
        assert Ledger(run.store).arrays(leader.concept_keys[0], bool) == {}
    assert not list(local.out.glob("leaders/*.npz"))


def test_a_winner_that_lost_its_weights_gets_them_back_on_resuming(local, tmp_path):
    space = SEQUENTIAL | {"concept_epochs": 2, "lr": [1e-3, 1e-2]}
    first = local(space, sampler="grid")
    shutil.rmtree(local.out / "leaders")
    assert scores(local(space, sampler="grid")) == pytest.approx(scores(first), abs=1e-4)
    assert (len(local.fits("concepts")), len(local.fits("target"))) == (3, 3)
    assert (local.out / "interventions.json").exists()
    cbmtune.train(local.out, tmp_path / "model", ensemble=True)


def test_a_winner_that_trains_again_for_its_weights_is_never_pruned(local, monkeypatch):
    spec = {"sampler": "grid", "prune": True, "resources": {"slots": 1, "cpus": 1}}
    space = {"model": "coop", "lr": [1e-5, 1e-2], "epochs": 3}
    winner = local(space, **spec).summary.best_id
    shutil.rmtree(local.out / "leaders")
    monkeypatch.setattr("cbmtune.tuning.search.pruners.Racing.trails", lambda *_: True)
    assert local(space, **spec).summary.best_id == winner


def test_proposals_stored_without_a_role_get_the_same_one(local, make_data):
    local({"epochs": 2, "concept_epochs": 1}, data=make_data(), trials=6, finalists=1)
    run = read_run(local.out)
    recorded = [result.proposal for result in read_leaderboard(run).all.values()]
    assert {proposal.role for proposal in recorded} == {"paper", "sampled", "finalist", "reference"}
    for proposal in recorded:
        record = proposal.model_dump_json(by_alias=True, exclude={"role"})
        run.store.write(f"ledger/configurations/{proposal.id}.npz", pack(record, {}))
    derived = [result.proposal.role for result in read_leaderboard(run).all.values()]
    assert derived == [proposal.role for proposal in recorded]


def test_tasks_are_handed_out_while_results_are_published(local, monkeypatch):
    trained, publish = threading.Event(), publisher.Publisher.publish

    def slow(self, *arguments):
        assert trained.wait(60)
        publish(self, *arguments)

    monkeypatch.setattr(publisher.Publisher, "publish", slow)
    local.execute = lambda task: (run_task(task), trained.set())[0]
    assert statuses(local(sampler="grid")) == ["complete"]


def test_the_sweep_stops_when_the_first_five_all_fail(local):
    with pytest.raises(UserError, match=r"first 5 configurations all failed, in fold 0: diverged"):
        local({"model": "coop", "lr": 1e30}, trials=1000)
    assert cbmtune.status(local.out).summary.counts["failed"] < 100


def test_out_of_memory_retries_with_a_larger_share_and_the_same_batch(local):
    local.cluster = Cluster(cpus=2, gpus=1, nodes=1, private=True)

    def execute(task):
        fits = task.resources.gpus >= 0.5 and task.requests[0].config.batch == 128
        return (
            run_task(replace(task, resources=TrialResources()))
            if fits
            else Outcome(out_of_memory=True)
        )

    local.execute = execute
    space = {"batch": [128, 256], "finetune": "last", "epochs": 1}
    found = local(space, folds=2, sampler="grid", resources={"gpus": 0.25, "slots": 1})
    tried = [(task.requests[0].config.batch, task.resources.gpus) for task in local.tasks]
    assert tried == [(128, 0.25), (128, 0.5), (128, 0.5), (256, 0.25), (256, 0.5), (256, 1)]
    assert statuses(found) == ["complete", "failed"]
    assert "out of memory" in found.leaderboard[-1]["cause"]


@pytest.mark.parametrize("finetune", ["none", "last"], ids=["halving", "racing"])
def test_pruning_stops_the_hopeless_and_they_never_rank(local, tmp_path, monkeypatch, finetune):
    space = {"finetune": finetune, "epochs": [7, 8], "lr": [1e-7, 1e-2, 1e-3, 1e-6, 2e-6]}
    space |= {"target_layers": "none", "batch": 32}  # So that the best rate leads on every fold.
    whole = local(space, sampler="grid", out=str(tmp_path / "whole"))
    offered, correct = [], corrected_scores.corrected_score

    def spy(folds, *rest):
        offered[:] = folds
        return correct(offered, *rest)

    monkeypatch.setattr(corrected_scores, "corrected_score", spy)
    found = local(space, sampler="grid", prune=True, resources={"slots": 1, "cpus": 1})
    assert statuses(found) == ["complete", "complete", "pruned", "pruned", "pruned"]
    assert [row["rank"] for row in found.leaderboard] == ["1", "2", "", "", ""]
    assert found.summary.raw == whole.summary.raw
    fits = read_leaderboard(read_run(local.out)).fits.values()
    assert sum(len(fit.losses) for fit in fits) <= (2 * 3 + 3) * 8
    assert [np.isfinite(fold.metric).sum() for fold in offered] == (
        [7, 7, 7] if finetune == "none" else [10, 4, 4]
    )
    local(space, sampler="grid", prune=True)
    assert not local.tasks


def test_at_a_single_epoch_count_folds_race_in_stacks_and_no_fit_is_cut_short(local, tmp_path):
    space = {"model": "coop", "alpha": 1, "epochs": 16, "lr": [3e-3, 1e-7, 1e-6, 1e-2]}
    whole = local(space, sampler="grid", out=str(tmp_path / "whole"))
    found = local(space, sampler="grid", prune=True, resources={"slots": 1, "cpus": 1, "stack": 3})
    assert found.summary.raw == pytest.approx(whole.summary.raw, abs=1e-3)
    assert [row["folds"] for row in found.leaderboard] == ["3", "3", "1", "1"]
    assert {len(fit.losses) for fit in read_leaderboard(read_run(local.out)).fits.values()} == {16}
    assert [request.fold for request in local.tasks[0].requests] == [0, 0, 0, 1, 2]


def test_with_many_classes_only_the_leaders_keep_predictions(local, make_data):
    data = make_data(classes=[f"c{number}" for number in range(70)], each=6)
    found = local({"lr": [1e-2, 2e-2, 3e-2, 1e-6]}, data=data, sampler="grid")
    store = read_run(local.out).store
    for name in store.list("ledger/fits"):
        assert all(array.ndim == 1 for array in unpack(store, name)[1].values())
    assert len([name for name in store.list("leaders") if name.endswith(".npz")]) == 3 * 3
    table = pq.read_table(local.out / "predictions.parquet").to_pandas()
    classes = [name[2:] for name in table if name.startswith("p_")]
    each = [
        np.mean([roc_auc_score(f.label == c, f[f"p_{c}"]) for c in classes])
        for _, f in table.groupby("fold")
    ]
    assert found.summary.raw == pytest.approx(np.mean(each))


def test_a_metric_that_a_fold_cannot_give_is_refused(local, make_data):
    with pytest.raises(UserError, match="auroc is undefined on fold 0"):
        local(data=make_data(fold="site"), folds=None)


def test_a_run_of_a_newer_format_is_refused_by_name(local):
    local(trials=1)
    document = json.loads((local.out / "run.json").read_text())
    (local.out / "run.json").write_text(json.dumps(document | {"format": 7}))
    with pytest.raises(UserError, match="format 7"):
        local(trials=1)
