"""Ridge regression and its held-out predictions, against refits by scikit-learn."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge

from cbmtune.cbm.training import ridge


def problem(subjects, width):
    random = np.random.default_rng(0)
    x = random.normal(size=(subjects, width)) * random.uniform(1, 3, width) + 5
    y = x[:, :3] + random.normal(size=(subjects, 3))
    return x.astype(np.float32), y.astype(np.float32)


def refit(x, y, scaled_on, penalty):
    scale = scaled_on.std(0) * x.shape[1] ** 0.5
    model = Ridge(penalty).fit(x / scale, y)
    return lambda new: model.predict(new / scale)


@pytest.mark.parametrize(
    ("subjects", "width", "size"), [(30, 80, 1), (30, 80, 4), (90, 6, 1), (90, 6, 25)]
)
def test_held_out_predictions_are_those_of_a_refit_without_the_group(
    subjects, width, size, monkeypatch
):
    monkeypatch.setattr(ridge, "_PENALTIES", [0.3])
    monkeypatch.setattr(ridge, "_CHUNK", 16)
    x, y = problem(subjects, width)
    groups = np.random.default_rng(1).permutation(subjects) // size
    fit = ridge.fit_ridge(x, np.arange(subjects), y, groups)
    assert fit.model(x) == pytest.approx(refit(x, y, x, 0.3)(x), abs=2e-3)
    for group in np.unique(groups):
        out = groups == group
        expected = refit(x[~out], y[~out], x, 0.3)(x[out]) + y.mean(0) - y[~out].mean(0)
        assert fit.held_out[out] == pytest.approx(expected, abs=5e-3)


def test_a_patients_near_copies_do_not_pass_for_skill():
    random = np.random.default_rng(0)
    x = np.repeat(random.normal(size=(100, 300)), 3, 0) + random.normal(0, 0.05, (300, 300))
    y, everyone = np.repeat(random.integers(2, size=(100, 1)), 3, 0).astype(float), np.arange(300)

    def skill(groups):
        held_out = ridge.fit_ridge(x.astype(np.float32), everyone, y, groups).held_out
        return np.corrcoef(held_out[:, 0], y[:, 0])[0, 1]

    assert skill(everyone) > 0.95
    assert abs(skill(everyone // 3)) < 0.3


def test_a_sparsely_recorded_target_is_fitted_on_its_own_subjects(monkeypatch):
    monkeypatch.setattr(ridge, "_PENALTIES", [0.3])
    x, y = problem(80, 10)
    recorded = x[:, 0] > 5
    y[~recorded, 0] = y[:, 2] = np.nan
    fit = ridge.fit_ridge(x, np.arange(80), y, np.arange(80))
    expected = refit(x[recorded], y[recorded, 0], x[recorded], 0.3)(x)
    assert fit.model(x)[:, 0] == pytest.approx(expected, abs=2e-3)
    assert not fit.model(x)[:, 2].any()
    assert np.isfinite(fit.held_out).all()


def test_large_data_holds_out_a_sample_of_whole_groups(monkeypatch):
    monkeypatch.setattr(ridge, "_HELD_OUT", 50)
    x, y = problem(400, 5)
    fit = ridge.fit_ridge(x, np.arange(400), y, np.arange(400) // 4)
    assert set(np.bincount(fit.sample // 4)) == {0, 4}
    assert len(fit.sample) == 52
    assert np.corrcoef(fit.held_out[:, 0], y[fit.sample, 0])[0, 1] > 0.6


@pytest.mark.parametrize("groups", [np.zeros(20), np.arange(20)])
def test_constant_features_give_the_mean(groups):
    _, y = problem(20, 4)
    fit = ridge.fit_ridge(np.ones((20, 4), np.float32), np.arange(20), y, groups)
    assert fit.model(np.ones((1, 4)))[0] == pytest.approx(y.mean(0), abs=1e-5)
    assert fit.held_out == pytest.approx(np.tile(y.mean(0), (20, 1)), abs=1e-4)


def test_with_enough_subjects_a_noisy_target_gets_a_stronger_penalty(monkeypatch):
    x, y = problem(200, 100)
    y[:, 0], y[:, 1] = x[:, 0], np.random.default_rng(1).normal(size=200)
    everyone, sizes = np.arange(200), []
    for least in (201, 200):
        monkeypatch.setattr(ridge, "_OWN_PENALTY", least)
        sizes.append(np.abs(ridge.fit_ridge(x, everyone, y, everyone).model.weight[:, 1]).sum())
    assert sizes[1] < sizes[0] / 3
