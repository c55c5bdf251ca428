"""Times every command and its Python twin, on 250 drawn subjects and on ten times as many.

    python benchmarks/commands.py

A command is timed as a whole process. Its twin runs in this process, which has made its imports,
and finds the features that the command cached. The sweep is one configuration of every model that
needs no extra, whose training times come from its leaderboard.
"""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path

import timm  # noqa: F401 (the twins are timed without their imports)

import cbmtune
from cbmtune.cbm.registry import MODELS

SAMPLE = Path(__file__).resolve().parents[1] / "docs/sample_cases.py"
SEARCHED = [model for model in MODELS if model not in ("label-free", "radiomics")]
SPACE = {"model": SEARCHED, "encoder": "resnet18.tv_in1k", "size": 64, "epochs": 10, "lr": 1e-3}
SPACE |= {"concept_epochs": 10}
TABLE = {"images": "scans/{case}_*.png", "id": "case", "label": "diagnosis"}

IMPORT = "--class benign --class malignant --concepts shape,margin,halo "
IMPORT += " ".join(f"--{name} {shlex.quote(value)}" for name, value in TABLE.items())
SWEEP = " ".join(shlex.quote(f"space.{name}={value}") for name, value in SPACE.items())
STEPS: dict[str, Callable[[], object] | None] = {
    "--help": None,
    f"import cases.csv --out data {IMPORT}": lambda: cbmtune.import_data(
        "cases.csv",
        out="data2",
        classes=["benign", "malignant"],
        concepts=["shape", "margin", "halo"],
        **TABLE,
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
        command, words = seconds(run, [program, *shlex.split(line)]), line.split()
        name = "predict --data" if "all.csv" in words else words[0]
        print(f"| `{name}` | {command} | {seconds(twin) if twin else ''} |", flush=True)
    rows = cbmtune.status("run").leaderboard
    print("Seconds of training:", ", ".join(f"{r['model']} {r['seconds']}" for r in rows))


if __name__ == "__main__":
    for size in map(int, sys.argv[1:] or (250, 2500)):
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            os.environ["CBM_TUNE_CACHE"] = folder
            measure(size)
