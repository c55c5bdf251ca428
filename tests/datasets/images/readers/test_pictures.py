import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from cbmtune.cluster.errors import UserError

RAMP = np.arange(256, dtype=np.uint16).reshape(16, 16)
COLOUR = np.dstack([RAMP, RAMP.T, 255 - RAMP])


@pytest.mark.parametrize("format", [".png", ".tif", ".ppm"])
def test_12_bit_colour_uses_the_whole_range(study, format):
    content = cv2.imencode(format, COLOUR[..., ::-1] * 16)[1].tobytes()
    data = study.files(lambda name, _: (study.folder / name).write_bytes(content))
    np.testing.assert_array_equal(data.pixels(16)[0], COLOUR)


def tiffs(study, values, **options):
    return study.files(lambda name, _: tifffile.imwrite(study.folder / name, values, **options))


def test_deep_colour_tiff_is_read_or_refused_but_never_cut_to_its_upper_bits(study):
    np.testing.assert_array_equal(tiffs(study, COLOUR * 16, byteorder=">").pixels(16)[0], COLOUR)
    with pytest.raises(UserError, match="separate planes"):
        tiffs(study, np.moveaxis(COLOUR, 2, 0), photometric="rgb", planarconfig="separate")
    with pytest.raises(UserError, match="rare kind of TIFF"):
        tiffs(study, COLOUR.astype("f4"), photometric="rgb")


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
def test_white_is_zero(study, dtype):
    data = tiffs(study, RAMP.astype(dtype), photometric="miniswhite")
    np.testing.assert_array_equal(data.pixels(16)[0, ..., 0], 255 - RAMP)


@pytest.mark.parametrize(
    ("sides", "options", "views"),
    [
        ([96, 32], {"subfiletype": 1}, 1),
        ([96, 48, 24], {}, 1),
        ([96, 32], {"tile": (16, 16)}, 1),
        ([96, 80, 96], {}, 3),
    ],
)
def test_the_levels_of_a_pyramid_are_no_views(study, sides, options, views):
    def write(name, _):
        with tifffile.TiffWriter(study.folder / name) as file:
            for page, side in enumerate(sides):
                own = options if page or "tile" in options else {}
                file.write(np.full((side, side), 9, np.uint8), metadata=None, **own)

    assert study.files(write).offsets[1] == views


@pytest.mark.parametrize("format", ["TIFF", "PNG"])
def test_unequal_resolutions_are_evened_out(study, format):
    white = Image.new("L", (8, 16), 255)
    data = study.files(lambda name, _: study.save(name, white, format=format, dpi=(100, 200)))
    assert data.pixels(16).min() == 255


@pytest.mark.parametrize("format", ["PNG", "WEBP"])
def test_each_frame_of_an_animation_is_a_view(study, format):
    first, *others = (Image.new("L", (8, 8), level) for level in (10, 20, 30))
    options = {"format": format, "save_all": True, "append_images": others, "lossless": True}
    data = study.files(lambda name, _: study.save(name, first, **options))
    assert data.pixels(8)[:3, 0, 0, 0].tolist() == [10, 20, 30]
