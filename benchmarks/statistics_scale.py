"""Time and memory of the corrected score for 500 configurations × 8 epochs × 10,000 subjects.

    python benchmarks/statistics_scale.py

It fills a run's ledger with random fits, and times the driver's last step in a new process: reading
the ledger, correcting the score and writing the results. Then it times `status` and `best`.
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
from cbmtune.cluster.runtime.connect import Cluster
from cbmtune.datasets.dataset import BUILTIN, Dataset, open_dataset
from cbmtune.tuning.api.preflight import check
from cbmtune.tuning.outputs.publisher import Publisher
from cbmtune.tuning.spec.sweep_spec import Spec
from cbmtune.tuning.state.leaderboard import read_leaderboard
from cbmtune.tuning.state.ledger import Fit, Ledger, Proposal
from cbmtune.tuning.state.run import read_run

CONFIGURATIONS, SUBJECTS, EPOCHS = 500, 10_000, tuple(range(5, 41, 5))


def subjects() -> Dataset:
    ids = np.arange(SUBJECTS).astype(str)
    return replace(open_dataset(BUILTIN), ids=ids, groups=ids, labels=np.arange(SUBJECTS) % 2)


def fill(out: str) -> None:
    dataset, random = subjects(), np.random.default_rng(0)
    run = check(Spec(out=out), dataset).start(Cluster(1, 0, 1, True), "float32")
    ledger, n = Ledger(run.store), SUBJECTS // run.folds
    shapes = {"metric": n, "objective": n, "classes": (n, 2), "concepts": (n, 8)}
    for number in range(CONFIGURATIONS):
        config = Config(encoder="tiny", alpha=number)
        ledger.propose(Proposal(number=number, config=config))
        for fold in range(run.folds):
            scores = tuple(random.normal(0.8, 0.01, len(EPOCHS)))
            place = {"key": run.key(config, "joint", fold), "stage": "joint", "fold": fold}
            arrays = {
                f"{name}.{epoch}": (random.random(shape, np.float32) - 0.5) / n
                for name, shape in shapes.items()
                for epoch in EPOCHS
            }
            fit = Fit(**place, epochs=EPOCHS, objective=scores, scores={"auroc": scores})
            ledger.enter(fit, arrays)


def finish(out: str) -> None:
    started = time.perf_counter()
    publisher = Publisher(read_leaderboard(read_run(out)), subjects(), time.monotonic())
    publisher.publish("finished", CONFIGURATIONS)
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{time.perf_counter() - started:.1f} s, {gigabytes:.2f} GB at the peak")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        finish(sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as folder:
            fill(folder)
            subprocess.run([sys.executable, __file__, folder], check=True)
            for command in ("status", "best"):
                started, program = time.perf_counter(), Path(sys.executable).with_name("cbm-tune")
                subprocess.run([program, command, folder], check=True, stdout=subprocess.DEVNULL)
                print(f"{command}: {time.perf_counter() - started:.2f} s")
