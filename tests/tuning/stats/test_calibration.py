"""A quick form of benchmarks/calibration.py, on samples of the built-in data."""

import runpy
from pathlib import Path

import pytest

from cbmtune.datasets.dataset import BUILTIN

BENCHMARK = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/calibration.py"))
SPACE = {"model": "coop", "fusion": "mean", "concept_layers": "none", "target_layers": "none"}
SPACE |= {"batch": 128, "epochs": [1, 2, 4, 8], "lr": {"log": [3e-3, 1]}}


@pytest.mark.parametrize("shuffled", [False, True], ids=["real", "shuffled"])
def test_the_corrected_score_is_near_the_truth_and_the_raw_one_is_not(shuffled):
    spec = {"trials": 12, "space": SPACE}
    results = [BENCHMARK["trial"](BUILTIN, 100, spec, shuffled, seed) for seed in range(10)]
    verdict = BENCHMARK["Verdict"].of(results)
    assert verdict.is_centred
    assert verdict.covered >= 8
    assert verdict.raw_error > verdict.error + 0.02
