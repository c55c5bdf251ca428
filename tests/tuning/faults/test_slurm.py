"""cluster/deploy/sweep.sbatch on a real Slurm with two nodes, which `make slurm` starts."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import cbmtune
from cbmtune.cluster.runtime.preemption import TRIGGER_VARIABLE
from cbmtune.cluster.storage.uris import open_store

SCRIPT = Path(__file__).parents[3] / "cluster" / "deploy" / "sweep.sbatch"
pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif("CBM_TUNE_TEST_SLURM" not in os.environ, reason="needs `make slurm`"),
]


def slurm(*words, **options):
    return subprocess.check_output(list(map(str, words)), text=True, **options).strip()


class Job:
    def __init__(self, folder, arguments, *options, **variables):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        users = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        command = "sbatch", "--parsable", "--cpus-per-task=1", *options, SCRIPT, *arguments
        variables |= {"PATH": path, "RAY_TMPDIR": str(folder / "ray")}
        self.id = slurm(*command, cwd=folder, env=users | variables)
        self.log = folder / f"slurm-{self.id}.out"

    def __getitem__(self, field):
        return re.search(rf"\b{field}=(\S+)", slurm("scontrol", "show", "job", self.id))[1]

    @property
    def output(self):
        return self.log.read_text() if self.log.exists() else ""

    def until(self, condition):
        deadline = time.monotonic() + 600
        while not condition():
            assert self["JobState"] != "FAILED" and time.monotonic() < deadline, self.output
            time.sleep(0.5)

    def reaches(self, state):
        self.until(lambda: self["JobState"] == state)
        assert not re.search(r"Traceback|SIGTERM received|Lost the actor", self.output), self.output


def raylets():
    return [process for process in psutil.process_iter() if process.name() == "raylet"]


@pytest.fixture(autouse=True)
def nothing_is_left(tmp_path, survivors):
    yield
    left = survivors(raylets()), list((tmp_path / "ray").iterdir())
    slurm("scancel", "--me")
    assert left == ([], [])


def test_two_jobs_share_both_nodes_and_end_with_reports(grid, tmp_path, guard):
    other = str(tmp_path / "other")
    guarded = {"GUARD_LOG": str(guard.log), "PYTHONPATH": f"{os.environ['PYTHONPATH']}:{tmp_path}"}
    (tmp_path / "home").mkdir()
    jobs = [
        Job(tmp_path, grid.words(), HOME=str(tmp_path / "home"), **guarded),
        Job(tmp_path, [*grid.words()[:2], f"out={other}"]),
    ]
    jobs[0].until(lambda: grid.actors(None) == 4)
    seen = {
        (env["SLURM_JOB_ID"], env["SLURMD_NODENAME"]): env["CUDA_VISIBLE_DEVICES"]
        for env in (raylet.environ() for raylet in raylets())
    }
    assert seen == {
        (job.id, name): str(gpu) for gpu, job in enumerate(jobs) for name in ("first", "second")
    }
    grid.allow()
    for job, out in zip(jobs, (grid.out, other), strict=True):
        job.reaches("COMPLETED")
        assert "on 2 CPUs" in job.output
        assert cbmtune.status(out).summary.state == "finished"
        assert b"<html" in open_store(out).read("report.html")
    log = guard.log.read_text().splitlines()
    assert any("agent.py" in line for line in log)
    assert {line.split()[1] for line in log if line.startswith("outside")} == set()


def near_its_time_limit(job):
    slurm("scontrol", "update", f"job={job.id}", "EndTime=now+150")
    job.until(lambda: "the job is requeued" in job.output)


def pre_empted(job):
    urgent = "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null"
    slurm("sbatch", *urgent, "--wrap=true")


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_job_that_must_go_checkpoints_is_requeued_and_resumes(grid, tmp_path, nodes):
    """No periodic checkpoint falls due, and each stop comes in the middle of a fit."""
    words = grid.words("checkpoint_seconds=100000", "resources.slots=1")
    job = Job(tmp_path, words, f"--nodes={nodes}")
    for stops, stop in enumerate([near_its_time_limit, pre_empted], 1):
        grid.advance(job, len(grid.steps) + 7)
        triggers = {Path(raylet.environ()[TRIGGER_VARIABLE]) for raylet in raylets()}
        assert len(triggers) == nodes
        stop(job)
        job.until(lambda triggers=triggers: all(map(Path.exists, triggers)))
        grid.allow(len(grid.steps) + 1)
        job.reaches("PENDING")
        assert job.output.count(f"Stopped. The same command resumes {grid.out}") == stops
        assert cbmtune.status(grid.out).summary.state == "interrupted"
        assert open_store(grid.out).list("checkpoints/")
        slurm("scontrol", "update", f"job={job.id}", "TimeLimit=60", "StartTime=now")
    grid.allow()
    job.reaches("COMPLETED")
    assert job["Restarts"] == "2"
    grid.assert_undisturbed(fits_cut_short=1)
