"""One small grid, run by real processes, that each test disturbs in its own way."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

import cbmtune
from cbmtune.cluster.runtime import node
from cbmtune.cluster.storage.uris import open_store
from cbmtune.tuning.state.leaderboard import read_leaderboard
from cbmtune.tuning.state.run import read_run

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
SPEC = {
    **{"sampler": "grid", "folds": 2, "prune": False, "precision": "float32"},
    **{"checkpoint_seconds": 1e-6, "resources": {"cpus": 1}},
    "space": {
        **{"model": "coop", "training": "joint", "fusion": "mean", "concept_layers": "16"},
        **{"encoder": "paced:encoder", "finetune": "all", "size": 8, "augment": "none"},
        **{"lr": [1e-3, 3e-3, 1e-2], "batch": 8, "epochs": [3, 6]},
    },
}
STEPS = 3 * 2 * 6 * 3
"""Configurations, folds, epochs and batches."""

# `cbm-tune sweep`, after shortening those of the product's waits that the test names.
SWEEP = """
import importlib, json, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
for name, seconds in json.loads(sys.argv[1]).items():
    module = importlib.import_module("cbmtune." + name)
    assert module.PATIENCE_SECONDS > seconds
    module.PATIENCE_SECONDS = seconds
from cbmtune.tuning.cli.main import main
main(["sweep", *sys.argv[2:]])
"""

HEAD = """
import sys
from pathlib import Path
from cbmtune.cluster.runtime import node_process as process
process._PRIVATE.update(num_cpus=0, no_monitor=sys.argv[2] == "False")
labels = {"ray.io/node-group": "head"} if sys.argv[3] == "True" else {}
process._whole_machine = lambda: {"labels": labels}
process.run_private(Path(sys.argv[1]))
"""


class Driver(subprocess.Popen):
    def __init__(self, command, log, **options):
        self.log = log
        with log.open("w") as file:
            super().__init__(command, stdout=file, stderr=file, start_new_session=True, **options)

    @property
    def output(self):
        return self.log.read_text()

    def until(self, condition):
        deadline = time.monotonic() + 400
        while not condition():
            assert self.poll() is None and time.monotonic() < deadline, self.output
            time.sleep(0.05)

    def ends(self, code):
        """Its output, once it has ended with that exit code and without a traceback."""
        assert self.wait(400) == code and "Traceback" not in self.output, self.output
        return self.output


class GridSampler:
    STEPS = STEPS

    def __init__(self, folder, data, out, stack, local):
        self.folder, self.stack, self.local = folder, stack, local
        self.data, self.out, self.finished, self.drivers = data, out, {}, 0
        (folder / "spec.yaml").write_text(json.dumps(SPEC))
        (folder / "steps").touch()
        self.allow(0)

    def words(self, *more):
        return [str(self.folder / "spec.yaml"), f"data={self.data}", f"out={self.out}", *more]

    def run(self, command, cwd=ROOT, **variables):
        self.drivers += 1
        log = self.folder / f"driver-{self.drivers}.log"
        driver = self.stack.enter_context(Driver(command, log, cwd=cwd, env=os.environ | variables))
        self.stack.callback(lambda: driver.poll() is None and node.end(driver.pid))
        return driver

    def start(self, *more, patience=None, prefix=(), **options):
        program = [*prefix, sys.executable, "-c", SWEEP, json.dumps(patience or {})]
        return self.run([*program, *self.words(*more)], **options)

    @property
    def steps(self):
        """`NODE:PID` for every training step so far."""
        return (self.folder / "steps").read_text().split()

    def actors(self, node):
        """How many of this node's actors have come as far as training."""
        return len(list(self.folder.glob(f"{node}:*.actor")))

    def allow(self, steps=10**6):
        (self.folder / "allowed").write_text(str(steps))

    def advance(self, driver, steps):
        """Let the sweep train up to this step, where it then stands."""
        self.allow(steps)
        driver.until(lambda: len(self.steps) >= steps)
        self.note()

    def note(self):
        """No entry seen before has changed. Each holds its own duration, so a repeat would."""
        store = open_store(self.out)
        entries = {name: store.read(name) for name in store.list("ledger/fits/")}
        assert self.finished.items() <= entries.items()
        self.finished = entries

    def assert_undisturbed(self, fits_cut_short):
        """The results are an uninterrupted run's, and no fault cost a fit more than two steps."""
        self.note()
        assert STEPS <= len(self.steps) <= STEPS + 2 * fits_cut_short
        assert cbmtune.status(self.out).summary.state == "finished"
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("PACE")
            self.local(**SPEC | {"checkpoint_seconds": 600}, data=self.data)
        calm, own = (read_leaderboard(read_run(run)).fits for run in (self.local.out, self.out))
        assert calm.keys() == own.keys() and len(own) == 6
        for key, fit in calm.items():
            assert own[key].losses == pytest.approx(fit.losses, abs=1e-5)
            assert own[key].objective == pytest.approx(fit.objective, abs=1e-5)


@pytest.fixture
def grid(tmp_path, make_data, s3_uri, local, monkeypatch):
    """With its data and results on S3. The same data is in the folder `data`."""
    make_data()
    for name in open_store(tmp_path / "data").list():
        open_store(s3_uri).upload(f"data/{name}", tmp_path / "data" / name)
    monkeypatch.syspath_prepend(HERE)
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}{os.pathsep}{HERE}")
    monkeypatch.setenv("PACE", str(tmp_path))
    with ExitStack() as stack:
        yield GridSampler(tmp_path, f"{s3_uri}/data", f"{s3_uri}/run", stack, local)


@pytest.fixture
def empty_cluster(monkeypatch):
    """Starts a head with no CPUs for sweeps to join, and gives its address.

    A managed head has the label that `ray up` gives. With a monitor, an autoscaler judges demands.
    """
    with ExitStack() as stack:

        def start(managed=False, monitor=False):
            folder = stack.enter_context(TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True))
            head = subprocess.Popen(
                [sys.executable, "-c", HEAD, folder, str(monitor), str(managed)],
                env=node.environment() | {"RAY_enable_autoscaler_v2": "1"},
                stdin=subprocess.PIPE,
                start_new_session=True,
            )
            stack.enter_context(head)
            stack.callback(node.end, head.pid)
            address = node.wait_until_ready(head, Path(folder)).address
            monkeypatch.setenv("RAY_ADDRESS", address)
            return address

        yield start
