import numpy as np
import pytest
from click.testing import CliRunner

import cbmtune
from cbmtune.cluster.errors import UserError
from cbmtune.tuning.cli.main import cli
from cbmtune.tuning.outputs.differences import Compared, Difference

GOOD, POOR = {"model": "coop", "epochs": 12}, {"model": "coop", "lr": 1e-9}


def test_two_runs_differ_by_their_corrected_scores(local, tmp_path):
    poor = local(POOR | {"alpha": [1, 2]}, sampler="grid", folds=2, out=str(tmp_path / "poor"))
    good = local(GOOD, sampler="grid", folds=2)
    found = cbmtune.compare(poor.out, good.out)
    corrected, means = found.scores["corrected_auroc"], found.scores["auroc"]
    assert (corrected.a, corrected.b) == (poor.summary.corrected, good.summary.corrected)
    assert 0 < corrected.interval[0] < corrected.difference < corrected.interval[1] < 1
    assert (means.a, means.b) == (poor.summary.raw, good.summary.raw)
    assert all(
        abs(np.array(s.interval)).max() <= 1 for n, s in found.scores.items() if n != "log_loss"
    )
    back = cbmtune.compare(good.out, poor.out).scores["corrected_auroc"]
    assert back.interval == pytest.approx([-end for end in corrected.interval[::-1]])
    text = CliRunner().invoke(cli, ["compare", poor.out, good.out]).output
    assert text.splitlines()[3].startswith("corrected_auroc") and "B is better" in text


def test_runs_pair_by_their_subjects_and_folds(local, make_data, tmp_path):
    def run(name, **spec):
        return local(GOOD, sampler="grid", out=str(tmp_path / name), **spec).out

    data = make_data()
    first = run("first", data=data)
    assert cbmtune.compare(first, run("larger", data=make_data("other", size=16))).subjects == 48
    for message, other in (
        ("their folds", run("seed", data=data, seed=1)),
        ("their subjects", run("more", data=make_data("grown", each=26))),
        ("by auroc, and .* by accuracy", run("metric", data=data, metric="accuracy")),
        ("Only .*first is a run", data),
    ):
        with pytest.raises(UserError, match=message):
            cbmtune.compare(first, other)


def test_two_models_are_scored_on_the_subjects_that_neither_saw(local, make_data, tmp_path):
    small, large = make_data("small", each=24, test=0.25), make_data("large", each=24, test=0.5)
    local(GOOD, data=small, sampler="grid")
    a = cbmtune.train(local.out, tmp_path / "a")
    b = cbmtune.train(local.out, tmp_path / "b", data=large, lr=1e-9)
    alone = cbmtune.evaluate(a, large)
    found = cbmtune.compare(tmp_path / "a", b, large)
    assert 0 < found.subjects == alone.subjects == 24 - alone.seen < 24
    assert {name: own.a for name, own in found.scores.items()} == pytest.approx(
        {name: own.value for name, own in alone.scores.items()}
    )
    assert f"was trained on {alone.seen} subjects of these. They are left out" in str(found)
    for own in cbmtune.compare(a, a, small).scores.values():
        assert own.interval[0] <= own.difference == 0 <= own.interval[1]
    with pytest.raises(UserError, match="--data"):
        cbmtune.compare(a, b)


@pytest.mark.parametrize(
    ("name", "better"), [("auroc", "B"), ("corrected_log_loss", "A"), ("leakage", "A")]
)
def test_a_rise_is_called_better_only_where_higher_is(name, better):
    found = Compared("one", "two", 9, {name: Difference(0.2, 0.5, (0.1, 0.5))}, [])
    assert f"{better} is better" in str(found)
