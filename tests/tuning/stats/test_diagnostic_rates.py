import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.metrics import roc_curve

from cbmtune.tuning.stats.diagnostic_rates import sensitivity_at, share


@pytest.mark.parametrize("hits", [0, 7, 20])
def test_a_share_has_wilsons_interval_and_copies_in_a_group_do_not_narrow_it(hits):
    own, wanted = np.arange(20) < hits, binomtest(hits, 20).proportion_ci(method="wilson")
    assert share(own, np.arange(20)).interval == pytest.approx(wanted, abs=1e-6)
    assert share(own.repeat(3), np.arange(20).repeat(3)).interval == pytest.approx(wanted, abs=1e-6)


@pytest.mark.parametrize(("positives", "subjects"), [(50, 150), (6, 200), (100, 106)])
def test_sensitivity_at_a_specificity_is_on_the_curve_and_covers_the_truth(positives, subjects):
    random, truth, covered = np.random.default_rng(0), np.arange(subjects) < positives, 0
    for _ in range(300):
        scores = random.normal(truth * 1.2816).round(2)  # The true sensitivity is then 0.5.
        found = sensitivity_at(0.9, truth, scores, np.arange(subjects))
        false, true, _ = roc_curve(truth, scores, drop_intermediate=False)
        assert found.value == pytest.approx(true[false <= 0.1].max())
        covered += found.interval[0] <= 0.5 <= found.interval[1]
    assert 270 <= covered < (300 if subjects == 150 else 301)


@pytest.mark.parametrize("sizes", [[40] * 5, [100, 40, 20, *[3] * 10]], ids=["few", "uneven"])
def test_a_share_covers_the_truth_when_groups_differ(sizes):
    random, groups, covered = np.random.default_rng(0), np.arange(len(sizes)).repeat(sizes), 0
    for _ in range(200):
        low, high = share(
            random.random(len(groups)) < random.beta(8, 2, len(sizes))[groups], groups
        ).interval
        covered += low <= 0.8 <= high
    assert covered >= 180
