"""How busy a sweep keeps its slots, and how many fits a second its driver can hand out.

    python benchmarks/slots.py

The search, planner, ledger, published results and Tune loop are the product's, on one node that
declares 32 CPUs. Only training is replaced: each fit sleeps, and then enters a random score.

Every fit is a task of its own, as when an encoder is trained. "Busy" is the share of slot time
spent in fits, from when the last slot began its first until the last fit began. It leaves out the
actors' start and the final fits' tail, which "Overall" includes.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import psutil

import cbmtune
from cbmtune.cbm.evaluation.scoring import SCORES
from cbmtune.cluster.runtime import node
from cbmtune.tuning.execution import runner
from cbmtune.tuning.execution.trainable import CbmTrial
from cbmtune.tuning.outputs.publisher import Publisher
from cbmtune.tuning.search.tasks import Outcome, Task
from cbmtune.tuning.state.ledger import Fit, Ledger

FOLDS = 5
SPACE = {"finetune": "all", "model": "coop", "training": "joint", "epochs": [10, 20]}
HEAD = """
import sys
from pathlib import Path
from unittest.mock import patch
from cbmtune.cluster.runtime import node_process as process
with patch.object(process, "_whole_machine", lambda: {"num_cpus": 32}):
    process.run_private(Path(sys.argv[1]))
"""


def sleeper(log: Path, seconds: float) -> type[CbmTrial]:
    driver = os.getpid()

    class Sleeper(CbmTrial):
        def work(self, task: Task) -> Outcome:
            [request], began = task.requests, time.time()
            random = np.random.default_rng(int(request.key, 16))
            time.sleep(seconds * random.uniform(0.5, 1.5))
            scores = tuple(random.uniform(0.6, 0.9, len(task.epochs)))
            fit = Fit(
                key=request.key,
                stage=task.stage,
                fold=request.fold,
                epochs=task.epochs,
                objective=scores,
                scores=dict.fromkeys(SCORES, scores),
                losses=tuple(random.random(task.epochs[-1])),
            )
            Ledger(task.run.store).enter(fit, {})
            memory = [psutil.Process(pid).memory_info().rss / 1e6 for pid in (driver, None)]
            with log.open("a") as file:
                print(json.dumps([began, time.time(), os.getpid(), *memory]), file=file)
            return Outcome()

    return Sleeper


def run(folder: Path, slots: int, fits: int, seconds: float) -> np.ndarray:
    """A row for each fit in order of its start: start, end, actor, driver's and actor's MB."""
    log, publish = folder / f"{slots}-{fits}.log", Publisher.publish

    def without_predictions(self: Publisher, _: str, *more: Any) -> None:
        publish(self, "running", *more)

    with (
        patch.object(runner, "CbmTrial", sleeper(log, seconds)),
        patch.object(Publisher, "publish", without_predictions),
    ):
        cbmtune.sweep(
            out=log.with_suffix(""),
            trials=fits // FOLDS,
            folds=FOLDS,
            prune=False,
            space=SPACE,
            resources={"slots": slots, "cpus": 1},
        )
    return np.array(sorted(map(json.loads, log.read_text().splitlines())))


def busy(rows: np.ndarray, slots: int, since: float, until: float) -> str:
    spent = np.diff(rows[:, :2].clip(since, until)).sum()
    return f"{spent / slots / (until - since):.1%}" if until > since else "never full"


def tables(folder: Path) -> Iterator[str]:
    yield "| Slots | Fits of 5 to 15 s | Actors started | Busy | Overall |\n|---|---|---|---|---|"
    for slots, fits in ((8, 25), (32, 180)):
        rows = run(folder, slots, fits, 10)
        firsts = np.sort(rows[np.unique(rows[:, 2], return_index=True)[1], 0])
        full = firsts[slots - 1] if len(firsts) >= slots else np.inf
        steady, overall = (
            busy(rows, slots, full, rows[-1, 0]),
            busy(rows, slots, rows[0, 0], rows[:, 1].max()),
        )
        yield f"| {slots} | {len(rows)} | {len(firsts)} | {steady} | {overall} |"

    rows = run(folder, 4, 2000, 0)
    yield "\n| Fits that take no time | A second | Driver, MB | Actor, MB |\n|---|---|---|---|"
    for start in range(0, len(rows), 500):
        part = rows[start : start + 500]
        rate, (driver, actor) = (len(part) - 1) / np.ptp(part[:, 0]), part[:, 3:].max(0)
        yield f"| {start + 1} to {start + len(part)} | {rate:.1f} | {driver:.0f} | {actor:.0f} |"


if __name__ == "__main__":
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        command = [sys.executable, "-P", "-c", HEAD, str(folder)]
        head = subprocess.Popen(
            command, stdin=subprocess.PIPE, env=node.environment(), start_new_session=True
        )
        stack.callback(node.end, head.pid)
        os.environ["RAY_ADDRESS"] = node.wait_until_ready(head, folder).address
        print("\n".join(list(tables(folder))))
