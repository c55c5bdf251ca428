"""The default search beside the probe: whole commands, from a cold cache, on the same folds.

    CBM_TUNE_DATA=... python benchmarks/quality.py [DATA ...] [--seeds 3]

The product's times include its import. The probe is handed decoded views for free, and runs once,
on the folds of all the seeds. Both are scored by the product's `Scorer`, from their predictions.
"""

import argparse
import csv
import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from probe import ENCODER, SIZE
from speed import COMMAND, HERE, timed
from workloads import DATA, recipe

import cbmtune
from cbmtune.cbm.encoders.pretrained import find_pretrained
from cbmtune.cbm.evaluation.scoring import Prediction, Scorer
from cbmtune.tuning.state.artifacts import read_predictions
from cbmtune.tuning.state.leaderboard import read_leaderboard
from cbmtune.tuning.state.run import Run, read_run

SHOWN = ("auroc", "concept_auroc", "concept_f1")
AS_GOOD = 0.005


class Sweep(NamedTuple):
    run: Run
    seconds: float
    leaders: list[tuple[float, float]]
    """Each time that the published leaderboard was read, with its leader's AUROC."""


def sweep(name: str, seed: int, folder: Path) -> Sweep:
    folder.mkdir()
    commands: list[list[Any]] = [[*COMMAND, "sweep", "out=run", f"seed={seed}"]]
    if name != "built-in":
        (folder / "recipe.yaml").write_text(json.dumps(recipe(name)))
        commands = [
            [*COMMAND, "import", "recipe.yaml", "--out", "data"],
            [*commands[0], "data=data"],
        ]
    started, leaders = time.perf_counter(), []
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(timed, folder, *commands)
        while not running.done():
            time.sleep(0.25)
            with suppress(FileNotFoundError, StopIteration, ValueError):
                text = (folder / "run/leaderboard.csv").read_text("utf-8-sig")
                auroc = float(next(csv.DictReader(text.splitlines()))["auroc"])
                leaders.append((time.perf_counter() - started, auroc))
    return Sweep(read_run(folder / "run"), running.result(), leaders)


def probe(runs: list[Run], folder: Path) -> tuple[float, list[list[Prediction]]]:
    dataset, splits = runs[0].dataset(), [run.read_split() for run in runs]
    pairs = [(s.training(f), own) for s in splits for f, own in enumerate(s.validation)]
    job = {name: getattr(dataset, name) for name in ("labels", "concepts", "offsets")}
    for fold, (training, validation) in enumerate(pairs):
        job |= {f"training.{fold}": training, f"validation.{fold}": validation}
    np.savez(folder / "probe-job.npz", count=len(pairs), **job)
    np.save(folder / "pixels.npy", dataset.decoder(SIZE, 1, False)(0, dataset.offsets[-1]))
    seconds = timed(folder, [sys.executable, HERE / "probe.py", "."])
    found = np.load(folder / "probe.npz")
    each = (Prediction(found[f"classes.{f}"], found[f"concepts.{f}"]) for f in range(len(pairs)))
    return seconds, [[next(each) for _ in range(run.folds)] for run in runs]


def scores(run: Run, predictions: list[Prediction]) -> list[float]:
    scorer = Scorer(run.dataset(), run.read_folds())
    folds = [scorer.measure(fold, own) for fold, own in enumerate(predictions)]
    return [float(np.mean([own[name].value for own in folds])) for name in SHOWN]


def compare(name: str, seeds: int, folder: Path) -> None:
    sweeps = [sweep(name, seed, folder / str(seed)) for seed in range(seeds)]
    seconds, predictions = probe([each.run for each in sweeps], folder)
    for seed, (own, theirs) in enumerate(zip(sweeps, predictions, strict=True)):
        summary, winner = (
            cbmtune.status(own.run.spec.out).summary,
            read_leaderboard(own.run).leaders[0],
        )
        ours, theirs = scores(own.run, read_predictions(own.run, winner)), scores(own.run, theirs)
        as_good = next(
            (f"{at:.0f} s" for at, auroc in own.leaders if auroc > theirs[0] - AS_GOOD), "never"
        )
        low, high = summary.interval
        cells = [name, seed, f"{summary.corrected:.3f} ({low:.3f} to {high:.3f})"]
        cells += [f"{a:.3f} / {b:.3f}" for a, b in zip(ours, theirs, strict=True)]
        cells += [f"{own.seconds:.0f} s / {seconds:.0f} s", as_good]
        cells += [f"{winner.name}, {winner.settings.get('pooling', '')}".strip(", ")]
        cells += [f"{winner.scores('correction_gap').mean():+.3f}", summary.counts["planned"]]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    names = [*(name for name in DATA if name != "cells"), "built-in"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="*", default=names, help=", ".join(names))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="a folder that keeps the runs")
    options = parser.parse_args()
    find_pretrained(ENCODER)
    print("data, seed, corrected; ours / the probe's", *SHOWN, "time;", end=" ")
    print("as good as the probe after, winner, its correction gap, configurations")
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.data:
            (folder := Path(options.keep or scratch, name)).mkdir(parents=True)
            compare(name, options.seeds, folder)


if __name__ == "__main__":
    main()
