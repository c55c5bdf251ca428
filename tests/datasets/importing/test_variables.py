import numpy as np
import pytest

from cbmtune.cluster.errors import UserError

NAN = np.nan
AGES = ["54 y", "61,5 y", "unknown", "47 y"]


def test_numbers_and_categories_are_stored_with_their_gaps(study):
    study.columns(age=AGES, site=["A", "b", "", "C"], smoker=["Yes", "", "no", "no"])
    data = study.load(inputs=["age", "site", "smoker"], blank="absent")
    assert data.schema.of_variables.columns == ("age", "site=A", "site=b", "site=C", "smoker")
    assert data.schema.columns == ("c",)
    expected = [[54, 1, 0, 0, 1], [61.5, 0, 1, 0, NAN], [NAN] * 4 + [0], [47, 0, 0, 1, 0]]
    np.testing.assert_array_equal(data.variables, expected)
    np.testing.assert_array_equal(data.where(data.ids == "4").variables, expected[3:])
    assert "age     from 47 to 61.5; missing 1" in str(study.run(inputs=["age", "smoker"]))


def test_the_fingerprint_covers_their_values(study):
    found = set()
    for ages in (AGES, [*AGES[:3], "48 y"]):
        study.columns(age=ages)
        found |= {study.load().fingerprint, study.load(inputs=["age"]).fingerprint}
    assert len(found) == 3


def test_a_kept_column_is_binned_and_its_input_is_not(study):
    study.columns(age=[30, 40, 60, 70])
    data = study.load(inputs=["age"], keep=["age"], columns={"age": {"bins": [50]}})
    assert data.variables.ravel().tolist() == [30, 40, 60, 70]
    assert data.kept["age"].tolist() == ["<50", "<50", ">=50", ">=50"]


def test_the_audit_names_variables_that_say_nothing_or_everything(study):
    study.columns(site=["A"] * 24, age=[""] * 24, surgery=["none", "done"] * 12)
    found = study.findings(inputs=["site", "age", "surgery"])
    assert [case.split(",")[0] for case in found["doubtful-concepts"]] == [
        "site is 'A' wherever it is filled in",
        "age is empty",
    ]
    assert found["variable-gives-label-away"] == ("surgery (balanced accuracy 1.00)",)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": ["Y"]}, "Y is the label"),
        ({"inputs": ["c"]}, "c is a concept"),
        ({"inputs": ["id"]}, "id is the id"),
        ({"inputs": ["age", "Age"]}, "Age is an input already"),
        ({"inputs": ["aeg"]}, "aeg"),
        ({"inputs": ["age"], "columns": {"age": {"bins": [50]}}}, "one plain value"),
    ],
)
def test_a_column_that_cannot_be_an_input_is_refused(study, options, message):
    study.columns(age=AGES)
    with pytest.raises(UserError, match=message):
        study.run(**options)
