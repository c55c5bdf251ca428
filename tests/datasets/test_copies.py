import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

from cbmtune.datasets.copies import blank_views, copies_of, signatures
from cbmtune.datasets.dataset import open_dataset
from cbmtune.datasets.images import near_copies

SIDE = 160


def tissue(seed, side=SIDE, contrast=30):
    coarse = np.random.default_rng(seed).normal(120, contrast, (12, 12)).clip(0, 255)
    return Image.fromarray(coarse.astype(np.uint8)).resize((side, side))


def screen(seed):
    """A scanner's overlay, around a small scan or around nothing."""
    image = Image.new("L", (SIDE, SIDE))
    ImageDraw.Draw(image).rectangle((2, 2, SIDE - 3, SIDE - 3), outline=255, width=8)
    if seed is not None:
        image.paste(tissue(seed, 80, 15), (40, 40))
    return image


def vignette(seed):
    y, x = np.mgrid[-1 : 1 : SIDE * 1j, -1 : 1 : SIDE * 1j]
    return Image.fromarray(np.asarray(tissue(seed, contrast=6)) * (np.hypot(x, y) < 0.9))


def one_disc(seed):
    y, x = np.mgrid[-1:1:64j, -1:1:64j]
    noise = np.random.default_rng(seed).normal(0, 2, x.shape)
    return Image.fromarray((50 + 150 * (np.hypot(x, y) < 0.5) + noise).astype(np.uint8))


def smaller(image, scale=0.5):
    return image.resize([round(side * scale) for side in image.size])


def imported(study, originals, copies=(), **options):
    """The copies come last, as JPEG files of quality 60."""
    images = [*originals, *copies]

    def write(name, at):
        study.save(name, images[at], format="PNG" if at < len(originals) else "JPEG", quality=60)

    return study.files(write, len(images), **options)


@pytest.mark.parametrize("draw", [tissue, screen, vignette])
@pytest.mark.parametrize("count", [2, 5, 30])
def test_copies_join_their_originals_and_nobody_else(study, draw, count):
    originals = [draw(seed) for seed in range(count)]
    data = imported(study, originals, [smaller(originals[0]), originals[1]])
    assert data.groups.tolist() == [*map(str, range(count)), "0", "1"]


def test_the_forest_finds_copies_among_more_images_than_a_leaf_holds(study, monkeypatch):
    monkeypatch.setattr(near_copies, "_LEAF", 24)
    originals = [tissue(seed, 96) for seed in range(100)]
    data = imported(study, originals, [smaller(image) for image in originals])
    assert data.groups.tolist() == [*map(str, range(100))] * 2


def test_an_image_saved_many_times_is_one_group_but_a_common_shape_is_none(study):
    copies = [smaller(tissue(0), 1 - step / 30) for step in range(10)]
    assert len(set(imported(study, list(map(tissue, range(50))), copies).groups)) == 50
    assert len(set(imported(study, list(map(one_disc, range(30)))).groups)) == 30


def test_nearly_equal_shapes_are_told_apart_by_their_noise(study):
    def lesion(seed):
        y, x = np.mgrid[-1:1:128j, -1:1:128j]
        skin = 180 - 80 * (np.hypot(x, y) < 0.2 + seed // 2 / 15)
        noise = np.random.default_rng(seed).normal(0, 4, x.shape)
        return Image.fromarray(((skin + noise) * (np.hypot(x, y) < 0.95)).astype(np.uint8))

    assert len(set(imported(study, list(map(lesion, range(12)))).groups)) == 12


def test_a_few_images_from_another_scanner_stay_apart(study):
    images = [*map(tissue, range(30)), *map(screen, range(100, 103))]
    assert len(set(imported(study, images).groups)) == 33


@pytest.mark.parametrize("blank", [Image.new("L", (SIDE, SIDE), 3), screen(None)])
def test_blank_frames_join_nobody(study, blank):
    data = imported(study, [*map(screen, range(10)), blank, blank], [blank])
    assert len(set(data.groups)) == 13
    assert np.flatnonzero(blank_views(data)).tolist() == [10, 11, 12]
    assert not copies_of(signatures(data), data)[10:].any()
    assert study.findings(images="{id}.img")["blank-subjects"] == ("10", "11", "12")


@pytest.mark.parametrize("steps", [{"patches": 2}, {"crop": "0,0,70,70"}, {"size": 16}])
def test_copies_are_found_whatever_the_preparation(study, steps):
    data = imported(study, list(map(tissue, range(8))), [smaller(tissue(0))], **steps)
    assert data.groups.tolist() == list("012345670")


def test_copies_are_listed_and_kept_off_the_far_side_of_a_test_split(study):
    originals = list(map(tissue, range(15)))
    data = imported(study, originals, list(map(smaller, originals)), test=0.4)
    development, test = open_dataset(data.uri), open_dataset(data.uri, "test")
    assert len(development) + len(test) == 30 and not {*development.groups} & {*test.groups}
    found = study.findings(images="{id}.img")
    assert found["near-copies"][0] == "0 = 15"
    assert found["identical-images-disagree"][0] == "0 (0) = 15 (1)"
    study.table([["id", "y", "c", "s"], [0, 0, 0, "train"], [1, 1, 1, "val"], [15, 0, 0, "test"]])
    assert open_dataset(study.run(images="{id}.img", split="s").uri).left_out == ("0",)


@pytest.mark.parametrize("stored_signatures", [True, False])
def test_signatures_recognise_copies_in_another_data_set(study, stored_signatures):
    training = imported(study, list(map(screen, range(12))))
    other = imported(study, [screen(3), screen(50), screen(51)], [smaller(screen(7))])
    if not stored_signatures:  # As the first release stored it.
        manifest = json.loads((path := Path(training.uri, "manifest.json")).read_text())
        del manifest["splits"][0]["signatures"]
        path.write_text(json.dumps(manifest))
        training = open_dataset(training.uri)
    assert copies_of(signatures(training), other).tolist() == [True, False, False, True]
    without_3 = training.where(training.ids != "3")
    assert copies_of(signatures(without_3), other).tolist() == [False, False, False, True]
