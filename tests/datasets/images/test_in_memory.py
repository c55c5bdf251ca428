import io

import numpy as np
import pytest
import torch
from PIL import Image

from cbmtune.cluster.errors import UserError
from cbmtune.datasets.images.frames import File
from cbmtune.datasets.images.in_memory import as_files
from cbmtune.datasets.images.preparation import prepare
from cbmtune.datasets.images.steps import Preparation

PLAIN, DEEP = Preparation(size=32), Preparation(size=32, scales={"deep grey": (0, 4095)})
RGBA = np.random.default_rng(0).integers(256, size=(20, 30, 4), dtype=np.uint8)
GREY, TURNED = RGBA[..., 0], Image.Exif()
TURNED[0x0112] = 6


def seen(given, steps=PLAIN, masks=()):
    [file] = as_files(given, steps)
    return [(v.stored_hash, v.mask) for v in prepare(file, as_files(masks, steps, True), steps)]


@pytest.mark.parametrize(
    ("mode", "name", "options"),
    [
        ("RGB", "a.jpg", {"exif": TURNED, "dpi": (72, 300)}),
        ("CMYK", "a.jpg", {}),
        ("RGBA", "a.png", {"exif": TURNED}),
        ("L", "a.png", {"dpi": (100, 200)}),
        ("P", "a.png", {"transparency": 3}),
        ("RGB", "a.tif", {"exif": TURNED}),
        ("1", "a.bmp", {}),
        ("RGB", "a.webp", {}),
        ("I;16", "a.png", {}),
        ("F", "a.tif", {}),
    ],
)
def test_a_pil_image_is_read_as_its_file(tmp_path, mode, name, options):
    deep = mode in ("I;16", "F")
    image = Image.fromarray(GREY.astype(np.uint16) * 16 if deep else RGBA[..., :3])
    image.convert(mode).save(path := tmp_path / name, **options)
    steps = DEEP if deep else PLAIN
    with Image.open(path) as opened:
        uploaded = Image.open(io.BytesIO(path.read_bytes()))
        for given in (opened, opened.copy(), uploaded):
            assert seen(given, steps) == seen(path, steps)


def test_a_pil_image_that_was_changed_is_not_read_from_its_file(tmp_path):
    Image.fromarray(GREY).save(path := tmp_path / "a.png")
    with Image.open(path) as image:
        image.paste(0, (0, 0, 9, 9))
        assert seen(image) == seen(np.asarray(image)) != seen(path)


@pytest.mark.parametrize("values", [GREY, RGBA, RGBA[..., :3], GREY.astype(np.uint16) * 16])
def test_an_array_and_its_mask_are_read_as_their_files(tmp_path, values):
    Image.fromarray(values).save(path := tmp_path / "a.png")
    Image.fromarray(inside := GREY > 99).save(mask := tmp_path / "mask.png")
    expected = seen(path, DEEP, mask)
    for marks in (
        inside,
        inside * 255,
        inside.astype(np.uint8)[..., None],
        torch.tensor(inside * 1.0),
    ):
        assert seen(values, DEEP, marks) == expected
    assert (
        as_files(np.array([str(path)]), DEEP) == as_files(tmp_path.glob("a*"), DEEP) == [File(path)]
    )


@pytest.mark.parametrize(
    ("given", "steps", "cause"),
    [
        (RGBA.transpose(2, 0, 1), PLAIN, "axes are unclear"),
        (np.stack([GREY] * 6), PLAIN, "axes are unclear"),
        (RGBA[None], PLAIN, "axes are unclear"),
        (GREY[:0], PLAIN, "axes are unclear"),
        (GREY / 255, PLAIN, "float64 from 0 to 1, so it is unclear which value is white"),
        (GREY.astype(int), PLAIN, "which value is white"),
        (RGBA / 255, DEEP, "which value is white"),
        (GREY / 255, DEEP, "training images from 0 to 4095"),
        (torch.ones(9, 9, requires_grad=True), PLAIN, "detach"),
        (GREY.tolist(), PLAIN, "is a list"),
        (b"\x89PNG", PLAIN, "is a bytes"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_could_mean_several_things_is_refused(given, steps, cause):
    with pytest.raises(UserError, match=f"image-1.*{cause}"):
        as_files(given, steps)


def test_a_pil_image_of_several_frames_is_refused(tmp_path):
    first, second = Image.fromarray(GREY), Image.fromarray(GREY[::-1])
    first.save(path := tmp_path / "clip.tif", save_all=True, append_images=[second])
    with Image.open(path) as clip, pytest.raises(UserError, match="several frames"):
        as_files(clip, PLAIN)
