import numpy as np
import pytest
from PIL import Image, ImageFilter

from cbmtune.cluster.errors import UserError
from cbmtune.datasets.images.preparation import pair_masks


def pages(study, name, frames):
    first, *others = map(Image.fromarray, frames)
    study.save(name, first, format="TIFF", save_all=True, append_images=others)


def with_masks(study, frames, masks, /, **options):
    def write(name, _):
        pages(study, name, frames)
        pages(study, f"{name}.mask", masks)

    return study.files(write, mask="{id}.img.mask", **options)


def test_each_marked_frame_is_cut_around_its_own_mask(study):
    frames = np.random.default_rng(0).integers(256, size=(9, 40, 40), dtype=np.uint8)
    masks = np.zeros_like(frames)
    masks[0, :8, :8] = masks[1, 20:28, 30:38] = 1
    data = with_masks(study, frames, masks, mask_margin=0, frames=2)
    np.testing.assert_array_equal(
        data.pixels(8)[:2, ..., 0], [frames[0, :8, :8], frames[1, 20:28, 30:38]]
    )
    assert with_masks(study, frames, masks[:1]).offsets.tolist() == [0, 9, 18]
    with pytest.raises(UserError, match="a mask of 2 frames for an image of 9"):
        with_masks(study, frames, masks[:2])


@pytest.mark.parametrize(
    "labels",
    [
        np.uint16([1, 1000]),
        np.uint8([1, 200]),
        np.int32([2, 70_000]),
        np.uint8([[0, 0, 64], [255] * 3]),
    ],
)
def test_every_label_of_a_label_map_is_marked(study, labels):
    mask = np.zeros((16, 16, *labels.shape[1:]), labels.dtype)
    mask[:2, :2], mask[8:12, 8:12] = labels
    data = with_masks(study, [np.zeros((16, 16), np.uint8)], [mask], cut=False)
    assert data.masks(16)[0].sum() == 20


def test_a_soft_edge_is_an_outline_but_a_picture_is_not(study):
    picture = study.image("a.png", shape=(64, 64))
    square = Image.fromarray(np.pad(np.full((32, 32), 255, np.uint8), 16))
    soft = np.asarray(square.filter(ImageFilter.GaussianBlur(3)))
    assert 32**2 < with_masks(study, [picture], [soft], cut=False).masks(64)[0].sum() < 40**2
    with pytest.raises(UserError, match="mask: a picture, and not a mask"):
        with_masks(study, [picture], [picture])


def test_masks_go_with_the_image_that_they_are_named_after():
    images = ["7_side.png", "7_1.png", "7_10.png"]
    masks = ["7_1_a.png", "7_1_b.png", "7_10_a.png", "7_side_a.png"]
    assert pair_masks(images, masks) == [masks[3:], masks[:2], masks[2:3]]
    assert pair_masks(images[:2], ["x.png", "y.png"]) == [["x.png"], ["y.png"]]
    with pytest.raises(UserError, match=r"7_side\.png has no mask"):
        pair_masks(images[:2], masks[:2])
