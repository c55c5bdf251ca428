from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import cbmtune
from cbmtune.cbm.gpu_probe import Gpu
from cbmtune.cluster.errors import UserError
from cbmtune.cluster.runtime.connect import Cluster
from cbmtune.datasets.dataset import BUILTIN, open_dataset
from cbmtune.tuning.spec.defaults import defaults_for
from cbmtune.tuning.spec.space import Space
from cbmtune.tuning.spec.sweep_spec import Spec
from cbmtune.tuning.state import artifacts
from cbmtune.tuning.state.leaderboard import read_leaderboard
from cbmtune.tuning.state.run import read_run
from cbmtune.tuning.worker import fit_loop


def photographs(subjects):
    digits = open_dataset(BUILTIN)
    return replace(
        digits,
        ids=np.arange(subjects).astype(str),
        offsets=np.arange(subjects + 1),
        preparation=digits.preparation.model_copy(update={"size": 512}),
    )


def test_features_cost_less_as_data_grows_unless_there_is_a_gpu():
    def features(subjects, gpus=False, **spec):
        space = defaults_for(Spec(**spec), photographs(subjects), 2, gpus, "float32").space
        assert not space.keys() & {"zoom", "mirror"}  # Either would hide a finding, or its side.
        return space["encoder"][:3], space["size"], "depths" in space

    sizes = [features(n)[:2] for n in (8000, 9000, 30_000, 200_000)]
    assert sizes == [("vit", 224), ("vit", 168), ("vit", 112), ("res", 96)]
    assert features(200_000, gpus=True) == ("vit", 224, True)
    assert features(200, space={"encoder": "resnet50"}) == ("res", 224, True)
    assert features(200, space={"finetune": "all"}) == ("res", 224, False)


@pytest.mark.parametrize(
    ("subjects", "hours", "precision", "size"),
    [
        (7200, 0.25, "bfloat16", 224),
        (7200, 0.25, "float32", 112),
        (7200, 1, "float32", 224),
        (2000, 0.001, "float32", 224),
        (9000, 100, "bfloat16", 168),
    ],
)
def test_features_leave_most_of_a_time_limit_to_the_search(subjects, hours, precision, size):
    space = defaults_for(Spec(hours=hours), photographs(subjects), 2, 0, precision).space
    assert space["size"] == size


@pytest.mark.parametrize(("subjects", "grid"), [(250, 16), (40_000, 9), (200_000, 4)])
def test_masks_without_a_cut_teach_a_focus_whose_cache_stays_within_10_gb(subjects, grid):
    masked = replace(photographs(subjects), has_masks=True)
    space = defaults_for(Spec(), masked, 2, 1, "float32").space
    assert (space["pooling"][0], space["focus_grid"], space["silhouette"]) == ("focus", grid, False)
    assert subjects * grid**2 * 1536 * 2 <= 1e10


def test_the_closed_form_goes_first_unless_it_would_ignore_what_the_user_set():
    def begins(**space):
        defaults = defaults_for(Spec(space=space), photographs(200), 2, 0, "float32")
        return Space(space, defaults.space, 2).begins_with_ridge

    assert begins()
    assert begins(encoder="resnet50", pooling=["even", "own"])
    assert not any((begins(model="coop"), begins(alpha=1), begins(finetune="all")))


def test_finalists_need_enough_subjects_and_a_gpu_or_a_time_limit():
    def finalists(subjects, gpus, **spec):
        return len(defaults_for(Spec(**spec), photographs(subjects), 2, gpus, "float32").finalists)

    assert finalists(5000, True) == finalists(5000, False, hours=1) == 2
    assert finalists(5000, False) == finalists(300, True) == finalists(5000, True, finalists=0) == 0


def test_finalists_that_must_answer_from_corrected_concepts_learn_from_true_ones():
    def changes(**space):
        spec = Spec(hours=1, space=space)
        finalists = defaults_for(spec, photographs(5000), 2, 0, "float32").finalists
        return {finalist.get("random_interventions") for finalist in finalists}

    assert changes() == changes(pooling="even") == {1.0}
    assert changes(model="coop") == {None}


@pytest.mark.parametrize(
    ("gpus", "precision", "size"),
    [(True, "float32", 224), (False, "bfloat16", 128), (False, "float32", 96)],
)
def test_finalists_read_larger_views_on_quicker_hardware(gpus, precision, size):
    finalists = defaults_for(Spec(hours=1), photographs(5000), 2, gpus, precision).finalists
    assert {finalist["size"] for finalist in finalists} == {size}


@pytest.mark.parametrize(("gpus", "folds", "count"), [(1, 5, 2), (4, 5, 2), (8, 5, 3), (8, 1, 8)])
def test_finalists_fill_the_gpus_that_would_idle(gpus, folds, count):
    assert (
        len(defaults_for(Spec(), photographs(5000), 64, gpus, "bfloat16", folds).finalists) == count
    )


def test_very_large_data_trains_for_fewer_epochs_with_the_papers_settings_too():
    spaces = [defaults_for(Spec(), photographs(n), 2, 0, "float32").space for n in (20_000, 10**5)]
    assert [space["epochs"]["range"] for space in spaces] == [[5, 40], [1, 8]]
    papers = [Space({}, space, 2).paper({"training": "sequential"}) for space in spaces]
    assert [(paper.concept_epochs, paper.epochs) for paper in papers] == [(20, 40), (2, 8)]


def test_folds_that_race_in_turn_on_one_gpu_divide_the_time(local):
    local.cluster, local.gpus = Cluster(16, 1, 1, True), [Gpu(name="large", bytes=80 * 2**30)]
    local.execute = local.assist
    local({"model": "coop", "epochs": 1}, trials=1, finalists=1, hours=1, prune=True)
    first = next(task for task in local.tasks if task.time_limited)
    assert first.resources.gpus == 0.25
    assert 3000 / 3 < first.turn_seconds < 3600 / 3


@pytest.mark.parametrize(("gpus", "folds_done"), [(1, [1, 1]), (4, [3, 3])])
def test_a_trailing_finalist_goes_on_only_on_gpus_that_would_idle(
    local, monkeypatch, gpus, folds_done
):
    local.cluster, local.execute = Cluster(4, gpus, 1, True), local.assist
    monkeypatch.setattr("cbmtune.tuning.search.pruners.Racing.trails", lambda *_: True)
    local({"model": "coop", "epochs": 1}, trials=1, finalists=2, prune=True)
    results = read_leaderboard(read_run(local.out)).all.values()
    assert sorted(len(each.fits) for each in results if each.finalist) == folds_done


def test_a_finalist_out_of_time_counts_and_then_goes_on(local, tmp_path, monkeypatch):
    space, spec = {"model": "coop", "epochs": 4, "batch": 256}, {"trials": 2, "finalists": 1}
    spec |= {"resources": {"cpus": 1}}
    local(space, **spec, out=str(tmp_path / "whole"))
    [whole] = (
        s for s in read_leaderboard(read_run(tmp_path / "whole")).leaders if s.config.average
    )
    end_epoch = fit_loop.FitLoop._end_epoch

    def hurried(self):
        if self.task.time_limited and self.stack.epoch == 2:
            self.deadline = 0
        end_epoch(self)

    with monkeypatch.context() as patch:
        patch.setattr(fit_loop.FitLoop, "_end_epoch", hurried)
        assert local(space, **spec).summary.state == "out of time"
    [stopped] = (s for s in read_leaderboard(read_run(local.out)).leaders if s.config.average)
    assert stopped.scored == (1, 2)
    assert all((local.out / name).exists() for name in artifacts.weight_names(stopped, 0))
    frozen = next(row for row in cbmtune.status(local.out).leaderboard if row["finetune"] == "none")
    assert stopped.config.alpha == float(frozen["alpha"])

    assert local(space, **spec).summary.state == "finished"
    assert len(local.tasks) == 3
    [resumed] = (s for s in read_leaderboard(read_run(local.out)).leaders if s.config.average)
    assert resumed.objectives(4) == pytest.approx(whole.objectives(4), abs=1e-6)
    assert not list((local.out / "checkpoints").iterdir())


@pytest.mark.parametrize("finetune", ["none", "last", "all"])
def test_raw_files_are_zoomed_and_outlined_as_the_data_was(local, make_data, tmp_path, finetune):
    for number in range(48):
        outline = np.zeros((8, 8), np.uint8)
        outline[1 : 3 + number % 5, 2:6] = 255
        Image.fromarray(outline).save(tmp_path / f"mask={number}.png")
    data = make_data(mask="mask{visit}.png", cut=False)
    space = {"zoom": 1.5, "silhouette": True, "mirror": True, "finetune": finetune}
    local(space, data=data, sampler="grid")
    model = cbmtune.train(local.out, tmp_path / "model")
    row = next(row for row in cbmtune.predict_data(model, data) if row["id"] == "=7")

    def answer(mask):
        return cbmtune.predict(model, [tmp_path / "=7.png"], masks=[tmp_path / mask]).concepts

    assert answer("mask=7.png")["bright"].probability == pytest.approx(
        max(row["c_bright"], 1 - row["c_bright"]), abs=1e-5
    )
    assert answer("mask=9.png") != answer("mask=7.png")
    with pytest.raises(UserError, match="needs its mask"):
        cbmtune.predict(model, [tmp_path / "=7.png"])


def test_zoom_keeps_the_centre():
    digits = open_dataset(BUILTIN)
    np.testing.assert_array_equal(digits.pixels(4, zoom=2), digits.pixels(8)[:, 2:6, 2:6])


def test_a_large_validation_split_is_the_only_fold(local, tmp_path, monkeypatch):
    """One training subject is the same patient as a validation subject."""
    lines = ["case,patient,label,bright,part"]
    for number in range(30):
        Image.new("L", (8, 8), 8 * number).save(tmp_path / f"{number}.png")
        part = "val" if number < 10 else "train"
        lines.append(f"{number},{number % 29},{number % 2},{number // 2 % 2},{part}")
    (tmp_path / "table.csv").write_text("\n".join(lines))
    options = {"images": "{case}.png", "id": "case", "group": "patient", "label": "label"}
    options |= {"concepts": ["bright"], "split": "part", "size": 8}
    cbmtune.import_data(tmp_path / "table.csv", out=tmp_path / "data", **options)
    spec = {"data": str(tmp_path / "data"), "trials": 1, "folds": None}
    assert local(**spec, out=str(tmp_path / "small")).summary.counts["folds"] == 5

    monkeypatch.setattr("cbmtune.datasets.folds._ENOUGH_TO_VALIDATE", 10)
    local(**spec)
    run = read_run(local.out)
    ids, split = run.dataset().ids.astype(int), run.read_split()
    assert [sorted(ids[fold]) for fold in split.validation] == [list(range(10))]
    assert sorted(ids[split.training(0)]) == list(range(10, 29))
    assert cbmtune.train(local.out, tmp_path / "model", ensemble=True).card.evidence.folds == 1
