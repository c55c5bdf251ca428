"""The commands as users type them, on real Ray and a real S3 server."""

import csv
import json
import subprocess
import sys

import pytest

import cbmtune


def test_from_a_spreadsheet_to_a_corrected_prediction(command, make_data, tmp_path):
    make_data()
    said = command("sweep", "data=data", "trials=4", "folds=3", "space.concept_layers=16").stdout
    assert "Corrected auroc: " in said
    [run] = (tmp_path / "runs").iterdir()
    assert said.splitlines()[-1] == f"Next: cbm-tune train {run} --out model"
    assert command("status", run).stdout == said

    (tmp_path / "best.yaml").write_text(command("best", run).stdout)
    command("train", "best.yaml", "--out", "model", "model=coop", "alpha=1", "lr=1e-2", "epochs=40")
    assert "already holds a model" in command("train", run, "--out", "model", check=False).stderr
    plain = json.loads(command("predict", "model", "=47.png", "--json").stdout)
    assert (plain["label"], plain["concepts"]["bright"]["corrected"]) == ("yes", False)
    corrected = command("predict", "model", "=47.png", "--set", "bright=no").stdout
    assert corrected.startswith("Prediction: no")
    assert "set by you" in corrected

    command("predict", "model", "--data", "data", "--out", "all.csv")
    rows = {
        row["id"]: row for row in csv.DictReader((tmp_path / "all.csv").read_text().splitlines())
    }
    assert float(rows["'=47"]["p_yes"]) == pytest.approx(plain["probabilities"]["yes"], abs=1e-5)
    assert "trained on images of 48" in command("evaluate", "model", "--data", "data").stdout


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["sweep", "trails=3"], "'trials'"),
        (["sweep", "space.lr={log: [1, 0.1]}"], "space.lr"),
        (["sweep", "data=nowhere"], "nowhere"),
        (["sweep", "data=gs://bucket/x"], "gs://bucket/x"),
        (["sweep", "out=s3://no-such-bucket/run"], "no-such-bucket"),
        (["sweep", "space.encoder=resnet81"], "resnet81"),
        (["sweep", "missing.yaml"], "missing.yaml"),
        (["status", "nowhere"], "holds no run"),
        (["train", "nowhere", "--out", "m"], "holds no run"),
        (["predict", "nowhere", "a.png"], "holds no model"),
    ],
)
def test_a_mistake_gets_one_line_before_any_cluster(
    command, s3_server, monkeypatch, tmp_path, words, cause
):
    monkeypatch.setenv("RAY_ADDRESS", "not an address")
    done = command(*words, check=False)
    assert done.returncode == 1
    assert cause in done.stderr
    assert len(done.stderr.splitlines()) == 1
    assert not list(tmp_path.iterdir())


def test_help_and_status_import_nothing_heavy():
    program = (
        "import sys, cbmtune.tuning.cli.main, cbmtune.tuning.cli.display;"
        "print({'torch', 'ray', 'optuna', 'pyarrow', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_the_driver_needs_no_torch():
    modules = "cbmtune.tuning.api.sweep, cbmtune.tuning.execution.runner"
    program = f"import sys, {modules}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


def test_every_public_name_is_there():
    assert all(callable(getattr(cbmtune, name)) for name in cbmtune.__all__)
