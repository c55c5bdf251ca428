from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import cbmtune
from cbmtune.cbm.maps.drawing import FileNames
from cbmtune.datasets.images.frames import File
from cbmtune.datasets.images.preparation import placements, prepare, stored_image
from cbmtune.datasets.images.steps import Preparation


@pytest.fixture(scope="module")
def models(fit_colours):
    return {zoom: fit_colours(zoom=zoom, mirror=True) for zoom in (1.0, 1.3)}


def hottest(path, original):
    """The (x, y) about which the map has added the most yellow."""
    drawn, plain = (np.asarray(Image.open(each), float) for each in (path, original))
    assert drawn.shape == plain.shape
    added = drawn[..., 1] - drawn[..., 2] + 1e-3 * (drawn[..., 0] - drawn[..., 2])
    return np.argwhere(added > 0.6 * added.max()).mean(0)[::-1]


@pytest.mark.parametrize(
    ("steps", "zoom", "side", "centre"),
    [
        ({"square": "pad"}, 1.0, 56, (66, 122)),
        ({"square": "pad"}, 1.3, 56, (178, 66)),
        ({"square": "crop"}, 1.0, 38, (206, 44)),
        ({"square": "stretch"}, 1.0, 46, (66, 156)),
        ({"crop": (160, 20, 288, 148)}, 1.3, 24, (236, 48)),
        ({"crop": (100, 0, 300, 200), "cut": True}, 1.0, 18, (249, 101)),
    ],
    ids=str,
)
def test_a_map_is_drawn_on_the_finding_in_the_original(
    models, drawn, tmp_path, steps, zoom, side, centre
):
    image, mask = (
        drawn.paint(tmp_path / "scan.png", (300, 200), side, red=centre),
        np.zeros((200, 300), bool),
    )
    mask[96:160, 190:254] = True
    Image.fromarray(mask).save(tmp_path / "mask.png")
    card = models[zoom].card.model_copy(update={"preparation": Preparation(decoder=2, **steps)})
    model = replace(models[zoom], card=card)
    cbmtune.predict(model, [image] * 2, masks=[tmp_path / "mask.png"] * 2, maps=tmp_path / "maps")
    assert np.abs(hottest(tmp_path / "maps/scan/red.png", image) - centre).max() < side / 2


def test_what_the_model_never_saw_is_shaded(models, drawn, tmp_path):
    image = drawn.paint(tmp_path / "scan.png", (130, 130), 0)
    cbmtune.predict(models[1.3], [image] * 2, maps=tmp_path)
    blue = np.asarray(Image.open(tmp_path / "scan/green.png"))[..., 2]
    assert blue[:14].mean() < 65 and blue[16:114, 16:114].mean() > 75


def test_a_two_sided_concept_is_drawn_for_its_likelier_value(models, drawn, tmp_path):
    image = drawn.paint(tmp_path / "scan.png", (128, 128), 24, green=(40, 40))
    card = models[1.0].card
    red, *others = card.meaning.concepts

    def warmth(values):
        concepts = (red.model_copy(update={"values": values}), *others)
        meaning = card.meaning.model_copy(update={"concepts": concepts})
        model = replace(models[1.0], card=card.model_copy(update={"meaning": meaning}))
        answer = cbmtune.predict(model, [image] * 2, maps=tmp_path)
        assert answer.concepts["red"].value == values[0]
        maps = [np.asarray(Image.open(path), float) for path in tmp_path.glob("scan*/red.png")]
        return max((own[..., 0] - own[..., 2]).max() for own in maps)

    assert warmth(("pale", "flushed")) > warmth(("no", "yes")) + 60


def test_many_subjects_get_a_folder_each(models, drawn, tmp_path):
    (scans := tmp_path / "scans").mkdir()
    for name in ("a_0", "a_1", "b_0", "b_1"):
        drawn.paint(scans / f"{name}.png", (32, 32), 6, red=(7, 7))
    (scans / "c_0.png").write_text("damaged")
    cbmtune.predict_files(models[1.0], scans, images="{case}_*.png", maps=tmp_path / "maps")
    files = {str(path.relative_to(tmp_path / "maps")) for path in tmp_path.glob("maps/*/*/*")}
    names = ("red", "green", "overview")
    assert files == {f"{s}/{s}_{v}/{name}.png" for s in "ab" for v in "01" for name in names}


def test_any_words_become_distinct_names_inside_the_folder():
    names = FileNames()
    words = ["../x", "..", "", "Halo", "halo", "a/b", "a b", "Größe", "ü" * 200]
    expected = ["_x", "_", "_~2", "Halo", "halo~2", "a_b", "a_b~2", "Größe", "ü" * 75]
    assert list(map(names.add, words)) == expected


def test_an_imported_subject_is_drawn_on_its_stored_views(fit, drawn, tmp_path, monkeypatch):
    model, few = fit(standardise=True, zoom=1.3), drawn.dataset.where(drawn.dataset.ids == "s1")
    monkeypatch.setattr("cbmtune.tuning.api.predict_many.open_dataset", lambda *_: few)
    cbmtune.predict_data(model, few.uri, maps=tmp_path)
    view, x, y = drawn.places[list(drawn.dataset.ids).index("s1")]["red"]
    path = tmp_path / f"s1/view-{view + 1}/red.png"
    assert np.abs(hottest(path, path) / 16 - (x, y)).max() < 4


def test_each_frame_and_patch_is_put_back_in_its_place(drawn, tmp_path):
    """What `placements` says of a view is where its pixels came from."""
    ramp = np.dstack([*np.mgrid[:200, :250][::-1], np.zeros((200, 250))]).astype(np.uint8)
    first, second = Image.fromarray(ramp), Image.fromarray(ramp + np.uint8([0, 0, 9]))
    first.save(tmp_path / "clip.tif", save_all=True, append_images=[second])
    file, steps = (
        File(tmp_path / "clip.tif"),
        Preparation(decoder=2, crop=(30, 10, 200, 190), patches=3),
    )
    places = [place for _, own in placements(file, [], steps) for place in own]
    assert len(places) == 6
    for view, place in zip(prepare(file, [], steps), places, strict=True):
        corners = np.asarray(stored_image(view.image))[[0, -1], [0, -1], :2].ravel()
        np.testing.assert_allclose(corners, np.multiply(place.kept, [250, 200] * 2), atol=1.5)
