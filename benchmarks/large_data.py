"""Default sweeps of large data with tiny images: their time, memory and size on disk.

    python benchmarks/large_data.py [wide] [long] [KEY=VALUE ...]

Each class has a pattern of 8 × 8 pixels and a set of concepts, and a subject is a noisy copy of
both. Memory is the peak of the sweep's processes together, with shared pages counted once.
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from PIL import Image
from speed import COMMAND

import cbmtune

SHAPES = {"wide": (6000, 200, 312), "long": (100_000, 2, 8)}
"""Subjects, classes and concepts."""


def draw(folder: Path, subjects: int, classes: int, concepts: int) -> None:
    random = np.random.default_rng(0)
    patterns, present = (
        random.integers(96, 160, (classes, 8, 8, 3)),
        random.random((classes, concepts)),
    )
    labels = np.arange(subjects) % classes
    for number, label in enumerate(labels):
        pixels = (patterns[label] + random.normal(0, 60, (8, 8, 3))).clip(0, 255)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")
    values = (present[labels] < 0.3) ^ (random.random((subjects, concepts)) < 0.1)
    table = pd.DataFrame(values.astype(int)).add_prefix("finding")
    table.assign(label=[f"class{n}" for n in labels]).to_csv(folder / "t.csv", index_label="case")
    columns = {"images": "{case}.png", "label": "label", "concepts": list(table.columns)}
    columns["classes"] = [f"class{n}" for n in range(classes)]
    cbmtune.import_data(folder / "t.csv", out=folder / "data", size=8, **columns)


def sweep(folder: Path, overrides: list[str]) -> str:
    settings, peak = os.environ | {"CBM_TUNE_CACHE": str(folder / "cache")}, 0
    started = time.perf_counter()
    command = [*COMMAND, "sweep", "data=data", "out=run", *overrides]
    process = psutil.Popen(command, cwd=folder, env=settings, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(each.memory_full_info().pss for each in family))
        with suppress(psutil.TimeoutExpired):
            process.wait(2)
    seconds, summary = time.perf_counter() - started, cbmtune.status(folder / "run").summary
    size = sum(path.stat().st_size for path in (folder / "run").rglob("*") if path.is_file())
    return f"{summary.state} | {seconds:.0f} s | {peak / 1e9:.1f} GB | {size / 1e6:.0f} MB"


def main() -> None:
    print("| Subjects | Classes | Concepts | State | Time | Memory | Run |\n" + "|---" * 7 + "|")
    for name in [word for word in sys.argv[1:] if "=" not in word] or SHAPES:
        with tempfile.TemporaryDirectory() as scratch:
            draw(Path(scratch), *SHAPES[name])
            measured = sweep(Path(scratch), [word for word in sys.argv[1:] if "=" in word])
        print(f"| {' | '.join(f'{n:,}' for n in SHAPES[name])} | {measured} |", flush=True)


if __name__ == "__main__":
    main()
