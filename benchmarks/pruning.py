"""Replays recorded learning curves under the product's pruning rules, and under others.

    CBM_TUNE_DATA=... python benchmarks/pruning.py FOLDER

Unpruned random searches of coop-CBM heads are recorded in FOLDER, or found there. Each is replayed
in 200 random orders, one configuration after another. "Training" is the share of epochs run, and
"loss" is how far the winner's fold-mean AUROC lies below the unpruned winner's, both averaged.
"""

import sys
from itertools import product
from pathlib import Path

import numpy as np
from workloads import WORKLOADS, recipe

import cbmtune
from cbmtune.cluster.connect import connect
from cbmtune.tuning.pruning import HALVING, RACING, Halving, Racing
from cbmtune.tuning.run import read_run
from cbmtune.tuning.search import read_standings

EPOCHS = [2, 3, 4, 5, 10, 15, 20, 25, 30, 35, 40]
LISTS = {"5 to 40": slice(EPOCHS.index(5), None), "40 only": slice(-1, None)}
RECORDINGS = {"breast": {}, "thyroid": {"size": 128}, "cells": {"size": 64, "batch": 64}}
RULES = [
    *(Halving((1 / 8, 3 / 8), keep) for keep in (1 / 2, 1 / 3, 1 / 4, 1 / 5)),
    *(Halving(shares, 1 / 3) for shares in ((1 / 20, 1 / 8, 3 / 8), (1 / 10, 1 / 4, 1 / 2))),
    Halving((1 / 8, 1 / 4, 1 / 2), 1 / 3),
    *(Racing(margin) for margin in (0.04, 0.02, 0.01, 0.0)),
]


def record(name: str, folder: Path) -> np.ndarray:
    """[configurations, folds, epochs] AUROC."""
    if not (folder / name).exists():
        how = recipe(name)
        cbmtune.import_data(how.pop("table"), out=folder / name, **how)
    space = RECORDINGS[name] | {"epochs": EPOCHS}
    places = {"data": folder / name, "out": folder / f"{name}-run"}
    cbmtune.sweep(WORKLOADS["heads"], **places, sampler="random", trials=64, space=space)
    standings = read_standings(read_run(places["out"])).all.values()
    return np.array([[fit.objective for fit in standing.fits] for standing in standings])


def halve(rule: Halving, curves: np.ndarray, listed: slice) -> tuple[float, float]:
    rungs = rule.rungs(EPOCHS[-1])
    reached: dict[int, list[float]] = {rung: [] for rung in rungs}
    spent, best = 0, 0.0
    for number, curve in enumerate(curves.mean(1)):
        for rung in rungs:
            score = max(curve[EPOCHS.index(e)] for e in {*rungs, *EPOCHS[listed]} if e <= rung)
            reached[rung].append(score)
            if number and not rule.survives(score, reached[rung]):
                spent += rung
                break
        else:
            spent, best = spent + EPOCHS[-1], max(best, curve[listed].max())
    return spent / EPOCHS[-1] / len(curves), best


def race(rule: Racing, curves: np.ndarray, listed: slice) -> tuple[float, float]:
    spent, leader = 0, None
    for folds in curves[..., listed]:
        for done in range(1, len(folds) + 1):
            own = folds[:done, folds[:done].mean(0).argmax()]
            if leader is not None and done < len(folds) and rule.trails(own, leader[:done]):
                break
        else:
            leader = own if leader is None or own.mean() > leader.mean() else leader
        spent += done
    return spent / curves[..., 0].size, leader.mean()


def main(folder: Path) -> None:
    with connect():
        recorded = {name: record(name, folder) for name in RECORDINGS}
    print("| Rule | Epochs |", " | ".join(f"{name}: training, loss" for name in recorded), "|")
    print("|---" * (2 + len(recorded)) + "|")
    for (name, listed), rule in product(LISTS.items(), dict.fromkeys([HALVING, RACING, *RULES])):
        replay, cells = halve if isinstance(rule, Halving) else race, []
        for curves in recorded.values():
            random = np.random.default_rng(0)
            orders = (random.permutation(curves)[:, random.permutation(5)] for _ in range(200))
            share, best = np.mean([replay(rule, order, listed) for order in orders], 0)
            cells.append(f"{share:.2f}, {curves.mean(1)[:, listed].max() - best:.4f}")
        print(f"| {rule} | {name} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
