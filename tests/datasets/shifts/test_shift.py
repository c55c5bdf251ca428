from typing import get_args

import numpy as np
import pytest
from PIL import Image

from cbmtune.cluster.errors import UserError
from cbmtune.datasets.api import import_data
from cbmtune.datasets.dataset import BUILTIN, open_dataset
from cbmtune.datasets.folds import validation_sets
from cbmtune.datasets.shifts.corruptions import Corruption, corrupt
from cbmtune.datasets.shifts.shift import Shift, shifted


@pytest.fixture(scope="module")
def digits():
    return open_dataset(BUILTIN)


@pytest.mark.parametrize("name", get_args(Corruption))
def test_a_corruption_grows_with_its_severity(name):
    coarse = np.random.default_rng(0).integers(200, size=(32, 32, 3), dtype=np.uint8)
    view = np.asarray(Image.fromarray(coarse).resize((128, 128)))
    changed = [corrupt(view, name, severity, np.random.default_rng(0)) for severity in range(1, 6)]
    distances = [np.abs(each - view.astype(float)).mean() for each in changed]
    assert 0 < distances[0] < distances[1] < distances[2] < distances[3] < distances[4]


def test_shifted_pixels_never_replace_the_plain_ones(digits):
    plain = np.array(digits.pixels(8))
    bright = shifted(digits, Shift(corruption="brightness", severity=1))
    assert bright.pixels(8).min() == 26
    np.testing.assert_array_equal(open_dataset(BUILTIN).pixels(8), plain)
    assert shifted(digits, Shift()).fingerprint == digits.fingerprint != bright.fingerprint


def test_subsets_and_duplicates_keep_each_concept_with_its_values(digits):
    fewer = shifted(digits, Shift(concept_share=0.5, duplicate_share=0.67), seed=3)
    assert len(fewer.schema.concepts) == 3 + 2
    for name, values in zip(fewer.schema.columns, fewer.concepts.T, strict=True):
        original = digits.schema.columns.index(name.replace(" (copy)", ""))
        np.testing.assert_array_equal(values, digits.concepts[:, original])


@pytest.mark.parametrize("agreement", [0.9, 0.5])
def test_an_attribute_follows_the_label_at_the_given_rate(digits, agreement):
    biased = shifted(digits, Shift(attribute="has_4_or_9", agreement=agreement))
    for label in (0, 1):
        assert (biased.concepts[biased.labels == label, 3] == label).mean() == pytest.approx(
            agreement, abs=0.01
        )
    last = digits.ids.tolist().index(biased.ids[-1])
    expected = digits.pixels(8)[digits.offsets[last] : digits.offsets[last + 1]]
    np.testing.assert_array_equal(biased.pixels(8)[biased.offsets[-2] :], expected)


def test_backgrounds_take_a_classs_colour(tmp_path, digits):
    random = np.random.default_rng(0)
    Image.fromarray(np.pad(np.full((4, 4), 255, np.uint8), 2)).save(tmp_path / "mask.png")
    for number in range(200):
        Image.fromarray(random.integers(256, size=(8, 8), dtype=np.uint8)).save(
            tmp_path / f"{number}.png"
        )
    rows = "".join(f"{number},mask,{number % 2},{number % 3 == 0}\n" for number in range(200))
    (tmp_path / "t.csv").write_text(f"id,m,label,c\n{rows}")
    options = {
        "images": "{id}.png",
        "mask": "{m}.png",
        "cut": False,
        "label": "label",
        "concepts": ["c"],
    }
    plain = open_dataset(import_data(tmp_path / "t.csv", out=tmp_path / "data", **options).uri)
    pixels = shifted(plain, Shift(background=0.8)).pixels(8)
    np.testing.assert_array_equal(pixels[:, 2:6, 2:6], plain.pixels(8)[:, 2:6, 2:6])
    assert ((pixels[:, 0, 0, 0] == 0) == plain.labels).mean() == pytest.approx(0.8, abs=0.1)
    with pytest.raises(UserError, match="needs masks"):
        shifted(digits, Shift(background=0.8))


def test_repeated_and_monte_carlo_folds(digits):
    repeated = validation_sets(digits, 3, 0, repeats=2)
    assert (np.bincount(np.concatenate(repeated)) == 2).all()
    drawn = validation_sets(digits, 4, 0, holdout=0.3)
    assert [len(subjects) for subjects in drawn] == [180] * 4
    assert len({tuple(subjects) for subjects in repeated + drawn}) == 10
    for subjects in drawn:
        assert digits.labels[subjects].mean() == pytest.approx(digits.labels.mean(), abs=0.02)
