from dataclasses import replace

import numpy as np
import pytest

import cbmtune
from cbmtune.cbm.encoders.encoder import Encoder
from cbmtune.tuning.spec.sweep_spec import Spec
from cbmtune.tuning.state.leaderboard import read_leaderboard
from cbmtune.tuning.state.run import read_run

SPACE = {"model": "mvcbm", "concept_epochs": 2}


def test_each_outer_fold_scores_the_winner_of_a_search_without_it(local, tmp_path, monkeypatch):
    local(SPACE, trials=1, out=str(tmp_path / "warm"))
    monkeypatch.setattr(Encoder, "frozen", None)  # Every search reads the cached features.
    nested = local(SPACE, trials=4, nested=True).summary.nested
    for fold, held in enumerate(read_run(local.out).read_folds()):
        split = read_run(local.out / f"nested/{fold}").read_split()
        for inner, validation in enumerate(split.validation):
            assert sorted([*held, *validation, *split.training(inner)]) == list(range(600))
        [winner, *_] = read_leaderboard(read_run(local.out / f"nested/{fold}")).leaders
        [refit] = (local.out / f"nested/{fold}").glob("refit-*")
        [again] = read_leaderboard(read_run(refit)).leaders
        assert (again.proposal.id, again.epoch) == (winner.proposal.id, winner.epoch)
        assert read_run(refit).read_folds()[0].tolist() == held.tolist()
        assert nested.folds[fold] == again.scores("auroc")[0]
    assert nested.interval[0] < nested.score == np.mean(nested.folds) < nested.interval[1]
    assert local(SPACE, trials=4, nested=True).summary.nested == nested
    assert not local.tasks
    assert cbmtune.status(local.out).summary.state == "finished"


def test_an_inner_search_learns_nothing_from_its_outer_fold(local, tmp_path, monkeypatch):
    def inner_scores(out):
        local({"lr": [1e-3, 1e-2], "standardise": True}, sampler="grid", nested=True, out=str(out))
        return [s.objective for s in read_leaderboard(read_run(out / "nested/0")).leaders]

    before, plain = inner_scores(tmp_path / "one"), Spec(data="builtin:digits").dataset()
    concepts = plain.concepts.copy()
    held = read_run(tmp_path / "one").read_folds()[0]
    concepts[held] = 1 - concepts[held]
    altered = replace(plain, concepts=concepts, fingerprint="altered")
    monkeypatch.setattr(Spec, "dataset", lambda _: altered)
    assert inner_scores(tmp_path / "two") == pytest.approx(before, abs=1e-6)
