from dataclasses import replace

import numpy as np
import pytest

import cbmtune
from cbmtune.datasets.dataset import BUILTIN, open_dataset
from cbmtune.tuning import fitting, kept
from cbmtune.tuning.defaults import defaults_for
from cbmtune.tuning.run import read_run
from cbmtune.tuning.search import read_standings
from cbmtune.tuning.spec import Spec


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
        space = defaults_for(Spec(**spec), photographs(subjects), 2, gpus).space
        return space["encoder"][:3], space["size"], "zoom" in space

    assert [features(n)[:2] for n in (200, 1000, 9000)] == [("vit", 224), ("vit", 112), ("res", 96)]
    assert features(9000, gpus=True) == ("vit", 224, True)
    assert features(200, space={"finetune": "all"}) == ("res", 224, False)


def test_finalists_need_enough_subjects_and_a_gpu_or_a_time_limit():
    def finalists(subjects, gpus, **spec):
        return len(defaults_for(Spec(**spec), photographs(subjects), 2, gpus).finalists)

    assert finalists(5000, True) == finalists(5000, False, hours=1) == 2
    assert finalists(5000, False) == finalists(300, True) == finalists(5000, True, finalists=0) == 0


def test_a_finalist_out_of_time_counts_and_then_goes_on(local, tmp_path, monkeypatch):
    space, spec = {"model": "coop", "epochs": 4, "batch": 256}, {"trials": 2, "finalists": 1}
    spec |= {"resources": {"cpus": 1}}
    local(space, **spec, out=str(tmp_path / "whole"))
    [whole] = (s for s in read_standings(read_run(tmp_path / "whole")).leaders if s.config.average)
    end_epoch = fitting.Fitting._end_epoch

    def hurried(self):
        if self.settles and self.stack.epoch == 2:
            self.deadline = 0
        end_epoch(self)

    with monkeypatch.context() as patch:
        patch.setattr(fitting.Fitting, "_end_epoch", hurried)
        assert local(space, **spec).summary.state == "out of time"
    [stopped] = (s for s in read_standings(read_run(local.out)).leaders if s.config.average)
    assert stopped.scored == (1, 2)
    assert all((local.out / name).exists() for name in kept.weight_names(stopped, 0))
    frozen = next(row for row in cbmtune.status(local.out).leaderboard if row["finetune"] == "none")
    assert stopped.config.alpha == float(frozen["alpha"])

    assert local(space, **spec).summary.state == "finished"
    assert len(local.tasks) == 3
    [resumed] = (s for s in read_standings(read_run(local.out)).leaders if s.config.average)
    assert resumed.objectives(4) == pytest.approx(whole.objectives(4), abs=1e-6)
    assert not list((local.out / "checkpoints").iterdir())
