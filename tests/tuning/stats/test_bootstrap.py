import numpy as np
import pytest

from cbmtune.cbm.evaluation.metrics import METRICS
from cbmtune.tuning.search.pruners import RACING
from cbmtune.tuning.stats.bootstrap import FoldScores, corrected_score, draw_counts, fold_counts

LABELS = np.arange(50) % 2
COUNTS = list(fold_counts(np.arange(200), np.split(np.arange(200), 4), seed=0))


def candidates(random, skills):
    """[folds, candidates, subjects, 2] probabilities."""
    logits = random.normal(size=(4, len(skills), 50)) + np.outer(skills, LABELS - 0.5)
    p = 1 / (1 + np.exp(-logits))
    return np.stack([1 - p, p], -1)


def estimate_of(scores):
    return corrected_score(FoldScores(c, s, s) for c, s in zip(COUNTS, scores, strict=True))


def correct(probabilities, metric="auroc"):
    scores = [METRICS[metric](LABELS, fold) for fold in probabilities]
    raw = np.mean([score.value for score in scores], 0).max()
    return raw, estimate_of(scores)


def test_it_takes_the_luck_out_of_guessing():
    runs = [correct(candidates(np.random.default_rng(seed), np.zeros(100))) for seed in range(30)]
    assert np.mean([raw for raw, _ in runs]) > 0.59
    assert np.mean([estimate.value for _, estimate in runs]) == pytest.approx(0.5, abs=0.015)
    assert sum(e.interval[0] < 0.5 < e.interval[1] for _, e in runs) >= 28


def test_it_takes_out_the_luck_that_racing_selects():
    errors = []
    for seed in range(40):
        scores = [
            METRICS["auroc"](LABELS, f)
            for f in candidates(np.random.default_rng(seed), np.zeros(60))
        ]
        values = np.array([score.value for score in scores])
        leader = values[:, 0]
        for own in values.T:
            behind = [k for k in (1, 2, 3) if RACING.trails(own[:k], leader[:k])]
            own[min(behind, default=4) :] = np.nan
            leader = own if own.mean() > leader.mean() else leader
        raced = [score._replace(value=v) for score, v in zip(scores, values, strict=True)]
        estimate = estimate_of(raced)
        errors.append([leader.mean() - 0.5, estimate.value - 0.5])
    raw, corrected = np.mean(errors, 0)
    assert raw > 0.05
    assert abs(corrected) < 0.02


def test_a_clear_winner_keeps_its_score():
    raw, estimate = correct(candidates(np.random.default_rng(0), [0, 0, 2]))
    assert estimate.value == pytest.approx(raw, abs=0.003)


@pytest.mark.parametrize("metric", ["auroc", "aupr", "macro_f1"])
def test_it_agrees_with_rescoring_every_resample(metric):
    random = np.random.default_rng(1)
    probabilities, rounds = candidates(random, np.linspace(0.7, 1, 20)), []
    for _ in range(500):
        drawn = random.integers(50, size=(4, 50))
        undrawn = [np.setdiff1d(np.arange(50), own) for own in drawn]
        inside, outside = (
            np.mean(
                [
                    METRICS[metric](LABELS[s], p[:, s]).value
                    for s, p in zip(part, probabilities, strict=True)
                ],
                0,
            )
            for part in (drawn, undrawn)
        )
        rounds.append(outside[inside.argmax()])
    estimate = correct(probabilities, metric)[1]
    assert estimate.value == pytest.approx(np.nanmean(rounds), abs=0.02)
    assert estimate.interval == pytest.approx(np.nanpercentile(rounds, [2.5, 97.5]), abs=0.03)


def test_groups_are_drawn_whole():
    counts = draw_counts(np.array(["a", "b", "a", "c"]), np.random.default_rng(0))
    assert (counts[:, 0] == counts[:, 2]).all()
    assert (counts[:, [0, 1, 3]].sum(1) == 3).all()
    assert (counts[:, 0] != counts[:, 1]).any()


def test_folds_that_overlap_agree_on_who_was_drawn():
    first, second = fold_counts(np.arange(9), [np.array([0, 1, 2]), np.array([2, 5, 6])], seed=0)
    assert (first[:, 2] == second[:, 0]).all()
