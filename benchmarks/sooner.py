"""How much sooner the default search reaches the stock Ray Tune script's answer.

    CBM_TUNE_DATA=... python benchmarks/sooner.py [DATA ...] [--splits 3]

Each split seals a third of the subjects. The baseline runs the `heads` search on the others, and
the product its default search with the same encoder. Those are timed as in speed.py. Each winner is
then refitted, and scored on the sealed third.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from baseline import load_rows
from plain import Cbm, Fold
from speed import COMMAND, baseline, job_of, product, timed
from workloads import WORKLOADS, recipe

from cbmtune.cbm.encoders.pretrained import find_pretrained
from cbmtune.cbm.evaluation.metrics import METRICS
from cbmtune.cbm.saved.model import Model
from cbmtune.datasets.dataset import open_dataset

HEADS = WORKLOADS["heads"]


def refitted(config: dict[str, Any], data: dict[str, Any], folder: Path) -> float:
    """The sealed AUROC of the baseline's winner: the mean over five seeds of its training."""
    whole, test = (open_dataset(str(folder / "data"), split) for split in ("all", "test"))
    job, sealed = job_of(data, whole, []), torch.tensor(np.isin(whole.ids, test.ids))
    arrays = {name: torch.tensor(job[name]) for name in ("labels", "concepts", "offsets")}
    arrays["rows"], scores = torch.tensor(load_rows(job | {"spec": HEADS})), []
    for seed in range(5):
        torch.manual_seed(seed)
        shape = arrays["rows"].shape[1], whole.concepts.shape[1], len(whole.schema.classes)
        fold = Fold(config, Cbm(config, None, *shape), arrays, torch.where(~sealed)[0])
        said = fold.run(torch.where(sealed)[0]).numpy()
        scores.append(METRICS["auroc"](whole.labels[sealed], said).value)
    return float(np.mean(scores))


def split(name: str, seed: int, folder: Path) -> tuple[float, float, float, float]:
    """The baseline's and the product's seconds, and then their sealed AUROC."""
    data = recipe(name) | {"test": 1 / 3, "seed": seed}
    ours, _ = product({"seed": seed, "space": {"encoder": HEADS["space"]["encoder"]}}, data, folder)
    theirs, best = baseline(HEADS, data, folder)
    timed(folder, [*COMMAND, "train", "run", "--out", "model"])
    model, test = Model.load(str(folder / "model")), open_dataset(str(folder / "data"), "test")
    said = model.encode_subjects(test.subject_pixels(*model.card.config.framing)).predict().classes
    auroc = float(METRICS["auroc"](test.labels, said).value)
    return theirs, ours, refitted(best["config"], data, folder), auroc


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="*", default=["breast", "thyroid", "cells"])
    parser.add_argument("--splits", type=int, default=3)
    options = parser.parse_args()
    find_pretrained(HEADS["space"]["encoder"])
    print("| Data | Split | Baseline | cbm-tune | Ratio | Baseline's sealed AUROC | cbm-tune's |")
    for name in options.data:
        for seed in range(options.splits):
            with tempfile.TemporaryDirectory() as scratch:
                theirs, ours, *scores = split(name, seed, Path(scratch, "split"))
            times = f"{theirs:.0f} s | {ours:.1f} s | {theirs / ours:.1f}×"
            print(f"| {name} | {seed} | {times} | {scores[0]:.3f} | {scores[1]:.3f} |", flush=True)


if __name__ == "__main__":
    main()
