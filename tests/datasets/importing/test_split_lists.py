import pytest

from cbmtune.cluster.errors import UserError
from cbmtune.datasets.dataset import open_dataset

NAMES = ["a1", "b2", "c3", "d4", "e5", "f6"]
NUMBERS = [1, 2, 3, 4, 5, 6]


def imported(study, ids, lists, **options):
    if ids:
        study.columns(id=ids)
    for split, content in lists.items():
        content = content.encode() if isinstance(content, str) else content
        (study.folder / f"{split}.txt").write_bytes(content)
    return study.run(split_lists={s: study.folder / f"{s}.txt" for s in lists}, **options)


def members(result, split="test"):
    return open_dataset(result.uri, split).ids.tolist()


@pytest.mark.parametrize(
    "content",
    [
        "b2\ne5\n",
        "\ufeffb2\r\n\r\n E5 \r\n",
        "b2\ne5".encode("utf-16"),
        "id\nb2\ne5\n",
        "Image Index\nb2\ne5\n",
        "# the test set\nb2\ne5\nb2\n",
        "b2, e5",
        '"b2";"e5"\n',
        "scans/b2.png\nscans\\e5.PNG\n",
        "label,ID\nyes,b2\nno,e5\n",
        ",0\n0,b2\n1,e5\n",
    ],
)
def test_a_list_of_ids_as_people_save_it(study, content):
    result = imported(study, NAMES, {"test": content})
    assert (members(result), members(result, "train")) == (["b2", "e5"], ["a1", "c3", "d4", "f6"])


@pytest.mark.parametrize(
    ("ids", "lists", "options", "expected"),
    [
        (NUMBERS, {"train": "indexes\n0\n2\n3\n5", "test": "indexes\n1\n4"}, {}, ["2", "5"]),
        (NAMES, {"train": "1\n3\n4\n6", "test": "2\n5"}, {}, ["b2", "e5"]),
        (NUMBERS, {"train": "1\n3\n4\n6", "test": "2\n5"}, {}, ["2", "5"]),
        (NUMBERS, {"test": "id\n2\n5"}, {}, ["2", "5"]),
        (NUMBERS, {"test": "2\n5"}, {"list_column": "id"}, ["2", "5"]),
        (NUMBERS, {"test": "2\n5"}, {"first_row": 0}, ["3", "6"]),
        (NAMES, {"test": "2.000000e+00\n5.000000e+00"}, {"first_row": 1}, ["b2", "e5"]),
        (["007", "010", "020", "031"], {"test": "7\n2.000e+01"}, {}, ["007", "020"]),
    ],
)
def test_numbers_are_read_in_the_one_way_that_is_settled(study, ids, lists, options, expected):
    assert members(imported(study, ids, lists, **options)) == expected


@pytest.mark.parametrize(
    ("ids", "lists", "options", "message"),
    [
        (NUMBERS, {"test": "2\n5"}, {}, "values of id or row numbers from 0 or row numbers from 1"),
        (NAMES, {"test": "2\n6"}, {}, "could hold row numbers from 1, .* Add --first-row 1"),
        ([1, 2, 4, 5], {"test": "3\n4"}, {}, "--first-row 1 or --list-column 'id'"),
        ([2, 1, 4, 3], {"train": "1\n3", "test": "2\n4"}, {}, "values of id or row numbers"),
        (NAMES, {"test": "2\n6"}, {"first_row": 0}, r"'6' \(test.txt line 2\). The table has 6"),
        (NAMES, {"test": "z9\nb2"}, {}, r"not values of id: 'z9' \(test.txt line 1\)"),
        (NAMES, {"test": "z9\ny8"}, {"list_column": "id"}, "2 of the lists' entries are not"),
        (NAMES, {"train": "a1\nb2", "test": "b2"}, {}, r"'b2' is in both train \(train.txt line 2"),
        (NAMES, {"test": "\n"}, {}, "lists nothing"),
        (NAMES, {"test": "b2,1\ne5,0"}, {}, "several columns"),
        (NAMES, {"site B": "b2"}, {}, "does not say whether sweeps may train"),
        (NAMES, {"test": "b2"}, {"test": 0.5}, "more than one way"),
    ],
)
def test_a_doubtful_list_is_refused_with_its_cause(study, ids, lists, options, message):
    with pytest.raises(UserError, match=message):
        imported(study, ids, lists, **options)


def test_unlisted_rows_and_unknown_entries_are_accounted_for(study):
    lists = {"train": "a1\nb2\nc3", "test": "d4\nz9\ne5"}
    result = imported(study, NAMES, lists, list_column="id")
    found = {each.kind: each.cases for each in result.audit.findings}
    assert members(result, "all") == NAMES[:5]
    assert found["unlisted"] == ("table.csv row 7",)
    assert found["listed-no-row"] == ("'z9' (test.txt line 2)",)


def test_a_list_of_patients_takes_all_their_rows(study):
    study.columns(id=NAMES, patient=["p", "q", "q", "r", "s", "s"])
    assert members(imported(study, None, {"test": "q"}, group="patient")) == ["b2", "c3"]


def test_row_numbers_are_refused_where_an_empty_row_may_or_may_not_count(study):
    path = study.columns(id=NAMES)
    path.write_text(path.read_text().replace("c3", ",,\nc3"))
    with pytest.raises(UserError, match=r"before table\.csv row 5 are interrupted"):
        imported(study, None, {"test": "3"}, first_row=0)
