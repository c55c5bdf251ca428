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
from cbmtune.cluster.runtime.connect import connect
from cbmtune.tuning.search.pruners import HALVING, RACING, Halving, Racing, score_at
from cbmtune.tuning.state.leaderboard import read_leaderboard
from cbmtune.tuning.state.run import read_run

EPOCHS = [2, 3, 4, 5, 10, 15, 20, 25, 30, 35, 40]
LISTS = {"5 to 40": EPOCHS[3:], "40 only": EPOCHS[-1:]}
RECORDINGS = {"breast": {}, "thyroid": {"size": 128}, "cells": {"size": 64, "batch": 64}}
RULES = [
    *(Halving(keep=keep) for keep in (1 / 2, 1 / 3, 1 / 4)),
    Halving(fractions=(1 / 20, 1 / 8, 3 / 8)),
    *(Racing(margin) for margin in (0.04, 0.02, 0.0)),
]


def record(name: str, folder: Path) -> np.ndarray:
    """AUROC [configurations, folds, epochs]."""
    if not (folder / name).exists():
        how = recipe(name)
        cbmtune.import_data(how.pop("table"), out=folder / name, **how)
    space = RECORDINGS[name] | {"epochs": EPOCHS}
    places = {"data": folder / name, "out": folder / f"{name}-run"}
    cbmtune.sweep(WORKLOADS["heads"], **places, sampler="random", trials=64, space=space)
    leaderboard = read_leaderboard(read_run(places["out"])).all.values()
    return np.array([[fit.objective for fit in standing.fits] for standing in leaderboard])


def halve(rule: Halving, curves: np.ndarray, listed: list[int]) -> tuple[float, float]:
    reached: dict[int, list[float]] = {rung: [] for rung in rule.rungs(EPOCHS)}
    spent, best = 0, 0.0
    for number, curve in enumerate(curves.mean(1).tolist()):
        means = dict(zip(EPOCHS, curve, strict=True))
        for rung, entrants in reached.items():
            entrants.append(score_at(rung, means, listed))
            if number and not rule.survives(entrants[-1], entrants):
                spent += rung
                break
        else:
            spent, best = spent + EPOCHS[-1], max(best, *(means[epoch] for epoch in listed))
    return spent / EPOCHS[-1] / len(curves), best


def race(rule: Racing, curves: np.ndarray, listed: list[int]) -> tuple[float, float]:
    spent, leader = 0, None
    for folds in curves[..., -len(listed) :]:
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
    print("| Epochs | Rule |", " | ".join(f"{name}: training, loss" for name in recorded), "|")
    print("|---" * (2 + len(recorded)) + "|")
    for (name, listed), rule in product(LISTS.items(), RULES):
        replay, cells = halve if isinstance(rule, Halving) else race, []
        for curves in recorded.values():
            random, found = np.random.default_rng(0), []
            for order in (random.permutation(len(curves)) for _ in range(200)):
                found.append(replay(rule, curves[order][:, random.permutation(5)], listed))
            share, best = np.mean(found, 0)
            cells.append(f"{share:.2f}, {curves.mean(1)[:, -len(listed) :].max() - best:.4f}")
        used = " (used)" if rule == RACING or (rule == HALVING and rule.rungs(listed)) else ""
        print(f"| {name} | {rule}{used} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
