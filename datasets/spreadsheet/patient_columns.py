"""Recognising, by its name, a column that tells patients apart."""

import re

_PERSON = (
    "patient|patienten|paciente|paziente|subject|subj|participant|proband|person|individual|donor"
    "|volunteer|case"
)
_WITH_AN_ID = "pat|pt|sub|animal|mouse|fall|anon|pseudo|record|chart"
_PART = (
    "lesion|nodule|slide|wsi|specimen|accession|study|studyinstance|seriesinstance|exam|video"
    "|hospital(?=n[oru])"
)
_ID = (
    "ids?|uu?id|identifier|no|nr|num|numb|number|nummer|numero|name|(?:bar)?code|key|index|idx"
    "|hash|ref|#"
)
_EXTRA = (
    r"anon(?:ymi[sz]ed|ymous)?|pseudo(?:nym(?:i[sz]ed)?)?|deid(?:entified)?|hashed|masked|coded"
    r"|unique|original|orig|new|old|internal|local|study|dicom|tcga|submitter|full|\d|[xy]"
)
_RECORD = (
    r"mrn|e?mpi|pid|ptid|u?subjid|uhid|nhs|(?:medical|med|health)rec(?:ord)?"
    rf"|pseudonym|(?:{_PERSON})(?:s(?={_ID}))?|(?:{_WITH_AN_ID})(?:{_ID})"
)
_PATIENT = re.compile(
    rf"(?:{_EXTRA}|{_ID})*(?:{_RECORD})(?:{_EXTRA}|{_ID}|record)*"
    r"|patients|subjects|participants"
    rf"|.*(?:patient|subject|participant|mrn)(?:{_ID})(?:{_EXTRA})*"
)
_PATIENT_PART = re.compile(rf"(?:{_EXTRA})*(?:(?:{_PART})(?:{_ID})|accession)(?:{_EXTRA})*")


def names_patients(column: str) -> bool:
    """Whether a column is named like `patient_id`, `pid` or `Medical Record Number`."""
    return bool(_PATIENT.fullmatch(_squeezed(column)))


def may_name_patients(column: str) -> bool:
    """Whether it names patients, or something that belongs to one, such as a lesion or a slide."""
    return names_patients(column) or bool(_PATIENT_PART.fullmatch(_squeezed(column)))


def _squeezed(column: str) -> str:
    return re.sub(r"\(.*\)|[^a-z0-9#]", "", column.casefold())[:60]
