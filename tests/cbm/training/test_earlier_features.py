from dataclasses import replace

import numpy as np
import pytest

from cbmtune.cbm.config import Config
from cbmtune.cbm.devices import CPU
from cbmtune.cbm.encoders.encoder import Encoder
from cbmtune.cbm.encoders.pretrained import Pretrained
from cbmtune.cbm.training.features import FeatureCache
from cbmtune.datasets.shifts.shift import Shift, shifted


@pytest.fixture
def encode(tmp_path, monkeypatch):
    """Gives a data set's features, and how many views the encoder was shown for them."""
    shown, frozen = [], Encoder.frozen

    def counted(self, views, *rest):
        shown.append(len(views))
        return frozen(self, views, *rest)

    def run(dataset, cache="cache", **settings):
        shown.clear()
        monkeypatch.setenv("CBM_TUNE_CACHE", str(tmp_path / cache))
        config = Config(**{"encoder": "tiny", "size": 8} | settings)
        features = FeatureCache(dataset, "float32", CPU)
        return features.readings(config, Pretrained(architecture="tiny")).rows, sum(shown)

    monkeypatch.setattr(Encoder, "frozen", counted)
    return run


@pytest.fixture
def part(digits):
    return replace(digits.where(np.arange(len(digits)) % 3 > 0), fingerprint="part")


def test_grown_data_encodes_only_its_new_views(encode, digits, part):
    encode(part)
    rows, shown = encode(digits)
    assert shown == (~np.isin(digits.view_hashes, part.view_hashes)).sum() > 0
    np.testing.assert_allclose(rows, encode(digits, "empty")[0], atol=1e-5)


def test_other_pixels_or_settings_are_encoded_anew(encode, digits):
    views = encode(digits)[1]
    assert encode(digits, mirror=True)[1] == views
    assert encode(shifted(digits, Shift(corruption="fog", severity=5), 0))[1] == views


@pytest.mark.parametrize("lost", ["rows/*.rows", "journals/*/*"])
def test_a_damaged_cache_is_not_read(encode, digits, part, tmp_path, lost):
    encode(part)
    for path in (tmp_path / "cache").glob(lost):
        path.write_bytes(path.read_bytes()[:-5])
    assert encode(digits)[1] == len(digits.view_hashes)
