"""Keeping each patient's subjects in one group, whatever the patient's column is called."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from cbmtune.datasets.format.audit import finding
from cbmtune.datasets.groups import connected, tied_pairs
from cbmtune.datasets.importing.cohort import Cohort
from cbmtune.datasets.spreadsheet.patient_columns import names_patients

HEADER_PATIENT = "DICOM PatientID"
"""The name under which the patients in the files' headers count as a column."""

Names = Sequence[frozenset[str]]
"""For each subject, the normalised values that it has in one column."""

_NOBODY = re.compile(
    r"anon(?:ym(?:ous|i[sz]ed|e)?)?(?:patient)?|unk(?:nown)?"
    r"|un(?:named|identified|specified|assigned)"
    r"|de|(?:de)?identified|redacted|removed|masked|hidden|withheld|confidential|missing|blank"
    r"|empty|none|nil|null|no|not|(?:no|first|last)?name|id|given|recorded|provided|available"
    r"|patient|subject|dummy|test|tbd|default|n|a|na|x+"
)
_FILLER_NUMBER = re.compile(r"-\d+|0+|9{2,}")


def is_nobody(word: str) -> bool:
    """Whether a normalised value is a placeholder such as `ANONYMOUS`, `no name` or `Doe^John`."""
    parts = re.findall(r"[^\W_]+", word)
    if set(parts) in ({"john", "doe"}, {"jane", "doe"}):
        return True
    # One or two letters may be initials, or the name of a group such as A or X.
    return len("".join(parts)) not in (1, 2) and all(map(_NOBODY.fullmatch, parts))


def placeholders(counts: Mapping[str, int]) -> set[str]:
    """Those of a column's normalised values that stand for no patient, such as `ANONYMOUS`.

    A number such as 0 or 9999 is one only where it is far commoner than every other value.
    """
    found = {word for word in counts if is_nobody(word)}
    fillers = set(filter(_FILLER_NUMBER.fullmatch, counts))
    usual = max((counts[word] for word in counts.keys() - found - fillers), default=0)
    return found | {word for word in fillers if usual and counts[word] > max(3 * usual, 8)}


def join_patients(cohort: Cohort, columns: Mapping[str, Names]) -> Cohort:
    """Join the groups of subjects that share a patient in any of these columns.

    The values may identify people, and the user has not asked for them, so none is stored.
    """
    subjects = cohort.subjects
    given = tied_pairs([subject.group] for subject in subjects)
    groups = connected(len(subjects), given)
    joined_by, cases, unnamed = {}, [], []
    for column, names in columns.items():
        counts = Counter(word for own in names for word in own)
        nobody = placeholders(counts)
        unnamed += [f"{column}: '{word}' ({counts[word]:,})" for word in sorted(nobody)]
        patients = [{_plain(word) for word in own - nobody} for own in names]
        pairs = tied_pairs(patients)
        apart = pairs[groups[pairs[:, 0]] != groups[pairs[:, 1]]]
        if len(apart) and _are_ids(column, Counter(p for own in patients for p in own), len(names)):
            joined_by[column] = pairs
            cases.append(f"{column}: {len(set(apart[:, 0])):,} values belong to several subjects")
    firsts = connected(len(subjects), given, *joined_by.values())
    summary = "Columns taken to name patients, whose subjects stay together; see --not-patient"
    return replace(
        cohort,
        subjects=[
            subject if first == at else replace(subject, group=subjects[first].group)
            for at, (subject, first) in enumerate(zip(subjects, firsts.tolist(), strict=True))
        ],
        joined_by={**cohort.joined_by, **joined_by},
        findings=[
            *cohort.findings,
            *finding("grouped", summary, cases),
            *finding("placeholders", "Values that name no patient, and so join nobody", unnamed),
        ],
    )


def _are_ids(column: str, counts: Counter[str], subjects: int) -> bool:
    """Whether the values are ids, and not a flag or a count within each patient (`lesion_no`)."""
    if names_patients(column):
        return len(counts) > 2
    return max(counts.values()) <= max(subjects / 10, 4) and len(counts) > 2


def _plain(word: str) -> str:
    """An id without leading zeros or punctuation, which vary: P-007 equals p7."""
    return " ".join(part.lstrip("0") or "0" for part in re.findall(r"\d+|[^\W\d_]+", word))
