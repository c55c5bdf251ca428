import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.metrics import roc_curve

from cbmtune.tuning.stats.bootstrap import draw_counts
from cbmtune.tuning.stats.diagnostic_rates import sensitivity_at, share


@pytest.mark.parametrize("hits", [0, 7, 20])
def test_a_share_has_wilsons_interval_and_copies_in_a_group_do_not_narrow_it(hits):
    own, wanted = np.arange(20) < hits, binomtest(hits, 20).proportion_ci(method="wilson")
    assert share(own, np.arange(20)).interval == pytest.approx(wanted, abs=1e-6)
    assert share(own.repeat(3), np.arange(20).repeat(3)).interval == pytest.approx(wanted, abs=1e-6)


def test_sensitivity_at_a_specificity_is_on_the_curve_and_its_interval_covers_the_truth():
    random, truth, covered = np.random.default_rng(0), np.arange(150) < 50, 0
    counts = draw_counts(np.arange(150), random)
    for _ in range(100):
        scores = random.normal(truth * 1.2816).round(2)  # The true sensitivity is then 0.5.
        found = sensitivity_at(0.9, truth, scores, counts)
        false, true, _ = roc_curve(truth, scores, drop_intermediate=False)
        assert found.value == pytest.approx(true[false <= 0.1].max())
        covered += found.interval[0] <= 0.5 <= found.interval[1]
    assert 90 <= covered < 100
