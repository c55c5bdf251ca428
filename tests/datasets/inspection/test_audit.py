import numpy as np
import pytest
from PIL import Image

from cbmtune.datasets.api import inspect
from cbmtune.datasets.inspection.contact_sheet import contact_sheet


def test_every_row_and_image_that_is_left_out_is_listed(study):
    study.columns(id=[1, 2, 3, 4, 5, "", 7], y=["a", "b", "", "other", "a", "a", "a"])
    (study.folder / "5.png").unlink()
    study.image("99.png")
    for number in (1, 2):
        study.image(f"m/{number}.png")
    found = study.findings(classes=["a=a,aa", "b"], mask="m/{id}.png")
    assert found == found | {
        "no-id": ("table.csv row 7",),
        "no-label": ("table.csv row 4",),
        "other-class": ("table.csv row 5 (other)",),
        "no-image": ("table.csv row 6 (5.png)",),
        "no-mask": ("table.csv row 8 (m/7.png)",),
        "no-row": ("study/99.png",),
        "unused-values": ("aa",),
        "rare-classes": ("a (1)", "b (1)"),
    }


def test_sound_data_has_no_findings(study):
    study.columns(c=["hypoechoic", "hypoechoic", "hyperechoic", "hyperechoic"] * 6)
    imported = study.run()
    assert str(imported).endswith("Nothing looks wrong.")
    assert inspect(imported.uri) == imported


def test_identical_images_join_groups_whatever_their_format(study):
    study.table([["id", "y", "c"], *([n, n % 2, n % 2] for n in range(1, 5))])
    for name, seed in {"1a.png": 1, "2a.bmp": 1, "2b.png": 2, "3.tif": 2, "4a.png": 3}.items():
        study.image(name, seed)
    study.image("4b.png", 3)
    assert study.load(images="{id}*").groups.tolist() == ["1", "1", "1", "4"]
    found = study.findings(images="{id}*")
    assert found["identical-images"] == ("1 = 2", "2 = 3")
    assert found["identical-images-disagree"][0] == "1 (1) = 2 (0)"
    assert found["repeated-views"] == ("4",)


def test_images_that_differ_only_outside_the_crop_are_identical(study):
    study.columns(id=[1, 2])
    pixels = study.image("1.png")
    pixels[-1] = 0
    study.save("2.png", Image.fromarray(pixels))
    assert study.load().groups.tolist() == ["1", "2"]
    assert study.load(crop=(0, 0, 12, 11)).groups.tolist() == ["1", "1"]


def test_doubtful_concepts_are_reported_and_kept(study):
    random = np.random.default_rng(0)
    study.columns(
        edge=["ill defined"] * 10 + ["ill- defined"] * 10 + ["smooth"] * 9 + ["smoth"],
        grade=["2", "5", "3", "4", "2", "4"] * 5,
        score=np.arange(30) % 2 + random.random(30) / 2,
        noise=random.random(30),
        tick=["yes", "", ""] * 10,
    )
    found = study.findings(concepts=["edge", "grade", "score", "noise", "tick"])
    assert found["spellings"] == (
        "edge: 'ill defined' (10) / 'ill- defined' (10)",
        "edge: 'smooth' (9) / 'smoth' (1)",
    )
    assert [case.split()[0] for case in found["gives-label-away"]] == ["grade", "score"]
    assert found["rare-concepts"] == ("edge: smoth (1)", "tick: no (0)")
    assert "--blank absent" in found["doubtful-concepts"][0]


@pytest.mark.parametrize("column", ["patient_id", "Patient No.", "MRN", "Patient name"])
def test_a_column_that_names_patients_groups_them_unasked_and_is_not_stored(study, column):
    study.columns(**{column: ["Ann", "Bob", "ann ", "", "", "Cy", "Cy"]})
    assert study.load().groups.tolist() == ["1", "2", "1", "4", "5", "6", "6"]
    assert study.findings()["grouped"] == (f"{column}: 2 values belong to several subjects",)
    assert len(set(study.load(not_patient=[column]).groups)) == 7
    assert "grouped" not in study.findings(not_patient=[column])


def test_groups_follow_every_such_column_but_no_label_and_no_flag(study):
    study.columns(patient=list("aabcde"), case=list("uvvwxy"), subject=list("010101"))
    assert study.load().groups.tolist() == ["1", "1", "1", "4", "5", "6"]
    study.columns(case=list("abcabc"))
    assert len(set(study.load(label="case").groups)) == 6


def test_cells_cannot_steer_the_terminal(study):
    study.columns(c=["\x1b[2J", "[bold]b"])
    text = str(study.run())
    assert "\x1b" not in text and r"\x1b[2J" in text and "[bold]b" in text


def test_a_file_name_that_is_not_valid_text_can_be_listed(study):
    study.columns(id=[1, 2])
    study.image("gro\udcdf.png")
    assert study.findings()["no-row"] == (r"study/gro\udcdf.png",)


def test_the_contact_sheet_shows_the_models_pixels_of_every_class(study):
    study.columns(y=["no"] * 99 + ["yes"])
    data = study.load(crop=(0, 0, 8, 12))
    sheet = np.asarray(contact_sheet(data, 16))
    tiles = {
        sheet[y : y + 16, x : x + 16].tobytes()
        for y in range(8, 344, 56)
        for x in range(8, 200, 24)
    }
    assert len(tiles) == 48 and tiles <= {view.tobytes() for view in data.pixels(16)}
    assert data.pixels(16)[-1].tobytes() in tiles
