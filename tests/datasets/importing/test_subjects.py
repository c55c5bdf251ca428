import numpy as np
import pytest

from cbmtune.cluster.errors import UserError
from cbmtune.datasets.dataset import open_dataset


@pytest.mark.parametrize(
    ("cells", "given", "classes", "labels"),
    [
        (["Y", "false", "1"], [], ("no", "yes"), [1, 0, 1]),
        (["1.0", "0"], [], ("0", "1"), [1, 0]),
        (["positive", "negative"], [], ("negative", "positive"), [1, 0]),
        (["TRUE", "0"], ["yes", "no"], ("yes", "no"), [0, 1]),
        (["t10", "t2", "T2", "t1"], [], ("t1", "t2", "t10"), [2, 1, 1, 0]),
        (["ill", "not ill"], ["not ill", "ill"], ("not ill", "ill"), [1, 0]),
        (["2", "4A", "1", "3.0"], ["low=2,3", "high=4a"], ("low", "high"), [0, 1, 0]),
        (["NA", "EU"], {"west": ["NA"], "east": ["EU"]}, ("west", "east"), [0, 1]),
    ],
)
def test_classes(study, cells, given, classes, labels):
    study.columns(y=cells)
    data = study.load(classes=given)
    assert (data.schema.classes, data.labels.tolist()) == (classes, labels)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": []}, "--class 'ill' --class 'not ill'"),
        ({"classes": ["ill"]}, "at least two"),
        ({"classes": ["ill", "not il"]}, "No row has 'not il' as its y. Did you mean 'not ill'"),
        ({"classes": ["a=ill", "b=ill,not ill"]}, "'ill' in two classes"),
        ({"concepts": ["c", "Y"]}, "y is the label"),
        ({"concepts": ["c", "C"]}, "twice"),
        ({"concepts": []}, "needs --concepts"),
        ({"columns": {"d": {"bins": [1]}}}, "a rule for 'd'"),
        (
            {"images": "scans/{id}.png"},
            r"No row has its image. Tried table.csv row 2 \(scans/1.png",
        ),
        ({"mask": "{id}_m.png"}, "No row has its mask"),
        ({"group": "g"}, "row 3 has no g"),
        ({"split": "part"}, "part is '0', which does not say .* --map 'part:0=train'"),
        ({"split": "part", "test": 0.5}, "more than one way"),
        ({"test": 0.01}, "leaves one side empty"),
        ({"test": 20}, "test is 20"),
        ({"crop": "0,0,5"}, "not four numbers"),
        ({"crop": "5,0,5,9"}, "empty box"),
        ({"labl": "y"}, "Did you mean 'label'"),
    ],
)
def test_mistaken_options_get_one_line(study, options, message):
    study.columns(y=["ill", "not ill"], g=["a", ""], part=["0", "1"])
    with pytest.raises(UserError, match=message) as caught:
        study.run(**{"classes": ["not ill", "ill"]} | options)
    assert "\n" not in str(caught.value)


def test_a_row_per_image_gives_the_data_set_of_a_row_per_subject(study):
    for name in ("a_2", "a_10", "b_1"):
        study.image(f"{name}.png")
    study.table([["id", "y", "c"], ["a", "no", "yes"], ["b", "yes", "no"]])
    per_subject = study.load(images="{id}_*.png")
    rows = [["a", 10, "no", ""], ["b", 1, "yes", "no"], ["a", 2, "N", "Y"], ["A", 2, "", "yes"]]
    study.table([["id", "view", "y", "c"], *rows])
    assert study.load(images="{id}_{view}.png").fingerprint == per_subject.fingerprint
    assert study.findings(images="{id}_{view}.png")["ids-joined"] == ("A = a",)


@pytest.mark.parametrize(
    ("column", "options"),
    [
        ("y", {}),
        ("y", {"classes": ["no", "yes"]}),
        ("c", {}),
        ("g", {"group": "g"}),
        ("g", {"fold": "g"}),
        ("g", {"split": "g"}),
    ],
)
def test_rows_of_one_subject_may_not_disagree(study, column, options):
    agreeing = {name: ["no", "yes", "no"] for name in "ycg"}
    study.columns(id=[1, 2, 1], **agreeing | {column: ["no", "yes", "yes"]})
    with pytest.raises(UserError, match=f"row 2 and table.csv row 4 .* disagree on {column}"):
        study.run(**options)


def test_without_an_id_each_row_is_a_subject(study):
    study.columns(id=["a", "b", "a"])
    data = study.load(id=None)
    assert (data.ids.tolist(), data.groups.tolist()) == (["a", "b", "a (2)"], ["a", "b", "a"])


def test_named_tables_are_splits_and_only_test_is_sealed(study):
    study.columns(id=range(1, 7))
    paths = {
        name: study.table([["Y", "id", "c"], ["no", n, "no"], ["yes", n + 1, "yes"]], f"{n}.csv")
        for name, n in [("Testing", 1), ("train", 3), ("validation", 5)]
    }
    data = open_dataset(study.run(paths).uri)
    assert (data.split_names, data.ids.tolist()) == (("train", "val", "test"), list("3456"))


def test_a_sealed_share_is_stratified_and_keeps_groups_and_copies_whole(study):
    study.columns(y=["no"] * 80 + ["yes"] * 20, g=[n // 2 for n in range(100)])
    for number in range(1, 20, 4):
        for copy in (number, number + 40):
            study.image(f"{copy}.png", seed=number)
    sealed = []
    for seed in (0, 0, 1):
        uri = study.run(group="g", test=0.2, seed=seed).uri
        development, test = open_dataset(uri), open_dataset(uri, "test")
        assert not development.left_out and not set(development.groups) & set(test.groups)
        np.testing.assert_allclose(np.bincount(test.labels), [16, 4], atol=2)
        sealed.append(test.ids.tolist())
    assert sealed[0] == sealed[1] != sealed[2]


@pytest.mark.parametrize(
    ("given", "labels"),
    [
        (["low=2,3", "high=4*,5"], [0, 1, 1, 1, 0]),
        (["rest=*", "four=4?"], [0, 1, 1, 0, 0]),
        (["low=[23],4a", "high=4*,5"], [0, 0, 1, 1, 0]),
    ],
)
def test_wildcards_in_classes(study, given, labels):
    study.columns(y=["2", "4A", "4b", "5", "3"])
    assert study.load(classes=given).labels.tolist() == labels


@pytest.mark.parametrize(
    ("mark", "classes", "names"),
    [("X", [], ("no", "yes")), ("✓", [], ("no", "yes")), ("ill", ["well", "ill"], ("well", "ill"))],
)
def test_a_label_that_only_marks_the_positives(study, mark, classes, names):
    study.columns(y=[mark, "", "n/a", ""])
    with pytest.raises(UserError, match=f"y is '{mark}' or blank .* --blank absent"):
        study.run(classes=classes)
    data = study.load(classes=classes, blank="absent")
    assert (data.schema.classes, data.labels.tolist()) == (names, [1, 0, 0])


def test_blank_absent_labels_nobody_where_the_label_has_its_own_no(study):
    study.columns(y=["yes", "", "no"])
    assert study.load(blank="absent").ids.tolist() == ["1", "3"]


@pytest.mark.parametrize("column", ["y", "c"])
@pytest.mark.parametrize("cells", [["1", "-1", ""], ["1.0", "-1.0", "", "0.0"]])
@pytest.mark.parametrize("options", [{}, {"blank": "absent"}])
def test_minus_one_beside_blanks_must_be_explained(study, column, cells, options):
    study.columns(**{column: cells})
    with pytest.raises(UserError, match=f"uncertain .* --map '{column}:-1=' --blank absent"):
        study.run(**options)
    data = study.load(columns={column: {"map": {"-1": ""}}}, blank="absent")
    if column == "y":
        assert (data.ids[:2].tolist(), data.labels[:2].tolist()) == (["1", "3"], [1, 0])
    else:
        np.testing.assert_array_equal(data.concepts[:3, 0], [1, np.nan, 0])


def test_minus_one_may_mean_no(study):
    study.columns(c=["1", "-1", ""])
    np.testing.assert_array_equal(study.load(blank="missing").concepts[:, 0], [1, 0, np.nan])


@pytest.mark.parametrize(
    "error", ["#N/A", "#NAME?", "#NUM!", "#DIV/0!", "#NV", "#WERT!", "Err:502"]
)
def test_a_spreadsheets_errors_are_missing_and_never_absent(study, error):
    import openpyxl

    book = openpyxl.Workbook()
    for line in study.columns(c=["yes", error, ""]).read_text().splitlines():
        book.active.append([cell or None for cell in line.split(",")])
    book.save(study.folder / "table.xlsx")
    for table in study.folder.glob("table.*"):
        data = study.load(table, blank="absent")
        np.testing.assert_array_equal(data.concepts[:, 0], [1, np.nan, 0])


def test_views_follow_the_order_of_their_patterns(study):
    study.table([["id", "y", "c"], ["a", 0, 0], ["b", 1, 1]])
    pixels = [study.image(name) for name in ("z/a_2.png", "z/a_10.png", "m/a.png", "m/b.png")]
    patterns = ["z/{id}_*.png", "m/{id}.png"]
    np.testing.assert_array_equal(study.load(images=patterns, id=None).pixels(12), pixels)
    assert study.findings(images=patterns)["missing-view"] == ("table.csv row 3 (z/b_*.png)",)
    with pytest.raises(UserError, match=r"No row has its image. Tried .*q/a.png"):
        study.run(images=[*patterns, "q/{id}.png"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": {"y": {"kind": "continuous"}}}, "--continuous has no effect on 'y'"),
        ({"columns": {"y": {"bins": [1]}}}, "--bins has no effect on 'y'"),
        ({"keep": "g", "columns": {"g": {"separators": ["&"]}}}, "--multi has no effect on 'g'"),
        ({"id": None, "columns": {"id": {"map": {"1": "2"}}}}, "--map has no effect on 'id'"),
        ({"mask_margin": 0.5}, "--mask-margin has no effect"),
        ({"cut": True}, "--cut has no effect"),
        ({"seed": 1}, "--seed has no effect"),
        ({"concept_set": 112}, "--concept-set has no effect"),
        ({"window": "40,400"}, "--window has no effect"),
        ({"window": "40"}, "'40' is no window"),
        ({"not_patient": "g"}, "--not-patient has no effect"),
    ],
)
def test_an_option_with_no_effect_is_refused(study, options, message):
    study.columns(g=["a", "b"])
    with pytest.raises(UserError, match=message):
        study.run(**options)
