"""Sweeps on real Ray: as jobs, on S3, and with processes killed under them."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

import cbmtune
from cbmtune.cbm.gpu_probe import has_nvidia_driver
from cbmtune.tuning.state.leaderboard import read_leaderboard
from cbmtune.tuning.state.run import read_run

ROOT = Path(__file__).parents[3]
QUICK = ["trials=3", "folds=2", "space.epochs=[2,4]", "space.concept_epochs=2", "space.fusion=mean"]
LONG = {
    "sampler": "grid",
    "folds": 2,
    "prune": False,
    "precision": "float32",
    "checkpoint_seconds": 0.3,
}
LONG_SPACE = {"finetune": "all", "lr": [1e-3, 3e-3], "epochs": [5, 15], "concept_layers": "16"}


def test_a_job_with_its_data_and_results_on_s3(head, s3_uri, make_data, tmp_path):
    cbmtune.import_data(
        Path(make_data()).with_name("table.csv"),
        out=f"{s3_uri}/data",
        images="{visit}.png",
        label="label",
        concepts=["bright"],
        size=8,
    )
    places = f"data={s3_uri}/data", f"out={s3_uri}/run"
    done = head.submit("--", "python", "tuning/sweep.py", *places, *QUICK)
    assert f"The results are in {s3_uri}/run" in done.stdout
    assert cbmtune.status(f"{s3_uri}/run").summary.counts["complete"] == 3 + 2  # References.
    cbmtune.train(f"{s3_uri}/run", f"{s3_uri}/model", model="coop", lr=1e-2, epochs=30)
    assert cbmtune.predict(f"{s3_uri}/model", [tmp_path / "=0.png"]).label == "no"


def test_an_uploaded_job_leaves_its_results_in_the_users_home(head):
    done = head.submit("--working-dir", str(ROOT), "--", "python", "tuning/sweep.py", *QUICK)
    [run] = (Path.home() / "runs").iterdir()
    assert f"The results are in {run}" in done.stdout
    assert cbmtune.status(run).summary.state == "finished"


ON_GPUS = """
import os, pathlib, ray, cbmtune
from cbmtune.cbm.gpu_probe import Gpu
from cbmtune.tuning.execution import connection, runner
from cbmtune.tuning.search.tasks import TrialResources
seen = pathlib.Path("seen").absolute()
class OnCpu(runner.CbmTrial):
    def work(self, payload):
        if payload.task.resources.gpus:
            (seen / str(os.getpid())).write_text(os.environ["CUDA_VISIBLE_DEVICES"])
        object.__setattr__(payload.task, "resources", TrialResources())
        return super().work(payload)
runner.CbmTrial, connection.on_nodes = OnCpu, lambda *_: [[Gpu(name="declared")]]
ray.init("local", num_cpus=2, num_gpus=2, include_dashboard=False)
space = {"finetune": "all", "epochs": 2, "lr": [1e-3, 1e-2]}
assert cbmtune.sweep(out="run", sampler="grid", folds=3, prune=False, space=space).summary.raw
"""
UNUSABLE = """
import ray, cbmtune
ray.init("local", num_cpus=2, num_gpus=1, include_dashboard=False)
cbmtune.sweep(out="run", resources={"gpus": 1})
"""


def test_trials_spread_over_declared_gpus_on_reused_actors(tmp_path):
    (tmp_path / "seen").mkdir()
    subprocess.run([sys.executable, "-c", ON_GPUS], cwd=tmp_path, check=True, timeout=300)
    assert sorted(path.read_text() for path in (tmp_path / "seen").iterdir()) == ["0", "1"]


@pytest.mark.skipif(has_nvidia_driver(), reason="this machine's GPU may really work")
def test_a_declared_gpu_that_is_not_there_is_found_out(tmp_path):
    done = subprocess.run([sys.executable, "-c", UNUSABLE], cwd=tmp_path, capture_output=True)
    assert b"but it cannot train" in done.stderr
    assert not (tmp_path / "run/run.json").exists()


@contextmanager
def sweeping(out):
    words = [f"{key}={value}" for key, value in (LONG | {"space": LONG_SPACE, "out": out}).items()]
    with subprocess.Popen([sys.executable, ROOT / "tuning/sweep.py", *words]) as driver:
        try:
            yield driver
        finally:
            driver.kill()


def wait_for(driver, folder):
    deadline = time.monotonic() + 300
    while not list(folder.glob("*.npz")):
        assert driver.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_killed_actors_and_a_killed_driver_lose_and_repeat_nothing(local, tmp_path):
    out = tmp_path / "killed"
    with sweeping(out) as driver:
        wait_for(driver, out / "checkpoints")
        family = psutil.Process(driver.pid).children(recursive=True)
        actors = [each for each in family if " ".join(each.cmdline()).startswith("ray::mvcbm")]
        assert actors
        for actor in actors:
            actor.kill()
        wait_for(driver, out / "ledger/fits")
        family = psutil.Process(driver.pid).children(recursive=True)
        os.kill(driver.pid, signal.SIGKILL)
    psutil.wait_procs(family, timeout=30)
    finished = {path: path.stat().st_mtime_ns for path in (out / "ledger/fits").glob("*.npz")}
    assert 0 < len(finished) < 4
    with sweeping(out) as driver:
        assert driver.wait(300) == 0
    assert {path: path.stat().st_mtime_ns for path in finished} == finished

    local(LONG_SPACE | {"batch": 16}, **LONG)
    calm, killed = (read_leaderboard(read_run(run)).fits for run in (local.out, out))
    assert calm.keys() == killed.keys()
    for key, fit in calm.items():
        assert killed[key].objective == pytest.approx(fit.objective, abs=1e-6)
