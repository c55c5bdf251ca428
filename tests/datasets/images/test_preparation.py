import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

from cbmtune.cluster.errors import UserError
from cbmtune.datasets.format.shards import decode_shard
from cbmtune.datasets.images.preparation import load_subject
from cbmtune.datasets.images.steps import DECODER, Preparation

RAMP = np.linspace(0, 255, 256).round().astype(np.uint8).reshape(16, 16)
GREY = RAMP[..., None].repeat(3, axis=2)
COLOUR = np.dstack([RAMP, RAMP.T, 255 - RAMP])


def load(path, size=16, masks=(), **steps):
    steps = {"decoder": DECODER, "window": "image"} | steps
    return load_subject([path], Preparation(**steps), size, masks)


def stored_bytes(data):
    shards = Path(data.uri).glob("parts/views-*")
    return b"".join(view for shard in shards for view in decode_shard(shard.read_bytes(), "views"))


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("rgb.png", Image.fromarray(COLOUR), COLOUR),
        ("rgb.bmp", Image.fromarray(COLOUR), COLOUR),
        ("rgb.tif", Image.fromarray(COLOUR), COLOUR),
        ("rgb.ppm", Image.fromarray(COLOUR), COLOUR),
        ("grey.pgm", Image.fromarray(RAMP), GREY),
        ("16.pgm", Image.fromarray(RAMP.astype(np.uint16) * 16), GREY),
        ("grey.png", Image.fromarray(RAMP), GREY),
        ("opaque.png", Image.fromarray(COLOUR).convert("RGBA"), COLOUR),
        ("clear.png", Image.fromarray(np.dstack([COLOUR, 0 * RAMP])), 0 * COLOUR),
        ("palette.png", Image.fromarray(COLOUR).quantize(256), COLOUR),
        ("16.png", Image.fromarray(RAMP.astype(np.uint16) * 257), GREY),
        ("12-in-16.tif", Image.fromarray(RAMP.astype(np.uint16) * 16), GREY),
        ("float.tif", Image.fromarray(RAMP.astype(np.float32) / 255), GREY),
        ("bits.png", Image.fromarray(RAMP > 127), (GREY > 127) * 255),
    ],
)
@pytest.mark.parametrize("decoder", [1, 2])
def test_every_kind_of_image_gives_its_pixels(study, name, image, expected, decoder):
    np.testing.assert_array_equal(load(study.save(name, image), decoder=decoder)[0], expected)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
def test_exif_rotation_is_applied(study, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = study.save(name, Image.fromarray(np.rot90(RAMP)), exif=exif)
    np.testing.assert_allclose(load(path)[0], GREY, atol=8)


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_is_stored_as_it_is_but_for_its_metadata(study, progressive):
    study.columns(id=[1, 2])
    exif = Image.Exif()
    exif[0x010E] = "Jane Doe"
    image = Image.fromarray(COLOUR)
    path = study.save("1.jpg", image, exif=exif, comment="Jane Doe", progressive=progressive)
    path.write_bytes(path.read_bytes() + b"Jane Doe")
    study.image("2.jpg")
    data = study.load(images="{id}.jpg")
    assert stored_bytes(data).startswith(b"\xff\xd8") and b"Jane" not in stored_bytes(data)
    np.testing.assert_array_equal(data.pixels(16)[0], np.asarray(Image.open(path)))


@pytest.mark.parametrize(
    ("pixels", "colours", "header", "expected"),
    [
        (RAMP, "MONOCHROME2", {}, GREY),
        (RAMP, "MONOCHROME1", {}, 255 - GREY),
        (COLOUR, "RGB", {}, COLOUR),
        (RAMP.astype(np.int16) * 8 - 1000, "MONOCHROME2", {}, GREY),
        (
            RAMP.astype(np.uint16),
            "MONOCHROME2",
            {"WindowCenter": 64, "WindowWidth": 128},
            np.minimum(GREY * (255 / 127), 255),
        ),
    ],
)
@pytest.mark.parametrize("decoder", [1, 2])
def test_dicom_is_shown_as_a_viewer_would(study, pixels, colours, header, expected, decoder):
    path = study.dicom("IM0001", pixels, colours, **header)
    np.testing.assert_allclose(load(path, decoder=decoder)[0], expected, atol=1)


def test_frames_become_evenly_spaced_views_and_headers_are_dropped(study):
    study.columns(id=[1, 2])
    frames = np.arange(10, dtype=np.uint8)[:, None, None] + np.zeros((16, 16), np.uint8)
    study.dicom("1.x", frames, "MONOCHROME2")
    pages = [Image.fromarray(frame + 100) for frame in frames[:3]]
    study.save("2.x", pages[0], format="TIFF", save_all=True, append_images=pages[1:])
    data = study.load(images="{id}.x", frames=5)
    assert data.pixels(8)[:, 0, 0, 0].tolist() == [1, 3, 5, 7, 9, 100, 101, 102]
    assert b"Jane" not in stored_bytes(data)
    assert study.findings(images="{id}.x", frames=5)["frames-skipped"] == ("1 (5 skipped)",)


def box_mask(study, name, box, size=(100, 80), level=255):
    mask = Image.new("L", size)
    mask.paste(level, box)
    return study.save(name, mask)


@pytest.mark.parametrize(
    ("boxes", "level", "cut"),
    [
        ([(40, 30, 60, 40)], 255, np.s_[20:50, 35:65]),
        ([(0, 0, 20, 10)], 1, np.s_[:30, :30]),
        ([(40, 30, 45, 35), (55, 35, 60, 40)], 255, np.s_[20:50, 35:65]),
    ],
)
def test_a_mask_cuts_a_square_with_a_margin(study, boxes, level, cut):
    pixels = study.image("a.png", shape=(80, 100, 3))
    masks = [box_mask(study, f"{at}.png", box, level=level) for at, box in enumerate(boxes)]
    np.testing.assert_array_equal(load(study.folder / "a.png", 30, masks, cut=True)[0], pixels[cut])


def test_masks_can_be_kept_beside_whole_images(study):
    study.columns(id=[1, 2])
    box_mask(study, "1_mask.png", (2, 0, 6, 3), size=(12, 12))
    data = study.load(images="{id}*.png", mask="{id}_mask.png", cut=False)
    assert data.masks(12).sum(axis=(1, 2)).tolist() == [12, 0]
    assert data.masks(12)[0, :3, 2:6].all()
    with pytest.raises(UserError, match="has no masks"):
        study.load().masks(12)


def test_squares_and_crops(study):
    pixels = study.image("a.png", shape=(8, 16, 3))
    path = study.folder / "a.png"
    np.testing.assert_array_equal(load(path, 8, square="crop")[0], pixels[:, 4:12])
    np.testing.assert_array_equal(load(path)[0], np.pad(pixels, [(4, 4), (0, 0), (0, 0)]))
    np.testing.assert_array_equal(load(path, 6, crop=(1, 2, 7, 8))[0], pixels[2:8, 1:7])


def test_patches_are_parts_of_the_image_and_follow_the_seed(study):
    y, x = np.mgrid[:224, :224].astype(np.uint8)
    path = study.save("a.png", Image.fromarray(np.dstack([y, x, 0 * x])))
    patches = load(path, 60, patches=4)
    corners = {tuple(patch[0, 0, :2]) for patch in patches}
    assert len(corners) == 4
    assert all((patch[-1, -1, :2] - patch[0, 0, :2] == 59).all() for patch in patches)
    assert corners != {tuple(patch[0, 0, :2]) for patch in load(path, 60, patches=4, seed=1)}


def test_ultrasound_preparation_removes_marks_and_surround(study):
    screen = Image.new("RGB", (640, 480))
    screen.paste((90, 90, 90), (200, 100, 500, 400))
    clean = load(study.save("clean.png", screen), 400, ultrasound=True)[0].astype(int)
    draw = ImageDraw.Draw(screen)
    draw.line((300, 200, 320, 200), "yellow", 2)
    draw.line((300, 300, 300, 320), "white", 2)
    draw.text((250, 420), "TI-RADS 5", "white")
    marked = load(study.save("marked.png", screen), 400, ultrasound=True)[0]
    assert np.abs(marked - clean).max() <= 8
    assert np.flatnonzero(clean[200, :, 0] > 45)[[0, -1]].tolist() == [50, 349]


@pytest.mark.parametrize(
    "steps",
    [
        {},
        {"size": 24, "square": "stretch"},
        {"crop": (5, 5, 90, 70), "mask": "{id}_*.png"},
        {"ultrasound": True},
        {"ultrasound": True, "mask": "{id}_*.png"},
        {"patches": 3, "seed": 4},
    ],
)
def test_raw_files_give_the_pixels_of_the_import(study, steps):
    study.columns(id=[1, 2])
    for name in ("1_a", "1_b", "2_a"):
        study.image(f"{name}.jpg", shape=(80, 100, 3))
        box_mask(study, f"{name}.png", (30, 30, 50, 60))
    data = study.load(images="{id}_*.jpg", **steps)
    carried = Preparation.model_validate_json(data.preparation.model_dump_json())
    paths, masks = (sorted(study.folder.glob(f"1_*.{suffix}")) for suffix in ("jpg", "png"))
    raw = load_subject(paths, carried, 20, masks if "mask" in steps else ())
    np.testing.assert_array_equal(raw, data.pixels(20)[: data.offsets[1]], strict=True)


def test_bad_images_and_masks_are_named(study):
    study.image("a.png")
    path = study.folder / "a.png"
    wrong_size = box_mask(study, "m.png", (0, 0, 5, 5))
    empty = study.save("e.png", Image.new("L", (12, 12)))
    (study.folder / "short.png").write_bytes(path.read_bytes()[:200])
    for message, attempt in {
        "needs its mask": lambda: load(path, cut=True),
        "m.png: a mask of": lambda: load(path, masks=[wrong_size], cut=True),
        "a.png: its mask is empty": lambda: load(path, masks=[empty], cut=True),
        "12 × 12 pixels do not hold the crop": lambda: load(path, crop=(0, 0, 13, 5)),
        "short.png: .*truncated": lambda: load(study.folder / "short.png"),
        "none.png: No such file": lambda: load(study.folder / "none.png"),
        "2 images with 1 masks": lambda: load_subject([path] * 2, Preparation(), 8, [empty]),
    }.items():
        with pytest.raises(UserError, match=message):
            attempt()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [8001, 12_000, 100_000])
def test_a_huge_image_is_refused_from_its_header(study, side):
    path = study.save("a.png", Image.new("L", (1, 1)))
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(UserError, match="larger than the limit of 64,000,000 pixels"):
        load(path)
