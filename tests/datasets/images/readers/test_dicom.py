import numpy as np
import pytest
from pydicom import Dataset, uid

RAMP = np.arange(256, dtype=np.uint8).reshape(16, 16)


def item(**attributes):
    (own := Dataset()).update(attributes)
    return [own]


def shown(study, pixels, size=16, **header):
    data = study.files(lambda name, _: study.dicom(name, pixels, **header))
    return data.pixels(size)[: data.offsets[1], ..., 0]


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ({"WindowCenter": 128, "WindowWidth": 256}, RAMP // 2),
        ({"WindowCenter": [64, 9], "WindowWidth": [128, 9]}, RAMP // 2 * (255 / 127)),
        ({"WindowCenter": 128, "WindowWidth": 0}, RAMP // 2),
        ({"WindowCenter": "", "WindowWidth": ""}, RAMP // 2),
        ({"syntax": uid.DeflatedExplicitVRLittleEndian}, RAMP // 2),
        (
            {"WindowCenter": 64, "WindowWidth": 40, "VOILUTFunction": "SIGMOID"},
            255 / (1 + np.exp(-(RAMP // 2 - 64.0) / 10)),
        ),
        (
            {
                "VOILUTSequence": item(
                    LUTDescriptor=[128, 0, 16],
                    LUTData=(np.arange(128, dtype="<u2") * 257).tobytes(),
                )
            },
            RAMP // 2,
        ),
    ],
)
def test_an_8_bit_image_is_windowed_and_never_stretched(study, header, expected):
    np.testing.assert_allclose(shown(study, RAMP // 2, **header)[0], expected, atol=0.51)


def test_enhanced_files_have_their_window_rescale_and_spacing_in_functional_groups(study):
    shared = item(
        FrameVOILUTSequence=item(WindowCenter=40, WindowWidth=400),
        PixelMeasuresSequence=item(PixelSpacing=[1, 2]),
    )
    per_frame = [
        item(PixelValueTransformationSequence=item(RescaleSlope=slope, RescaleIntercept=-1000))[0]
        for slope in (1, 2)
    ]
    views = shown(
        study,
        np.uint16([1020, 530])[:, None, None] * np.ones((16, 8), np.uint16),
        Modality="CT",
        SharedFunctionalGroupsSequence=shared,
        PerFrameFunctionalGroupsSequence=per_frame,
    )
    assert [np.unique(view).tolist() for view in views] == [[115], [141]]


@pytest.mark.parametrize("tag", ["PixelSpacing", "ImagerPixelSpacing", "PixelAspectRatio"])
@pytest.mark.parametrize(("tall", "wide"), [(1, 2), (4, 1)])
def test_a_disc_stays_round_whatever_the_pixel_spacing(study, tag, tall, wide):
    y, x = np.mgrid[-32 + tall / 2 : 32 : tall, -32 + wide / 2 : 32 : wide]
    disc = np.uint8(255) * (np.hypot(x, y) < 20)
    lit = shown(study, disc, 64, **{tag: [tall, wide]})[0] > 127
    assert (lit.any(axis=0).sum(), lit.any(axis=1).sum()) == (40, 40)
