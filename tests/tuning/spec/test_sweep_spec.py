import runpy
from pathlib import Path

import pytest

from cbmtune.cbm.config import SETTINGS
from cbmtune.cluster.errors import UserError
from cbmtune.tuning.search.grid_sampler import grid_points
from cbmtune.tuning.spec.space import Space
from cbmtune.tuning.spec.sweep_spec import load_spec, parse_overrides


def test_overrides_go_over_the_file(tmp_path):
    text = (
        "\ufefftrials: 9\r\nspace:\r\n  lr: 1e-4\r\n  target_layers: 16\r\n  alpha: [1, 1.0, 2]\r\n"
    )
    (path := tmp_path / "spec.yaml").write_text(text)
    spec = load_spec(path, parse_overrides(["space.lambda={log: [1e-2, 1]}", "out=007", "seed=3"]))
    assert (spec.trials, spec.out, spec.seed) == (9, "007", 3)
    assert spec.space == {
        "lr": 1e-4,
        "target_layers": "16",
        "alpha": [1, 2],
        "lambda": {"log": [0.01, 1]},
    }


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("trails=3", "Did you mean 'trials'"),
        ("lr=0.1", "Write space.lr"),
        ("space.alpah=1", "Did you mean 'alpha'"),
        ("space.model=cop", "Did you mean 'coop'"),
        ("space.fusion=[mean, lsmt]", "Did you mean 'lstm'"),
        ("space.lr={log: [1, 0.1]}", "lower end first"),
        ("space.alpha={log: [0, 1]}", "Start it above 0"),
        ("space.lr={uniform: [0.1, 1]}", "range: "),
        ("space.fusion={range: [lstm, mean]}", "not a number"),
        ("space.lr=[]", "empty list"),
        ("space.lr=-1", "greater than 0"),
        ("space.lr=.inf", "finite"),
        ("space.batch=2.5", "integer"),
        ("space.concept_layers=256x64", "such as 256-64"),
        ("metric=auc", "Did you mean 'auroc'"),
        ("trials", "Write key=value"),
    ],
)
def test_a_mistake_gets_one_line(word, message):
    with pytest.raises(UserError, match=message) as caught:
        load_spec(None, parse_overrides([word]))
    assert "\n" not in str(caught.value)


def test_an_empty_file_does_not_start_the_default_search(tmp_path):
    (tmp_path / "spec.yaml").touch()
    with pytest.raises(UserError, match="should hold"):
        load_spec(tmp_path / "spec.yaml", {})


def test_a_setting_that_is_not_read_does_not_multiply_a_grid():
    given = {"model": ["mvcbm", "coop"], "training": ["sequential", "joint"], "beta": [1, 2]}
    given |= {"alpha": [1, 2], "concept_lr": [0.1, 0.2, 0.3], "lambda": [1, 2], "epochs": [1, 5]}
    points = grid_points(Space(given, {}, 2))
    assert len(points) == 3 + 2 + 2 * 2 * 2
    assert {point.epochs for point in points} == {5}
    with pytest.raises(UserError, match="grid needs a list"):
        grid_points(Space({"lr": {"log": [0.1, 1]}}, {}, 2))


def test_col_is_off_outside_coop_unless_it_is_set():
    models, gamma = {"model": ["mvcbm", "coop"]}, {"gamma": 2}
    assert [p["gamma"] for p in Space(models, gamma, 2).points()] == [0, 2]
    assert [p["gamma"] for p in Space(models | gamma, {}, 2).points()] == [2, 2]


def test_a_range_of_epochs_lists_up_to_eight():
    assert Space({"epochs": {"range": [5, 40]}}, {}, 2).listed("epochs") == tuple(range(5, 41, 5))
    assert Space({"epochs": {"range": [1, 3]}}, {}, 2).listed("epochs") == (1, 2, 3)


def test_the_manual_is_made_from_the_definitions():
    script = runpy.run_path(str(Path(__file__).parents[3] / ".ci/manual.py"))
    written = script["MANUAL"].read_text()
    assert script["refreshed"](written) == written, "Run: python .ci/manual.py"
    assert all(f"| `{name}` |" in written for name in SETTINGS)
