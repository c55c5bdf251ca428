import numpy as np
import pytest

from cbmtune.datasets.spreadsheet.patient_columns import may_name_patients


@pytest.mark.parametrize(
    "column",
    [
        "pid",
        "patient_num",
        "anon_patient_id",
        "Medical Record Number",
        "PatientID",
        "PTID",
        "USUBJID",
        "NHS No.",
        "Pat-Nr",
        "id_patient",
        "Hospital number",
        "MRN (hashed)",
        "subject_id_anon",
        "empi_anon",
        "case_submitter_id",
        "dicom.PatientName",
        "Patient #",
        "participant",
        "lesion_id",
        "StudyInstanceUID",
        "bcr_patient_barcode",
    ],
)
def test_names_of_patient_columns(column):
    assert may_name_patients(column)


@pytest.mark.parametrize(
    "column",
    [
        "patient_age",
        "PatientSex",
        "outpatient",
        "lipid",
        "rapid",
        "hospital",
        "site_id",
        "scanner_id",
        "class_id",
        "id",
        "study",
        "lesion",
        "patient_position",
        "case_type",
        "number_of_cases",
        "pT",
        "pT1",
        "fall",
        "animal",
        "Record",
    ],
)
def test_names_of_other_columns(column):
    assert not may_name_patients(column)


@pytest.mark.parametrize(
    "nobody", ["ANONYMOUS", "Anonymized^^", "no name", "Doe^John", "XXXX", "REMOVED", "-1", "0000"]
)
@pytest.mark.parametrize("group", [None, "patient"])
def test_a_placeholder_is_no_patient(study, nobody, group):
    study.columns(patient=[nobody] * 10 + ["Jane", "Jane", "anon1", "anon1", "Nana", "Nana"])
    assert len(set(study.load(group=group).groups)) == 13
    assert "(10)" in study.findings(group=group)["placeholders"][0]


def test_patient_0_is_a_patient_and_spellings_of_an_id_agree(study):
    study.columns(pid=["0", "0", "P-007", "p7", "1", "01", "2"])
    assert study.load().groups.tolist() == list("1133557")


def test_a_patient_column_joins_the_given_groups_that_it_spans(study):
    study.columns(visit=list("aabbcd"), MRN=[1, 1, 2, 2, 2, 3], s=["train"] * 4 + ["test"] * 2)
    assert study.load(group="visit").groups.tolist() == list("aabbbd")
    assert study.findings(group="visit", split="s")["shared-with-test"] == ("3", "4")
    assert study.load(group="visit", not_patient="mrn").groups.tolist() == list("aabbcd")


def test_lesion_ids_group_but_a_count_within_each_patient_does_not(study):
    study.columns(lesion_id=np.arange(30) // 2, lesion_no=np.arange(30) % 3)
    assert len(set(study.load().groups)) == 15


def test_patients_are_found_across_tables_that_name_their_column_differently(study):
    study.columns(id=range(1, 7))
    tables = {
        "train": study.table(
            [["id", "y", "c", "PatientID"], [1, 0, 0, "a"], [2, 1, 1, "b"]], "a.csv"
        ),
        "val": study.table([["id", "y", "c"], [3, 0, 0]], "b.csv"),
        "test": study.table(
            [["id", "y", "c", "patient_id"], [4, 0, 0, "b"], [5, 1, 1, "c"]], "c.csv"
        ),
    }
    assert study.findings(tables)["shared-with-test"] == ("2",)


def test_dicom_headers_name_patients_too(study):
    def write(name, at):
        pixels = study.image("scratch.png", shape=(8, 8))
        study.dicom(name, pixels, PatientID=["A1", "A1", "A2", "A3", "ANON", "ANON"][at])

    assert study.files(write, 6).groups.tolist() == list("002345")
    assert len(set(study.files(write, 6, not_patient="DICOM PatientID").groups)) == 6


def test_a_group_too_large_for_a_fold_is_named_with_its_size_and_cause(study):
    study.columns(patient=["withdrawn"] * 12 + list("abcdefgh"))
    assert study.findings()["large-groups"] == (
        "12 of 20 subjects (1, 2, 3 and 9 more), joined by patient",
    )
    assert "large-groups" not in study.findings(missing=["withdrawn"])
