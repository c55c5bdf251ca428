"""cbm-tune against a stock Ray Tune script: whole commands, from a cold cache, in one run.

    CBM_TUNE_DATA=... python benchmarks/speed.py [WORKLOAD ...]

The product's time is `cbm-tune import` plus `cbm-tune sweep`. The baseline is handed the list of
files, the labels and the same folds for free. Both find the pretrained weights already downloaded.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from workloads import WORKLOADS, recipe

from cbmtune.cbm.encoders.pretrained import find_pretrained
from cbmtune.datasets.dataset import Dataset, open_dataset
from cbmtune.datasets.importing.recipe import make_recipe
from cbmtune.datasets.importing.subjects import build_cohort
from cbmtune.datasets.spreadsheet.tables import read_table

HERE = Path(__file__).resolve().parent
COMMAND = [sys.executable, "-P", "-c", "from cbmtune.tuning.cli.main import main; main()"]
HEADER = (
    "| Workload | Baseline | cbm-tune | Ratio | Baseline's best AUROC | cbm-tune's |\n"
    "|---|---|---|---|---|---|"
)


def timed(folder: Path, *commands: list[Any]) -> float:
    settings = os.environ | {"CBM_TUNE_CACHE": str(folder / "cache"), "HF_HUB_OFFLINE": "1"}
    started = time.perf_counter()
    for command in commands:
        done = subprocess.run(command, cwd=folder, env=settings, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
    return time.perf_counter() - started


def product(spec: dict[str, Any], data: dict[str, Any], folder: Path) -> tuple[float, float]:
    folder.mkdir()
    (folder / "recipe.yaml").write_text(json.dumps(data))
    (folder / "spec.yaml").write_text(json.dumps(spec | {"data": "data", "out": "run"}))
    seconds = timed(
        folder,
        [*COMMAND, "import", "recipe.yaml", "--out", "data"],
        [*COMMAND, "sweep", "spec.yaml"],
    )
    summary = json.loads((folder / "run/summary.json").read_text())
    assert not summary["counts"]["failed"]
    return seconds, summary["raw"]


def job_of(data: dict[str, Any], dataset: Dataset, validation: list[list[int]]) -> dict[str, Any]:
    """What a baseline is handed: the files, labels, concepts and folds of an imported data set."""
    how = make_recipe(data, {}, "recipe")
    cohort = build_cohort(read_table(how.table, how.wanted), how)
    files = {s.id: [str(source.image.path) for source in s.sources] for s in cohort.subjects}
    job = {name: getattr(dataset, name).tolist() for name in ("labels", "concepts", "offsets")}
    job["files"] = [file for subject in dataset.ids for file in files[subject]]
    fold_of = {subject: fold for fold, subjects in enumerate(validation) for subject in subjects}
    job["folds"] = [fold_of.get(subject, -1) for subject in range(len(dataset))]
    assert len(job["files"]) == job["offsets"][-1]
    return job | {"crop": how.crop}


def baseline(
    spec: dict[str, Any], data: dict[str, Any], folder: Path
) -> tuple[float, dict[str, Any]]:
    """Its time, and its best `config` and `auroc`, on the folds of the run in `folder`."""
    folds = json.loads((folder / "run/folds.json").read_text())["validation"]
    job = job_of(data, open_dataset(str(folder / "data")), folds)
    (folder / "job.json").write_text(json.dumps(job | {"spec": spec}))
    seconds = timed(folder, [sys.executable, HERE / "baseline.py", "job.json"])
    return seconds, json.loads((folder / "baseline.json").read_text())


def compare(name: str, spec: dict[str, Any], data: dict[str, Any]) -> Iterator[str]:
    """A workload's rows of the table. `data` is the recipe of its import."""
    with tempfile.TemporaryDirectory() as scratch:
        ours = {name: product(spec, data, Path(scratch, "whole"))}
        if spec["sampler"] == "tpe":
            ours[f"{name}, pruned"] = product(spec | {"prune": True}, data, Path(scratch, "pruned"))
        theirs, their_best = baseline(spec, data, Path(scratch, "whole"))
    for label, (seconds, best) in ours.items():
        times = f"{theirs:.0f} s | {seconds:.0f} s | {theirs / seconds:.1f}×"
        yield f"| {label} | {times} | {their_best['auroc']:.3f} | {best:.3f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=", ".join(WORKLOADS))
    names = parser.parse_args().workloads or WORKLOADS
    print(HEADER, flush=True)
    for name in names:
        spec = WORKLOADS[name]
        find_pretrained(spec["space"]["encoder"])
        print(*compare(name, spec, recipe(spec["data"])), sep="\n", flush=True)


if __name__ == "__main__":
    main()
