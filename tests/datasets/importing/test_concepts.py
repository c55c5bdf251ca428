import numpy as np
import pytest

from cbmtune.cluster.errors import UserError
from cbmtune.datasets.schema import Concept, Schema

_ = np.nan
TWELVE = [str(number) for number in range(40, 52)]


@pytest.mark.parametrize(
    ("cells", "rule", "values", "numbers"),
    [
        (["Yes", "n", "1", "FALSE", ""], {}, ("no", "yes"), [1, 0, 1, 0, _]),
        (["1", "-1"], {}, ("no", "yes"), [1, 0]),
        (["1.000000e+00", "-1E+00", "1.0000", "−1"], {}, ("no", "yes"), [1, 0, 1, 0]),
        (["+", "-"], {}, ("no", "yes"), [1, 0]),
        (["yes", "no", "-", "unknown"], {}, ("no", "yes"), [1, 0, _, _]),
        (["x", "", "n/a"], {"blank": "absent"}, ("no", "yes"), [1, 0, _]),
        (["low", "high"], {}, ("high", "low"), [1, 0]),
        (["low", "high"], {"values": ["low", "high"]}, ("low", "high"), [0, 1]),
        (["mass", "None"], {}, ("None", "mass"), [1, 0]),
        (["mass", ""], {"blank": "absent"}, ("none", "mass"), [1, 0]),
        (["x", "y"], {}, ("x", "y"), [0, 1]),
        (["NA", "EU"], {"values": ["EU", "NA"]}, ("EU", "NA"), [1, 0]),
        (["a", "b", "A-", "z"], {"map": {"a-": "a", "z": None}}, ("a", "b"), [0, 1, 0, _]),
        (["1", "0", "-1"], {}, ("0", "1", "-1"), np.eye(3)[[1, 0, 2]]),
        (["nil", "None", "red", "NaN"], {}, ("nil", "None", "red"), [*np.eye(3), [_] * 3]),
        (["10", "2", "3.0"], {}, ("2", "3", "10"), np.eye(3)[[2, 0, 1]]),
        (["10", "2", "3"], {"kind": "continuous"}, (), [10, 2, 3]),
        (TWELVE, {}, (), range(40, 52)),
        (["1.234,5", "0,5", "−2"], {}, (), [1234.5, 0.5, -2]),
        (["1,234.5", "1e-1", "1.234"], {}, (), [1234.5, 0.1, 1.234]),
        (["1.5 mm", "2mm", "3 MM"], {}, (), [1.5, 2, 3]),
        (["4a", "4b", "3"], {}, ("3", "4a", "4b"), np.eye(3)[[1, 2, 0]]),
        (["flat.", "flat", "\uff46lat", "deep"], {}, ("deep", "flat"), [1, 1, 1, 0]),
        (["39", "40", ""], {"bins": [40]}, ("<40", ">=40"), [0, 1, _]),
        (["0,5", "1", "9"], {"bins": [1, 2.5]}, ("<1", "1 to <2.5", ">=2.5"), np.eye(3)),
    ],
)
def test_a_column_becomes_one_concept(study, cells, rule, values, numbers):
    study.columns(c=cells)
    data = study.load(columns={"c": rule})
    assert [concept.values for concept in data.schema.concepts] == [values]
    np.testing.assert_array_equal(data.concepts, np.float32(numbers).reshape(len(cells), -1))


def test_cells_that_list_findings_become_a_concept_each(study):
    study.columns(c=["edge - Spiky&dim", "smooth", "edge - dim & spikey", "none", ""])
    rule = {"separators": ["&", " - "], "map": {"edge": None, "spikey": "spiky"}}
    data = study.load(columns={"c": rule})
    assert [name.lower() for name in data.schema.columns] == ["c:dim", "c:smooth", "c:spiky"]
    assert {concept.group for concept in data.schema.concepts} == {"c"}
    np.testing.assert_array_equal(
        data.concepts, [[1, 0, 1], [0, 1, 0], [1, 0, 1], [0] * 3, [_] * 3]
    )


def test_an_ambiguous_comma_needs_a_choice(study):
    study.columns(c=["1,234", "2,500", "3"])
    with pytest.raises(UserError, match=r"row 2: c is '1,234', which could be 1234 or 1\.234"):
        study.run()
    numeric = {"columns": {"c": {"kind": "continuous"}}}
    assert study.load(decimal="comma").concepts[1, 0] == 2.5
    assert study.load(decimal="point", **numeric).concepts[1, 0] == 2500


@pytest.mark.parametrize(
    ("cells", "rule", "message"),
    [
        ([*TWELVE, "<5"], {}, "row 14: c is '<5', which is not a number"),
        (["1.5", "2.5", "3,5"], {"kind": "continuous"}, "row 4: c is '3,5'"),
        (["1", "1e99"], {"kind": "continuous"}, "'1e99', which is not a number"),
        ([*TWELVE, "4 cm"], {}, "'4 cm', which is not a number like the others"),
        (["1.5 mm", "2 mm", "3 mm", "1 cm"], {}, "'1 cm', which is not a number like"),
        (["", "n/a"], {}, "empty for every subject"),
        (["mass", ""], {}, "the one value 'mass'.*--blank absent"),
        ([f"text {n}" for n in range(101)], {}, "101 different values"),
        (["low", "hihg"], {"values": ["low", "high"]}, "'hihg'.*Did you mean 'high'"),
        (["1", "2"], {"bins": [2, 1]}, "must rise"),
        (["1", "2"], {"bin": [2]}, "Did you mean 'bins'"),
    ],
)
def test_a_column_that_cannot_be_read_says_why(study, cells, rule, message):
    study.columns(c=cells)
    with pytest.raises(UserError, match=message):
        study.run(columns={"c": rule})


def test_typed_values_are_encoded():
    size = Concept(name="size", kind="binary", values=("big", "small"))
    shape = Concept(name="shape", kind="categorical", values=("no", "Oval", "2"))
    age = Concept(name="age", kind="continuous")
    assert [size.encode(text) for text in ("BIG", "small", "yes", "0")] == [[0], [1], [1], [0]]
    assert (shape.encode(" oval"), shape.encode("2.0")) == ([0, 1, 0], [0, 0, 1])
    assert age.encode("4.5") == [4.5]
    for concept, text in [(shape, "yes"), (size, "tiny"), (age, "old"), (age, "nan")]:
        with pytest.raises(UserError, match=f"'{text}'"):
            concept.encode(text)
    schema = Schema(classes=("a", "b"), concepts=(size, shape, age))
    assert schema.slices == (slice(0, 1), slice(1, 4), slice(4, 5))
    assert schema.columns == ("size", "shape=no", "shape=Oval", "shape=2", "age")
