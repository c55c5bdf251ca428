"""A simulation of the default search on 64 CPUs and 8 GPUs, through real Ray Tune.

    python benchmarks/gpu_cluster.py [default] [shared]

Tasks sleep for modelled times, so it shows how work is placed and says nothing of a GPU's speed.
It needs about 12 GB of memory, for the actors. The second search has 16 finalists and no pruning,
which is enough work for GPUs to be shared.

There is GPU work from when the driver gives out a GPU task until it ends. "Busy" is the share of
all eight GPUs' time, during that, in which they ran a task. It is given with the start of actors
counted as idle, and as busy: here 72 of them start on a few real cores.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from PIL import Image
from sleepers import declared_node, simulate

import cbmtune
from cbmtune.cbm.encoders.pretrained import Pretrained
from cbmtune.cbm.gpu_probe import Gpu
from cbmtune.tuning.search.tasks import FeatureTask, FitTask, Outcome, Task

CPUS, GPUS, SUBJECTS = 64, 8, 1000
FEATURE_SECONDS, HEAD_SECONDS, FINE_TUNING_SECONDS = 160, 4, 90
"""One set of features on one GPU; one fold of a head on a core; one fold of a finalist."""
SEARCHES = {"default": {}, "shared": {"finalists": 16, "prune": False, "trials": 32}}


def model(task: Task) -> tuple[float, Outcome]:
    spread = np.random.default_rng().uniform(0.95, 1.05)
    if isinstance(task, FeatureTask):
        seconds = FEATURE_SECONDS / task.parts if task.resources.gpus else 1
        return seconds * spread, Outcome(row_size=384, columns=1)
    if not isinstance(task, FitTask):
        return 1, Outcome()
    if task.requests[0].config.finetune != "none":
        return FINE_TUNING_SECONDS * spread, Outcome(gpu_memory=0.05)
    return (1 if task.stage == "target" else HEAD_SECONDS * len(task.requests)) * spread, Outcome()


def import_noise(folder: Path) -> Path:
    random = np.random.default_rng(0)
    for number, pixels in enumerate(random.integers(256, size=(SUBJECTS, 32, 32), dtype=np.uint8)):
        Image.fromarray(pixels).save(folder / f"{number}.png")
    table = pd.DataFrame(random.integers(2, size=(SUBJECTS, 2)), columns=["label", "finding"])
    table.to_csv(folder / "cases.csv", index_label="case")
    columns = {"images": "{case}.png", "label": "label", "concepts": ["finding"]}
    cbmtune.import_data(folder / "cases.csv", out=folder / "data", size=32, **columns)
    return folder / "data"


def measure(rows: pd.DataFrame) -> str:
    on_gpu = rows[rows.gpu != ""]
    needless = on_gpu[~(on_gpu.fine_tunes | (on_gpu.kind == "FeatureTask"))]
    times = np.arange(on_gpu.issued.min(), on_gpu.ended.max(), 0.1)[:, None]
    issued = (times >= on_gpu.issued.to_numpy()) & (times < on_gpu.ended.to_numpy())
    pending, gpu_of = issued.any(1), np.eye(GPUS)[on_gpu.gpu.astype(int)]
    running = (times >= on_gpu.began.to_numpy()) & (times < on_gpu.ended.to_numpy())
    load = running @ gpu_of
    lopsided = (load.min(1) == 0) & (load.max(1) > 1)
    busy = (load[pending] > 0).mean()
    held = ((issued @ gpu_of)[pending] > 0).mean()
    return (
        f"{len(rows) - len(on_gpu)} | {len(on_gpu)} | {len(needless)} | {load.max():.0f} | "
        f"{lopsided.sum() / 10:.0f} s of {pending.sum() / 10:.0f} | {busy:.0%} | {held:.0%}"
    )


def table(folder: Path) -> Iterator[str]:
    yield (
        "| Search | Tasks on CPUs | On GPUs | Of those, needlessly | Most on one GPU "
        "| A GPU idle beside a shared one | Busy | With starting actors |\n" + "|---" * 8 + "|"
    )
    data, card = import_noise(folder), Gpu(name="declared", bytes=80 * 2**30, bfloat16=True)
    with (
        patch("cbmtune.tuning.execution.connection.on_nodes", lambda *_: [[card]]),
        patch("cbmtune.tuning.api.preflight.find_pretrained", lambda n: Pretrained(architecture=n)),
    ):
        for name in sys.argv[1:] or SEARCHES:
            rows = simulate(folder / name, model, data=data, **SEARCHES[name])
            yield f"| {name} | {measure(rows)} |"


if __name__ == "__main__":
    with declared_node(CPUS, GPUS) as scratch:
        for line in table(scratch):
            print(line, flush=True)
