"""On simulated predictions: how `from=RUN` bends the corrected score, and whether `compare` holds.

    python benchmarks/studies.py [RUNS]

A configuration's logit for a subject is its skill times the label, plus noise of variance 1, so its
true AUROC is known. Half of the noise is common to all configurations. A configuration gives a
subject the same logit in both runs, which is the worst case: real fits on new folds differ.
"""

import sys

import numpy as np
from scipy.special import expit, ndtr, ndtri

from cbmtune.cbm.evaluation.metrics import METRICS, Array
from cbmtune.tuning.api.origin import INHERITED
from cbmtune.tuning.stats.bootstrap import FoldScores, corrected_rounds
from cbmtune.tuning.stats.design import Design
from cbmtune.tuning.stats.intervals import Estimate, paired_interval

SUBJECTS, TRIALS, AUROC = 200, 64, METRICS["auroc"]
LABELS = (np.arange(2 * SUBJECTS) % 10 < 3).astype(int)
FOLDS = np.split(np.arange(SUBJECTS), 5)
DESIGN = Design.of(AUROC, LABELS[:SUBJECTS], 2, np.arange(SUBJECTS), FOLDS)
SIGNALS = {"None": (0.5, 0.5), "0.70 to 0.80": (0.7, 0.8)}


def configurations(random: np.random.Generator, aurocs: tuple[float, float]) -> tuple[Array, Array]:
    """The true AUROCs of two searches' configurations, and their logits for all subjects."""
    skills = 2**0.5 * ndtri(random.uniform(*aurocs, 2 * TRIALS))
    noise = random.normal(size=len(LABELS)) + random.normal(size=(len(skills), len(LABELS)))
    return ndtr(skills / 2**0.5), np.outer(skills, LABELS) + noise / 2**0.5


def search(logits: Array, first: int = 0) -> tuple[Array, Estimate, Array]:
    """The ranking, corrected score and rounds of a search on the subjects from `first` on."""
    p = expit(logits[:, first : first + SUBJECTS])
    scores = [AUROC(LABELS[fold], np.stack([1 - p, p], -1)[:, fold]) for fold in FOLDS]
    folds = [FoldScores(*own[:2], *own[:2], own.value[:, None]) for own in scores]
    ranking = np.argsort(-np.mean([own.value for own in scores], 0))
    return ranking, *corrected_rounds(folds, AUROC, DESIGN, 0)


def row(names: list[object], outcomes: list[tuple[float, tuple[float, float], float]]) -> str:
    errors = np.array([value - truth for value, _, truth in outcomes])
    held = np.mean([low <= truth <= high for _, (low, high), truth in outcomes])
    width = np.mean([high - low for _, (low, high), _ in outcomes])
    error = f"{errors.mean():+.3f} ± {errors.std() / len(errors) ** 0.5:.3f}"
    return f"| {' | '.join(map(str, names))} | {error} | {held:.0%} | {width:.2f} |"


def inheriting(aurocs: tuple[float, float], shared: int, trials: int, seed: int) -> tuple:
    truths, logits = configurations(np.random.default_rng(seed), aurocs)
    tried = np.append(search(logits[:TRIALS])[0][:INHERITED], TRIALS + np.arange(trials))
    ranking, estimate, _ = search(logits[tried], SUBJECTS - shared)
    return estimate.value, estimate.interval, truths[tried[ranking[0]]]


def comparing(aurocs: tuple[float, float], seed: int) -> tuple:
    """A search of 4 configurations against one of 64 others."""
    truths, logits = configurations(np.random.default_rng(seed), aurocs)
    (few, a, x), (many, b, y) = search(logits[:4]), search(logits[TRIALS:])
    return b.value - a.value, paired_interval(a, b, x, y), truths[TRIALS + many[0]] - truths[few[0]]


if __name__ == "__main__":
    seeds = range(int(sys.argv[1]) if sys.argv[1:] else 200)
    print("| Signal | Shared | New trials | Error ± SE | Intervals that hold | Width |")
    for name, aurocs in SIGNALS.items():
        for shared, trials in ((0, 64), (100, 64), (180, 64), (180, 8)):
            outcomes = [inheriting(aurocs, shared, trials, seed) for seed in seeds]
            print(row([name, f"{shared / SUBJECTS:.0%}", trials], outcomes), flush=True)
    print("\n| Signal | Error of `compare` ± SE | Intervals that hold | Width |")
    for name, aurocs in SIGNALS.items():
        print(row([name], [comparing(aurocs, seed) for seed in seeds]))
