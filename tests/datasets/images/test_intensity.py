import json

import numpy as np
import pytest
from PIL import Image

from cbmtune.cluster.errors import UserError
from cbmtune.datasets.images.preparation import load_subject
from cbmtune.datasets.images.steps import Preparation

RAMP = np.arange(256).reshape(16, 16)
SOFT_TISSUE = {"WindowCenter": 40, "WindowWidth": 400}


def ct(study, units, **header):
    """Writes an even patch of `units[number]` Hounsfield units. A list gives each its own tag."""

    def write(name, number):
        own = {
            key: value[number] if isinstance(value, list) else value
            for key, value in header.items()
        }
        stored = np.full((16, 16), units[number] + 1024, np.uint16)
        study.dicom(name, stored, Modality="CT", RescaleSlope=1, RescaleIntercept=-1024, **own)

    return write


def deep(study, frames):
    return lambda name, n: study.save(name, Image.fromarray(frames[n].astype("u2")), format="PNG")


def greys(data):
    return data.pixels(16).mean(axis=(1, 2, 3)).round().tolist()


@pytest.mark.parametrize(
    ("header", "options", "expected"),
    [
        (SOFT_TISSUE, {}, [115, 141, 115]),
        ({"WindowCenter": [40, 40, -600], "WindowWidth": [400, 400, 1500]}, {}, [115, 141, 115]),
        ({"WindowCenter": [0, 40, 80], "WindowWidth": 320}, {}, [115, 141, 115]),
        (SOFT_TISSUE, {"window": "40,80"}, [65, 194, 65]),
        (SOFT_TISSUE, {"window": "dataset"}, [0, 255, 0]),
        ({"WindowCenter": 40, "WindowWidth": 0}, {}, [0, 255, 0]),
        ({}, {}, [0, 255, 0]),
    ],
)
def test_equal_hounsfield_units_are_equally_bright(study, header, options, expected):
    assert greys(study.files(ct(study, [20, 60, 20], **header), 3, **options)) == expected


def test_deep_pictures_share_the_range_of_the_development_subjects(study):
    data = study.files(deep(study, [1000 + RAMP, 1255 + RAMP]))
    assert data.preparation.scales == {"deep grey": (1000, 1510)}
    np.testing.assert_allclose(data.pixels(16)[1, ..., 0], (255 + RAMP) / 2, atol=0.5)
    study.table([["id", "y", "c", "part"], [0, 0, 0, "train"], [1, 1, 1, "external"]])
    sealed = study.load(images="{id}.img", split="part")
    assert sealed.preparation.scales == {"deep grey": (1000, 1255)}


def test_a_faulty_pixel_or_image_does_not_darken_the_others(study):
    frames = [np.tile(RAMP * 16, (4, 4)) for _ in range(10)]
    frames[3][0, 0] = frames[7][:20] = 65535
    assert study.files(deep(study, frames), 10).preparation.scales == {"deep grey": (0, 4080)}


def test_mr_is_scaled_file_by_file_and_its_slices_alike(study):
    def write(name, number):
        study.dicom(name, (np.stack([RAMP, 2 * RAMP]) * 10**number).astype("u2"), Modality="MR")

    assert greys(study.files(write)) == [64, 128, 64, 128]
    assert greys(study.files(write, window="dataset")) == [6, 13, 64, 128]


def test_a_raw_file_gets_the_scale_of_the_training_data(study):
    data = study.files(ct(study, [20, 60]))
    carried = Preparation.model_validate_json(data.preparation.model_dump_json())
    raw = load_subject([study.folder / "1.img"], carried, 16)
    np.testing.assert_array_equal(raw, data.pixels(16)[1:])
    ct(study, [30], **SOFT_TISSUE)("new", 0)
    assert load_subject([study.folder / "new"], carried, 16).max() == 64
    deep(study, [RAMP])("other", 0)
    with pytest.raises(UserError, match=r"other: a deep grey image, and the training .* were CT"):
        load_subject([study.folder / "other"], carried, 16)


def test_like_takes_over_a_preparation_and_its_scale(study, tmp_path):
    first = study.files(ct(study, [20, 60]), crop="0,0,8,8")
    own = study.files(ct(study, [30, 40]))
    assert first.preparation.differences(own.preparation) == {
        "crop": ((0, 0, 8, 8), None),
        "CT scale": ((20, 60), (30, 40)),
    }
    alike = study.load(images="{id}.img", like=first.uri)
    assert greys(alike) == [64, 128] and not first.preparation.differences(alike.preparation)
    with pytest.raises(UserError, match="size is 99, but it is 512 in"):
        study.load(images="{id}.img", like=first.uri, size=99)
    with pytest.raises(UserError, match="holds no model or data set"):
        study.load(images="{id}.img", like=tmp_path)


def test_a_model_of_the_first_release_keeps_its_decoding(study, tmp_path):
    (tmp_path / "model.json").write_text(json.dumps({"preparation": {"size": 512}}))
    old, write = Preparation(), deep(study, [1000 + RAMP, 2000 + RAMP])
    assert "intensity scale" in old.differences(study.files(write).preparation)
    alike = study.files(write, like=tmp_path)
    assert greys(alike) == [128, 128] and not old.differences(alike.preparation)
    study.columns(id=[1, 2])
    assert not old.differences(study.load().preparation)
