import numpy as np
import pytest

from cbmtune.cbm.evaluation.metrics import METRICS
from cbmtune.tuning.search.pruners import RACING
from cbmtune.tuning.stats.bootstrap import FoldScores, corrected_score
from cbmtune.tuning.stats.design import Design

LABELS = np.arange(50) % 2
FOLDS = np.split(np.arange(200), 4)


def candidates(random, skills):
    """[folds, candidates, subjects, 2] probabilities."""
    logits = random.normal(size=(4, len(skills), 50)) + np.outer(skills, LABELS - 0.5)
    p = 1 / (1 + np.exp(-logits))
    return np.stack([1 - p, p], -1)


def estimate_of(scores, design=None, metric="auroc"):
    design = design or Design.of(METRICS[metric], np.tile(LABELS, 4), 2, np.arange(200), FOLDS)
    columns = [s.by_class if len(design.weights) > 1 else s.value[:, None] for s in scores]
    folds = [FoldScores(*s[:2], *s[:2], own) for s, own in zip(scores, columns, strict=True)]
    return corrected_score(folds, METRICS[metric], design, seed=0)


def correct(probabilities, metric="auroc"):
    scores = [METRICS[metric](LABELS, fold) for fold in probabilities]
    raw = np.mean([score.value for score in scores], 0).max()
    return raw, estimate_of(scores, metric=metric)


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


@pytest.mark.parametrize("metric", ["auroc", "macro_f1"])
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


def guesses(labels, groups, metric="auroc", runs=40):
    """The estimates of searches among 30 guessers, who guess alike within a group."""
    classes, count = labels.max() + 1, groups.max() + 1
    folds = [np.flatnonzero(groups % 5 == fold) for fold in range(5)]
    design = Design.of(METRICS[metric], labels, classes, groups, folds)
    for seed in range(runs):
        p = np.random.default_rng(seed).dirichlet(np.ones(classes), (30, count))[:, groups]
        yield estimate_of([METRICS[metric](labels[f], p[:, f]) for f in folds], design, metric)


@pytest.mark.parametrize(
    ("sizes", "copies"),
    [((194, 6), 1), ((100, 6, 6, 5), 1), ((20, 6), 7)],
    ids=["six positives", "rare classes", "six positive patients"],
)
def test_a_lone_positive_in_a_fold_does_not_keep_its_luck(sizes, copies):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    found = list(guesses(labels.repeat(copies), np.arange(len(labels)).repeat(copies)))
    assert np.mean([each.value for each in found]) == pytest.approx(0.5, abs=0.06)
    assert sum(each.interval[0] < 0.5 < each.interval[1] for each in found) >= 38


def test_small_folds_do_not_inflate_average_precision():
    found = guesses((np.arange(200) < 10).astype(int), np.arange(200), "aupr")
    assert np.mean([each.value for each in found]) == pytest.approx(0.05, abs=0.025)


@pytest.mark.parametrize("subjects", [200, 20_000])
def test_an_ordinary_interval_is_little_wider_than_cross_validation_needs(subjects):
    found = guesses(np.arange(subjects) % 2, np.arange(subjects), runs=3)
    needed = 2 * 1.96 * np.sqrt(2 / (3 * subjects))  # Twice the variance of a guess's AUROC.
    assert np.mean([np.ptp(each.interval) for each in found]) == pytest.approx(needed, rel=0.2)


def test_repeating_the_folds_does_not_narrow_the_interval():
    scores = [METRICS["auroc"](LABELS, p) for p in candidates(np.random.default_rng(0), [1, 1])]
    thrice = Design.of(METRICS["auroc"], np.tile(LABELS, 4), 2, np.arange(200), FOLDS * 3)
    once = estimate_of(scores).interval
    assert estimate_of(scores * 3, thrice).interval == pytest.approx(once, abs=1e-4)


@pytest.mark.parametrize(("gap", "share"), [(0.5, 0), (0.02, 0.5), (-0.5, 1)])
def test_each_round_applies_the_rule_on_corrected_answers_anew(gap, share):
    """The better candidate wins only those rounds in which its resampled gap is small enough."""
    random = np.random.default_rng(0)
    scores = [METRICS["auroc"](LABELS, fold) for fold in candidates(random, [0.5, 3])]
    noise = random.normal(0, 0.002, (4, 1, 50)) * [[0], [1]]
    folds = [
        FoldScores(*s[:2], *s[:2], s.value[:, None], np.array([0, gap]), own - own.mean(1)[:, None])
        for s, own in zip(scores, noise, strict=True)
    ]
    design = Design.of(METRICS["auroc"], np.tile(LABELS, 4), 2, np.arange(200), FOLDS)
    poor, good = np.mean([score.value for score in scores], 0)
    found = corrected_score(folds, METRICS["auroc"], design, seed=0).value
    assert found == pytest.approx(poor + share * (good - poor), abs=0.03)
