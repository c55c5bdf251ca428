import numpy as np
import pytest

from cbmtune.cluster.errors import UserError
from cbmtune.datasets.dataset import open_dataset
from cbmtune.datasets.importing.patterns import by_view_name

NAMED = {"derm": "{id}_d*.png", "photo": "{id}_p.png"}


@pytest.fixture
def pixels(study):
    study.table([["id", "y", "c"], [1, "no", 0], [2, "yes", 1], [3, "no", 1]])
    return [study.image(f"{name}.png") for name in ("1_d", "1_p", "2_p", "3_d1", "3_d2")]


def test_a_view_keeps_its_name_when_another_is_missing(study, pixels):
    result = study.run(images=NAMED)
    data = open_dataset(result.uri)
    assert data.schema.views == ("derm", "photo")
    assert data.view_names.tolist() == [0, 1, 1, 0, 0]
    assert data.where(np.array([False, True, True])).view_names.tolist() == [1, 0, 0]
    np.testing.assert_array_equal(data.pixels(12), pixels)
    assert "named     derm 2, photo 2" in str(result)
    assert "table.csv row 3 (derm)" in str(result)


def test_names_count_in_the_fingerprint(study, pixels):
    before = study.run(images=NAMED).fingerprint
    assert before != study.run(images=list(NAMED.values())).fingerprint
    (study.folder / "2_p.png").rename(study.folder / "2_d.png")
    assert before != study.run(images=NAMED).fingerprint


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ({"derm": "{id}_*.png", "photo": "{id}_p.png"}, "No subject has a photo view of its own"),
        ({"derm": "{id}_d*.png", "Derm": "{id}_p.png"}, "in two ways"),
        ({"derm": "{id}_d*.png", "mask": "{id}_p.png"}, "'mask' cannot name a view"),
    ],
)
def test_mistakes_are_named(study, pixels, images, message):
    with pytest.raises(UserError, match=message):
        study.run(images=images)


def test_names_as_typed():
    assert by_view_name(["a={x}", "b=k={y}", "a={z}"], "") == {"a": ["{x}", "{z}"], "b": ["k={y}"]}
    assert by_view_name(["./k={y}", "{a=b}"], "") == ["./k={y}", "{a=b}"]
    with pytest.raises(UserError, match="Name every view, or none"):
        by_view_name(["a={x}", "{y}"], "--images")
