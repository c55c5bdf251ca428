"""Sweeps whose tasks sleep in place of training, on a node that declares more than it has.

The search, planner, allocation, ledger and Tune loop are the product's.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
import psutil

import cbmtune
from cbmtune.cbm.evaluation.scoring import SCORES
from cbmtune.cluster.runtime import node
from cbmtune.tuning.api import sweep
from cbmtune.tuning.execution import runner
from cbmtune.tuning.execution.trainable import CbmTrial, TaskPayload
from cbmtune.tuning.outputs.publisher import Publisher
from cbmtune.tuning.search.scheduler import Search
from cbmtune.tuning.search.tasks import FitTask, Outcome, Task
from cbmtune.tuning.state import artifacts
from cbmtune.tuning.state.ledger import Fit, Ledger

HEAD = """
import json, sys
from pathlib import Path
from cbmtune.cluster.runtime import node_process as process
process._whole_machine = lambda: json.loads(sys.argv[2])
process.run_private(Path(sys.argv[1]))
"""

Model = Callable[[Task], tuple[float, Outcome]]
"""The seconds that a task would take, and what it would measure."""


@contextmanager
def declared_node(cpus: int, gpus: int = 0) -> Iterator[Path]:
    """Starts the node for this process's sweeps, and gives a scratch folder."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        declared = json.dumps({"num_cpus": cpus, "num_gpus": gpus})
        head = subprocess.Popen(
            [sys.executable, "-P", "-c", HEAD, str(folder), declared],
            stdin=subprocess.PIPE,
            env=node.environment(),
            start_new_session=True,
        )
        stack.callback(node.end, head.pid)
        address = node.wait_until_ready(head, folder).address
        stack.enter_context(patch.dict(os.environ, RAY_ADDRESS=address))
        yield folder


def sleeper(log: Path, model: Model) -> type[CbmTrial]:
    driver = os.getpid()

    def enter_random_scores(task: FitTask) -> None:
        for request in task.requests:
            random = np.random.default_rng(int(request.key, 16))
            scores = tuple(random.uniform(0.6, 0.9, len(task.epochs)))
            place = {"key": request.key, "stage": task.stage, "fold": request.fold}
            for epoch in task.epochs if task.stage == "concepts" else ():
                task.run.store.write(artifacts.weights_name(request.key, epoch), b"")
            measured = {"objective": scores, "scores": dict.fromkeys(SCORES, scores)}
            losses = tuple(random.random(task.epochs[-1]))
            Ledger(task.run.store).enter(
                Fit(**place, **measured, epochs=task.epochs, losses=losses), {}
            )

    class Sleeper(CbmTrial):
        def work(self, payload: TaskPayload) -> Outcome:
            task, began = payload.task, time.time()
            seconds, outcome = model(task)
            time.sleep(seconds)
            if isinstance(task, FitTask):
                enter_random_scores(task)
            row = {"name": repr(task), "began": began, "ended": time.time(), "actor": os.getpid()}
            row["gpu"] = os.environ["CUDA_VISIBLE_DEVICES"] if task.resources.gpus else ""
            row["kind"] = type(task).__name__
            row["fine_tunes"] = (
                isinstance(task, FitTask) and task.requests[0].config.finetune != "none"
            )
            for name, pid in (("driver_mb", driver), ("actor_mb", None)):
                row[name] = psutil.Process(pid).memory_info().rss / 1e6
            with log.open("a") as file:
                print(json.dumps(row), file=file)
            return outcome

    return Sleeper


def simulate(out: Path, model: Model, **spec: Any) -> pd.DataFrame:
    """A row for each task, in order of its start. `issued` is when the driver gave it out."""
    log, publish, next_task = out.with_suffix(".log"), Publisher.publish, Search.next_task
    issued: dict[str, float] = {}

    def noted(search: Search, cluster: Any) -> Task | None:
        task = next_task(search, cluster)
        issued[repr(task)] = time.time()
        return task

    with (
        patch.object(runner, "CbmTrial", sleeper(log, model)),
        patch.object(Search, "next_task", noted),
        # Sleepers leave no predictions and no weights, which only a sweep's end reads.
        patch.object(Search, "_require_winners_weights", lambda _: False),
        patch.object(Publisher, "publish", lambda own, _, *more: publish(own, "running", *more)),
        patch.object(sweep, "write_report", lambda *_: None),
    ):
        cbmtune.sweep(out=out, **spec)
    rows = pd.DataFrame(map(json.loads, log.read_text().splitlines()))
    return rows.assign(issued=rows["name"].map(issued)).sort_values("began", ignore_index=True)
