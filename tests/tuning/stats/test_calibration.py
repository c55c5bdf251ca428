"""A quick form of benchmarks/calibration.py, on samples of the built-in data."""

import runpy
from pathlib import Path

import pytest

from cbmtune.datasets.dataset import BUILTIN

BENCHMARK = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/calibration.py"))
SPACE = BENCHMARK["SPACE"] | {"encoder": "tiny", "size": 8, "zoom": 1, "fusion": "mean"}
SPACE |= {"epochs": [1, 2, 4], "lr": {"log": [3e-3, 1]}}


@pytest.mark.parametrize(("positives", "shuffled"), [(50, False), (6, True)])
def test_the_corrected_score_is_near_the_truth_and_the_raw_one_is_not(positives, shuffled):
    scenario = BENCHMARK["Scenario"](BENCHMARK["singles"](100 - positives, positives))
    spec = {"trials": 12, "space": SPACE}
    results = [BENCHMARK["trial"](BUILTIN, scenario, spec, shuffled, seed) for seed in range(10)]
    verdict = BENCHMARK["Verdict"].of(results)
    assert abs(verdict.error) <= 0.02 + 2 * verdict.standard_error
    assert verdict.covered >= 9
    assert verdict.raw_error > verdict.error + 0.02
