"""Masks that are unlike a model's training outlines."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from cbmtune.cbm.saved.outlines import SIZE, Outlines
from cbmtune.datasets.images.frames import File
from cbmtune.datasets.images.preparation import prepare, square_mask
from cbmtune.datasets.images.steps import Preparation


def traced(random):
    """A lesion's wavy outline."""
    angles = np.linspace(0, 2 * np.pi, 90)
    waves = sum(
        random.normal(0, 0.05) * np.cos(n * angles + random.random() * 6) for n in range(2, 8)
    )
    points = (1 + waves) * random.uniform(30, 70, (2, 1)) * [np.cos(angles), np.sin(angles)]
    return drawn("polygon", (points.T + SIZE / 2).ravel().tolist())


def drawn(shape, points, angle=0):
    image = Image.new("L", (SIZE, SIZE))
    getattr(ImageDraw.Draw(image), shape)(points, 255)
    return np.asarray(image.rotate(angle)) > 0


@pytest.fixture(scope="module")
def masks():
    random = np.random.default_rng(0)
    return [traced(random) for _ in range(200)]


BOX = (70, 90, 190, 170)
SPECKLE = drawn("ellipse", BOX) & (np.random.default_rng(0).random((SIZE, SIZE)) < 0.7)


@pytest.mark.parametrize(
    ("mask", "as_shape", "as_place"),
    [
        (drawn("ellipse", BOX), "is an ellipse", ""),
        (drawn("ellipse", BOX, 30), "is an ellipse", ""),
        (drawn("rectangle", BOX), "is a box", ""),
        (drawn("rectangle", (80, 80, 170, 170), 25), "is a box", ""),
        (np.zeros((SIZE, SIZE), bool), "empty", ""),
        (drawn("point", (9, 9)), "has too smooth", ""),
        (~drawn("ellipse", BOX), "border", "border"),
        (SPECKLE, "ragged", "ragged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_kinds_of_mask_are_named(masks, mask, as_shape, as_place):
    assert as_shape in Outlines.of(masks[:60], reads_shape=True).fault(mask)
    fault = Outlines.of(masks[:60], reads_shape=False).fault(mask)
    assert as_place in fault and bool(fault) == bool(as_place)


@pytest.mark.parametrize("learnt", [15, 100])
def test_new_outlines_of_the_same_kind_pass(masks, learnt):
    outlines = Outlines.of(masks[:learnt], reads_shape=True)
    assert sum(bool(outlines.fault(mask)) for mask in masks[100:]) <= 3


def test_a_model_that_learnt_from_boxes_takes_boxes(masks):
    boxes = [drawn("rectangle", (60, 60 + n, 200 - n, 190)) for n in range(0, 60, 4)]
    outlines = Outlines.of(boxes, reads_shape=True)
    assert not outlines.fault(drawn("rectangle", BOX))
    assert outlines.fault(masks[0])


def test_on_breast_ultrasound(real_data, tmp_path):
    """Learns from every second lesion, and is given 40 of the others with each kind of mask."""
    files = sorted(real_data.glob("breast_usg/*/case???_tumor.png"))

    def seen(file, change=None):
        scan, mask = file.with_name(file.name.replace("_tumor", "")), Image.open(file).convert("L")
        if change:
            change(mask).save(file := tmp_path / "mask.bmp")
        [view] = prepare(File(scan), [File(file)], steps := Preparation(cut=True))
        return square_mask(view.mask, SIZE, steps)

    def filled(shape):
        def change(mask):
            getattr(ImageDraw.Draw(own := Image.new("L", mask.size)), shape)(mask.getbbox(), 255)
            return own

        return change

    outlines = Outlines.of(map(seen, files[::2]), reads_shape=True)
    refused = [
        sum(bool(outlines.fault(seen(file, change))) for file in files[1:80:2])
        for change in (None, filled("ellipse"), filled("rectangle"), ImageOps.invert)
    ]
    assert refused[0] <= 1 and refused[1:] == [40, 40, 40]
