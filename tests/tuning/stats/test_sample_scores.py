import math

import numpy as np
import pytest
from scipy.special import expit, ndtr

from cbmtune.cbm.evaluation.metrics import METRICS
from cbmtune.tuning.stats.design import Design
from cbmtune.tuning.stats.sample_scores import estimate

AUROC = METRICS["auroc"]


def auroc(labels, scores, groups):
    design = Design.of(AUROC, labels, 2, groups, [np.arange(len(labels))])
    return estimate(AUROC(labels, expit(np.c_[-scores, scores])), AUROC, design)


@pytest.mark.parametrize("shift", [0, 1.5, 3])
@pytest.mark.parametrize(("positives", "copies"), [(3, 1), (6, 1), (6, 10), (100, 1)])
def test_the_interval_covers_the_truth_however_few_the_positives(positives, copies, shift):
    random, groups = np.random.default_rng(0), np.arange(200).repeat(copies)
    labels, truth = (np.arange(200) < positives).astype(int), ndtr(shift / math.sqrt(2))
    found = [
        auroc(labels[groups], random.normal(shift * labels)[groups], groups) for _ in range(100)
    ]
    assert sum(each.interval[0] <= truth <= each.interval[1] for each in found) >= 90
    if positives == 100 and shift < 3:
        needed = 2 * 1.96 * np.std([each.value for each in found])
        assert np.mean([np.ptp(each.interval) for each in found]) < 1.25 * needed


@pytest.mark.parametrize("lone", ["positive", "group"])
def test_a_lone_positive_or_group_gives_no_interval(lone):
    labels = (np.arange(50) < (1 if lone == "positive" else 20)).astype(int)
    found = auroc(labels, labels.astype(float), np.arange(50) * (lone == "positive"))
    assert found.value == 1 and np.isnan(found.interval).all()
