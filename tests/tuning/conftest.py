import json
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cbmtune
from cbmtune.cbm.gpu_probe import Gpu
from cbmtune.cluster.runtime.connect import Cluster
from cbmtune.tuning.api import monitor, sweep
from cbmtune.tuning.execution import connection
from cbmtune.tuning.search.tasks import FitTask, TrialResources
from cbmtune.tuning.worker.run_task import run_task

SMALL = {"concept_layers": "16", "fusion": "mean", "batch": 128, "epochs": [2, 4], "lr": 1e-2}
TWO_CPUS = Cluster(cpus=2, gpus=0, nodes=1, private=True)


class Local:
    """Runs whole sweeps with this process in the place of the trial actors, two tasks in flight."""

    def __init__(self, out):
        self.out, self.tasks, self.execute, self.cluster = out, [], run_task, TWO_CPUS
        self.gpus = [Gpu(name="declared")]

    def assist(self, task):
        """Runs the tasks that are not fits."""
        return run_task(replace(task, resources=TrialResources()))

    def run_trials(self, search, tick):
        flying = []
        while True:
            tick()
            while task := search.next_task(self.cluster):
                flying.append(task)
            if not flying:
                return
            if not isinstance(task := flying.pop(0), FitTask):
                search.finished(task, self.assist(task), self.cluster)
                continue
            self.tasks.append(task)
            search.finished(task, self.execute(task), self.cluster)

    def __call__(self, space=(), **spec):
        self.tasks.clear()
        base = {"out": str(self.out), "folds": 3, "prune": False, "precision": "float32"}
        base["references"] = "model" not in space  # A test that names a model counts its fits.
        return cbmtune.sweep(base | spec, space=SMALL | dict(space))

    def fits(self, stage):
        return [
            request.key for task in self.tasks if task.stage == stage for request in task.requests
        ]


@pytest.fixture
def local(tmp_path, monkeypatch):
    runner = Local(tmp_path / "run")
    monkeypatch.setattr(connection, "connect", lambda **_: nullcontext(runner.cluster))
    monkeypatch.setattr(sweep, "warm_cache", nullcontext)
    monkeypatch.setattr(monitor, "resources", lambda: runner.cluster)
    monkeypatch.setattr(connection, "probe_gpus", lambda: runner.gpus)
    monkeypatch.setattr(connection, "require_visible", lambda *_: None)
    monkeypatch.setattr("cbmtune.tuning.execution.runner.run_trials", runner.run_trials)
    return runner


@pytest.fixture
def command(tmp_path):
    """Runs `cbm-tune` as a user does."""

    def run(*words, check=True):
        program = Path(sys.executable).with_name("cbm-tune")
        done = subprocess.run(
            [program, *map(str, words)], cwd=tmp_path, capture_output=True, text=True, timeout=600
        )
        assert not (check and done.returncode), done.stdout + done.stderr
        return done

    return run


@pytest.fixture
def make_data(tmp_path):
    """Imports noisy 8 px images whose brightness shows the class, two visits to a patient."""

    def make(name="data", classes=("no", "yes"), each=24, **options):
        random, lines = np.random.default_rng(0), ["visit,patient,label,bright,site"]
        for number in range(each * len(classes)):
            label = number // each
            level = 60 + 130 * label / (len(classes) - 1)
            pixels = (level + random.normal(0, 40, (8, 8))).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(tmp_path / f"={number}.png")
            lines.append(f"={number},p{number // 2},{classes[label]},{int(level > 125)},{label}")
        (tmp_path / "table.csv").write_text("\n".join(lines))
        options = {"id": "visit", "group": "patient", "label": "label", "size": 8} | options
        out = tmp_path / name
        cbmtune.import_data(
            tmp_path / "table.csv", out=out, images="{visit}.png", concepts=["bright"], **options
        )
        return str(out)

    return make


@pytest.fixture
def clinic(tmp_path):
    """Writes a table of 90 subjects, whose label follows their age and their image's brightness,
    and imports it. Keywords replace columns."""
    random = np.random.default_rng(0)
    ages, bright = random.integers(20, 80, 90), random.integers(2, size=90)
    for number, level in enumerate(bright):
        pixels = random.normal(80 + 90 * level, 30, (8, 8)).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"{number}.png")
    own = {"id": range(90), "label": (ages + 40 * bright > 70).astype(int), "bright": bright}
    own |= {"age": ["", *ages[1:]], "site": ["north", "south", "<i>east</i>"] * 30}

    def make(name="data", inputs=("age", "site"), **columns):
        table, columns = tmp_path / f"{name}.csv", own | columns
        rows = [columns, *zip(*columns.values(), strict=True)]
        table.write_text("\n".join(";".join(map(str, row)) for row in rows))
        options = {"id": "id", "label": "label", "concepts": ["bright"], "inputs": inputs}
        cbmtune.import_data(table, out=tmp_path / name, images="{id}.png", size=8, **options)
        return str(tmp_path / name)

    make.ages = ages
    return make


@pytest.fixture
def clinical_model(clinic, local, tmp_path):
    space = {"model": "mvcbm", "training": "sequential", "batch": 16, "target_layers": "none"}
    local(space | {"concept_lr": 0.01, "lr": 0.1, "epochs": 10}, data=clinic(), trials=1)
    cbmtune.train(local.out, tmp_path / "model")
    return tmp_path / "model"


def _train(folder, name, data, settings):
    (folder / f"{name}.yaml").write_text(json.dumps({"data": data, "settings": settings}))
    cbmtune.train(folder / f"{name}.yaml", out := folder / f"{name}-model", overwrite=True)
    return out


def _import(table, out, **options):
    options |= {"id": "id", "label": "y", "concepts": ["c"], "test": 0.25}
    return cbmtune.import_data(table, out=out, **options).uri


@pytest.fixture
def embedded(tmp_path):
    """A data set of embeddings that show the concept, which is the label, and its vectors."""
    labels = np.arange(96) % 2
    vectors = (np.random.default_rng(0).normal(5, 1, (96, 20)) + labels[:, None]).astype("f4")
    np.save(tmp_path / "e.npy", vectors)
    rows = (f"s{at},{('no', 'yes')[label]},{label}" for at, label in enumerate(labels))
    (table := tmp_path / "embedded.csv").write_text("\n".join(["id,y,c", *rows]))
    return _import(table, tmp_path / "embedded", embeddings=tmp_path / "e.npy"), vectors


@pytest.fixture
def embedding_model(embedded, tmp_path):
    return _train(tmp_path, "embedded", embedded[0], {"model": "ridge"})


@pytest.fixture
def paired(tmp_path):
    """Subjects whose label says which of two named views is the bright one. Some lack a view."""
    random, rows = np.random.default_rng(0), ["id,y,c"]
    (folder := tmp_path / "paired").mkdir()
    for number in range(120):
        label = int(random.integers(2))
        for at, name in enumerate(("derm", "photo")):
            pixels = random.normal(80 + 90 * (label == at), 30, (8, 8)).clip(0, 255)
            if number % 10 != at:
                Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}_{name}.png")
        rows.append(f"{number},{('no', 'yes')[label]},{label}")
    (folder / "table.csv").write_text("\n".join(rows))
    images = {"derm": "{id}_derm.png", "photo": "{id}_photo.png"}
    return _import(folder / "table.csv", tmp_path / "paired-data", images=images, size=8)


@pytest.fixture
def train_paired(paired, tmp_path):
    usual = {"encoder": "tiny", "size": 8, "by_name": True}
    return lambda **settings: _train(tmp_path, "paired", paired, usual | settings)
