"""Times every command and its Python twin, on 250 drawn subjects and on ten times as many.

    python benchmarks/commands.py

A command is timed as a whole process. Its twin runs in this process, which has made its imports,
and finds the features that the command cached. The sweep is one configuration of every model that
needs no extra, whose training times come from its leaderboard. It is then widened, scored by
another metric, and taken to half as many subjects again.
"""

import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path

import numpy as np
import timm  # noqa: F401 (the twins are timed without their imports)
from PIL import Image

import cbmtune
from cbmtune.cbm.registry import INPUTS_ONLY, MODELS

SAMPLE = Path(__file__).resolve().parents[1] / "docs/sample_cases.py"
SEARCHED = [model for model in MODELS if model not in ("label-free", "radiomics", INPUTS_ONLY)]
SPACE = {"model": SEARCHED, "encoder": "resnet18.tv_in1k", "size": 64, "epochs": 10, "lr": 1e-3}
SPACE |= {"concept_epochs": 10}
TABLE = {"images": "scans/{case}_*.png", "id": "case", "label": "diagnosis"}
NAMES = {"classes": ["benign", "malignant"], "concepts": ["shape", "margin", "halo"]}
HEADS = SPACE | {"model": "coop"}

IMPORT = "--class benign --class malignant --concepts shape,margin,halo "
IMPORT += " ".join(f"--{name} {shlex.quote(value)}" for name, value in TABLE.items())
SWEEP, WIDER = (
    " ".join(shlex.quote(f"space.{name}={value}") for name, value in space.items())
    for space in (SPACE, HEADS)
)
STEPS: dict[str, Callable[[], object] | None] = {
    "--help": None,
    f"import cases.csv --out data {IMPORT}": lambda: cbmtune.import_data(
        "cases.csv", out="data2", **NAMES, **TABLE
    ),
    "inspect data": lambda: cbmtune.inspect("data"),
    f"sweep data=data out=run sampler=grid prune=false {SWEEP}": lambda: cbmtune.sweep(
        data="data", out="run2", sampler="grid", prune=False, space=SPACE
    ),
    "status run": lambda: cbmtune.status("run"),
    "report run": lambda: cbmtune.report("run"),
    "best run": lambda: cbmtune.best("run"),
    "train run --out model": lambda: cbmtune.train("run", "model2"),
    "predict model scans/1_1.png": lambda: cbmtune.predict("model", ["scans/1_1.png"]),
    "predict model --data data --out all.csv": lambda: cbmtune.predict_data("model", "data"),
    "evaluate model --data data": lambda: cbmtune.evaluate("model", "data"),
    "train run --out folds --ensemble": lambda: cbmtune.train("run", "folds2", ensemble=True),
    "predict model scans --out scans.csv": lambda: cbmtune.predict_files("model", "scans"),
    "predict model scans/1_1.png --maps maps": lambda: cbmtune.predict(
        "model", ["scans/1_1.png"], maps="maps2"
    ),
    "evaluate model --data data --report paper": lambda: cbmtune.evaluate(
        "model", "data", report="paper2"
    ),
    "export model --out graph": lambda: cbmtune.export("model", "graph2"),
    "compare model model2 --data data": lambda: cbmtune.compare("model", "model2", "data"),
    "compare run run2": lambda: cbmtune.compare("run", "run2"),
    f"sweep data=data out=run trials=4 {WIDER}": lambda: cbmtune.sweep(
        data="data", out="run2", trials=4, space=HEADS
    ),
    f"sweep data=data out=run trials=4 metric=aupr {WIDER}": lambda: cbmtune.sweep(
        data="data", out="run2", trials=4, metric="aupr", space=HEADS
    ),
    f"import cases.csv new_cases.csv --out grown {IMPORT}": lambda: cbmtune.import_data(
        ["cases.csv", "new_cases.csv"], out="grown2", **NAMES, **TABLE
    ),
    f"sweep data=grown out=next from=run trials=4 {WIDER}": lambda: cbmtune.sweep(
        data="grown", out="next2", from_="run2", trials=4, space=HEADS
    ),
}
TITLES = {
    "all.csv": "predict --data",
    "--ensemble": "train --ensemble",
    "scans.csv": "predict FOLDER",
    "--maps": "predict --maps",
    "--report": "evaluate --report",
    "compare model": "compare MODEL MODEL",
    "compare run": "compare RUN RUN",
    "from=": "sweep from=RUN trials=4",
    "metric=": "sweep metric=OTHER",
    "trials=": "sweep space.model=OTHER trials=4",
    "new_cases": "import TABLE TABLE",
}
"""A line is shown by the first of these parts that it has, or else by its command."""
LOOP = re.findall(r"```python\n(.*?)```", (SAMPLE.parent / "pytorch.md").read_text(), re.S)[0]
PYTHON_ONLY: dict[str, Callable[[], object]] = {
    "train(best(run))": lambda: cbmtune.train(cbmtune.best("run"), "model3"),
    "torch_parts": lambda: cbmtune.torch_parts("run").dataset(),
    "the loop of docs/pytorch.md": lambda: exec(LOOP, {}),
    "predict(array)": lambda: cbmtune.predict("model", np.asarray(Image.open("scans/1_1.png"))),
}


def seconds(action: Callable[..., object], *arguments: object) -> str:
    started = time.perf_counter()
    action(*arguments)
    return f"{time.perf_counter() - started:.2f}"


def run(words: list[object]) -> None:
    subprocess.run(list(map(str, words)), check=True, stdout=subprocess.DEVNULL)


def measure(subjects: int) -> None:
    program = Path(sys.executable).with_name("cbm-tune")
    run([sys.executable, SAMPLE, subjects])
    print(f"\n| {subjects} subjects | Command, s | Python, s |\n|---|---|---|")
    print(f"| `import torch` | {seconds(run, [sys.executable, '-c', 'import torch'])} | |")
    for line, twin in STEPS.items():
        command = seconds(run, [program, *shlex.split(line)])
        name = next((title for part, title in TITLES.items() if part in line), line.split()[0])
        print(f"| `{name}` | {command} | {seconds(twin) if twin else ''} |", flush=True)
    for name, action in PYTHON_ONLY.items():
        print(f"| `{name}` | | {seconds(action)} |", flush=True)
    rows = [row for row in cbmtune.status("run").leaderboard if int(row["number"]) < len(SEARCHED)]
    print("Seconds of training:", ", ".join(f"{r['model']} {r['seconds']}" for r in rows))


if __name__ == "__main__":
    for size in map(int, sys.argv[1:] or (250, 2500)):
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            os.environ["CBM_TUNE_CACHE"] = folder
            measure(size)
