"""CPU time and memory of a sweep's last steps on large runs: its statistics, and its report.

    python benchmarks/statistics_scale.py [SIZE ...]

It fills a run's ledger with random fits of 8 epoch counts each, none of them pruned. A new process
then reads the ledger, corrects the score, and writes the results and the report. Last come `status`
and `best`.
"""

import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from cbmtune.cbm.config import Config
from cbmtune.cbm.evaluation.scoring import SCORES
from cbmtune.datasets.dataset import BUILTIN, Dataset, open_dataset
from cbmtune.datasets.schema import Concept
from cbmtune.tuning.api.preflight import check
from cbmtune.tuning.outputs.publisher import Publisher
from cbmtune.tuning.report import write_report
from cbmtune.tuning.spec.sweep_spec import Spec
from cbmtune.tuning.state.leaderboard import read_leaderboard
from cbmtune.tuning.state.ledger import Fit, Ledger, Proposal
from cbmtune.tuning.state.run import read_run

SIZES = {"long": (500, 10_000, 2, 8), "wide": (64, 6_000, 200, 312), "tall": (64, 100_000, 2, 8)}
"""Configurations, subjects, classes and concepts."""
EPOCHS = tuple(range(5, 41, 5))


def data(size: str) -> Dataset:
    _, subjects, classes, concepts = SIZES[size]
    builtin, ids = open_dataset(BUILTIN), np.arange(subjects).astype(str)
    names = {
        "classes": tuple(ids[:classes].tolist()),
        "concepts": tuple(Concept(name=name, kind="binary") for name in ids[:concepts].tolist()),
    }
    return replace(
        builtin,
        schema=type(builtin.schema)(**dict(builtin.schema) | names),
        ids=ids,
        groups=ids,
        labels=np.arange(subjects) % classes,
        concepts=(np.random.default_rng(0).random((subjects, concepts)) < 0.2).astype(np.float32),
    )


def fill(size: str, out: str) -> None:
    """Only the first configuration, which wins, has predictions."""
    configurations, subjects, classes, concepts = SIZES[size]
    random = np.random.default_rng(0)
    run = check(Spec(out=out), data(size)).start(1, 0, "float32")
    ledger, n = Ledger(run.store), subjects // run.folds
    for number in range(configurations):
        config = Config(encoder="tiny", alpha=number)
        ledger.propose(Proposal(number=number, config=config))
        shapes = {"metric": n, "objective": n, "by_class": classes}
        shapes |= {} if number else {"classes": (n, classes), "concepts": (n, concepts)}
        for fold in range(run.folds):
            scores = tuple(random.normal(0.7 if number else 0.8, 0.01, len(EPOCHS)))
            place = {"key": run.key(config, "joint", fold), "stage": "joint", "fold": fold}
            arrays = {
                f"{name}.{epoch}": (random.random(shape, np.float32) - 0.5) / n
                for name, shape in shapes.items()
                for epoch in EPOCHS
            }
            curves = {"objective": scores, "scores": dict.fromkeys(SCORES, scores)}
            ledger.enter(Fit(**place, **curves, epochs=EPOCHS, losses=(1.0,) * EPOCHS[-1]), arrays)


def finish(size: str, out: str) -> None:
    dataset, started = data(size), time.process_time()
    leaderboard = read_leaderboard(read_run(out))
    Publisher(leaderboard, dataset, time.monotonic()).publish("finished", len(leaderboard.all))
    published = time.process_time()
    write_report(leaderboard, dataset)
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(
        f"{size} {SIZES[size]}: results {published - started:.1f} s, "
        f"report {time.process_time() - published:.1f} s, {gigabytes:.2f} GB at the peak"
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["finish"]:
        finish(*sys.argv[2:])
    else:
        for size in sys.argv[1:] or SIZES:
            with tempfile.TemporaryDirectory() as folder:
                fill(size, folder)
                subprocess.run([sys.executable, __file__, "finish", size, folder], check=True)
                for command in ("status", "best"):
                    started, program = time.monotonic(), Path(sys.executable).with_name("cbm-tune")
                    subprocess.run([program, command, folder], check=True, capture_output=True)
                    print(f"  {command}: {time.monotonic() - started:.2f} s by the clock")
