"""Sweeps that are stopped in every way, and resumed by the same command."""

import json
import os
import random
import re
import signal
import sys
import time
import urllib.request
from contextlib import chdir
from pathlib import Path

import psutil
import pytest

import cbmtune
from cbmtune.cluster.runtime import head
from cbmtune.cluster.runtime.node import end
from cbmtune.cluster.storage.uris import open_store

ROOT = Path(__file__).parents[3]
RAY = str(Path(sys.executable).with_name("ray"))
TWO = "resources.slots=2"


class Jobs:
    """The grid as jobs on the head of `cbm-tune cluster up`."""

    def __init__(self, grid, port):
        self.grid, self.port, self.pages = grid, port, []

    def submit(self):
        with chdir(ROOT):
            self.head = head.running() or head.up(self.port)
        self.id = f"job{self.grid.drivers}"
        options = "--address", self.head.dashboard, "--submission-id", self.id
        job = "python", "tuning/sweep.py", *self.grid.words(TWO)
        return self.grid.run([RAY, "job", "submit", *options, "--", *job])

    def get(self, path):
        token = (Path.home() / ".ray/auth_token").read_text()
        url = path if "://" in path else self.head.dashboard + path
        request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            self.pages.append(answer.read())
        return self.pages[-1].decode()

    def listed(self, kind):
        return json.loads(self.get(f"/api/v0/{kind}?detail=1&limit=1000"))["data"]["result"][
            "result"
        ]

    def gauges(self):
        [target] = json.loads(self.get("/api/prometheus/sd"))
        page = "".join(self.get(f"http://{address}/metrics") for address in target["targets"])
        return {n: float(v) for n, v in re.findall(r"^ray_cbm_tune_(\w+)\{.*\} (.*)$", page, re.M)}

    def stop(self):
        self.grid.run([RAY, "job", "stop", "--address", self.head.dashboard, self.id]).ends(0)

    def kill_head(self):
        end(self.head.pid)


@pytest.fixture
def jobs(grid, free_port, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf-token-of-the-tests")
    monkeypatch.setenv("RAY_metrics_report_interval_ms", "3000")
    yield Jobs(grid, free_port)
    head.down()


def assert_the_dashboard_reads_well(jobs, job):
    """Called while the job stands still, with some configurations complete."""
    job.until(lambda: "objective" in job.output)
    job.until(lambda: re.search(r"\d/3 configurations, \d fits, leader .* left", job.output))
    results = cbmtune.status(jobs.grid.out)
    assert results.summary.best_id in job.output

    gauges = {}
    job.until(lambda: gauges.update(jobs.gauges()) or "best_score" in gauges)
    assert 2 <= gauges["fits_done"] <= 3
    assert gauges["best_score"] == pytest.approx(results.summary.raw)
    assert gauges["images_per_second"] > 0

    assert "trainer with 1 CPU and no GPU" in {each["repr_name"] for each in jobs.listed("actors")}
    names = {each["name"] for each in jobs.listed("tasks")}
    assert {f"coop-mean {results.summary.best_id}, fold {n}" for n in (0, 1)} <= names


def assert_no_credential_is_written(jobs):
    """In the run, in any of Ray's files, or in what the dashboard serves."""
    for path in ("/api/jobs/", f"/api/jobs/{jobs.id}/logs", "/logical/actors"):
        jobs.get(path)
    for kind in ("actors", "tasks", "runtime_envs", "workers", "jobs"):
        jobs.listed(kind)
    store, ray_files = open_store(jobs.grid.out), Path(os.environ["RAY_TMPDIR"], "ray")
    texts = {name: store.read(name) for name in store.list()} | dict(enumerate(jobs.pages))
    logs = [path for path in (ray_files / "session_latest").rglob("*") if path.is_file()]
    assert any(jobs.id in path.name for path in logs)
    texts |= {path: path.read_bytes() for path in logs}
    token = (Path.home() / ".ray/auth_token").read_text()
    for secret in (os.environ["AWS_SECRET_ACCESS_KEY"], os.environ["HF_TOKEN"], token):
        assert [name for name, text in texts.items() if secret.encode() in text] == []


def interrupt(driver):
    """Ctrl-C, which a terminal sends to the whole process group."""
    family = psutil.Process(driver.pid).children(recursive=True)
    os.killpg(driver.pid, signal.SIGINT)
    return family


def test_job_stop_a_killed_head_and_ctrl_c_lose_and_repeat_nothing(grid, jobs, survivors):
    chance = random.Random(0)
    job = jobs.submit()
    job.until(lambda: grid.actors(None) == min(2, os.cpu_count()))
    grid.advance(job, chance.randrange(56, 66))
    assert_the_dashboard_reads_well(jobs, job)
    jobs.stop()
    assert cbmtune.status(grid.out).summary.state == "interrupted"
    assert_no_credential_is_written(jobs)

    grid.advance(jobs.submit(), chance.randrange(70, 85))
    jobs.kill_head()

    grid.advance(driver := grid.start(TWO), chance.randrange(90, 105))
    family = interrupt(driver)
    assert f"Stopped. The same command resumes {grid.out}" in driver.ends(1)
    assert not survivors(family)

    grid.allow()
    grid.start(TWO).ends(0)
    grid.assert_undisturbed(fits_cut_short=6)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(3))
def test_stops_at_random_moments_of_starting_and_of_training(grid, jobs, survivors, seed):
    chance, ways = random.Random(seed), ["job stop", "head", "gcs", "Ctrl-C", "kill -9"]
    for way in chance.sample(ways, len(ways)):
        driver = grid.start(TWO) if way in ("Ctrl-C", "kill -9") else jobs.submit()
        if way != "job stop" and chance.random() < 0.4:
            time.sleep(chance.uniform(1, 10))
        else:
            grid.advance(driver, len(grid.steps) + 1)
            grid.allow(len(grid.steps) + 18)
            time.sleep(chance.uniform(0, 0.4))
        family = psutil.Process(driver.pid).children(recursive=True)
        if way == "job stop":
            jobs.stop()
        elif way == "head":
            jobs.kill_head()
        elif way == "gcs":
            family = psutil.Process(jobs.head.pid).children(recursive=True)
            next(each for each in family if each.name() == "gcs_server").kill()
            time.sleep(chance.uniform(0, 5))
            head.down()
        elif way == "Ctrl-C":
            interrupt(driver)
        else:
            driver.kill()
        driver.wait(120)
        assert not survivors(family)
        grid.note()
    grid.allow()
    grid.start(TWO).ends(0)
    grid.assert_undisturbed(fits_cut_short=2 * len(ways))
