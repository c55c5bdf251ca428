import numpy as np
import pytest
from scipy.special import expit, ndtr

from cbmtune.cbm.evaluation.metrics import METRICS
from cbmtune.tuning.stats.design import Design
from cbmtune.tuning.stats.intervals import paired_interval
from cbmtune.tuning.stats.sample_scores import estimate


@pytest.mark.parametrize(("positives", "skills"), [(50, (1, 1.5)), (6, (1, 1)), (15, (2.5, 4))])
def test_a_paired_interval_holds_the_truth_and_gains_from_the_pairing(positives, skills):
    random, metric, subjects = np.random.default_rng(0), METRICS["auroc"], np.arange(100)
    labels = (subjects < positives).astype(int)
    design, ends, apart = Design.of(metric, labels, 2, subjects, [subjects]), [], []
    for _ in range(300):
        noise = 0.9 * random.normal(size=100) + 0.19**0.5 * random.normal(size=(2, 100))
        p = expit(noise + np.outer(skills, labels))
        measured = [metric(labels, np.stack([1 - own, own], 1)) for own in p]
        a, b = (estimate(own, metric, design) for own in measured)
        ends.append(paired_interval(a, b, *(own.influence for own in measured)))
        apart.append(np.ptp(paired_interval(a, b, np.zeros(2), np.zeros(2))))
    (low, high), truth = np.array(ends).T, np.diff(ndtr(np.array(skills) / 2**0.5))
    assert np.mean((low <= truth) & (truth <= high)) >= 0.93
    assert low.min() >= -1 and high.max() <= 1
    # A nearly perfect model has too few mistakes to share.
    assert (high - low).mean() < (0.7 if skills[1] < 4 else 1) * np.mean(apart)
