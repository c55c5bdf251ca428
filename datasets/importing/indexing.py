"""The index of the subjects that were stored. Identical images join their subjects' groups."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cbmtune.datasets.format.manifest import is_sealed
from cbmtune.datasets.format.shards import Index
from cbmtune.datasets.importing.cohort import Cohort, Subject, join_groups


@dataclass(frozen=True, slots=True)
class Stored:
    """What is remembered of a subject once its views are in a shard."""

    position: int
    subject: Subject
    source_hashes: tuple[str, ...]
    stored_hashes: tuple[str, ...]
    mask_hash: str


def build_index(cohort: Cohort, stored: Sequence[Stored]) -> Index:
    subjects = [each.subject for each in stored]
    positions = [each.position for each in stored]
    roots = join_groups(
        [(each.subject.group,), *each.source_hashes, *each.stored_hashes] for each in stored
    )
    sealed = np.array([is_sealed(subject.split) for subject in subjects])
    certainties = cohort.concepts[:, :0] if cohort.certainties is None else cohort.certainties
    kept = np.array(list(cohort.kept.values()), str).reshape(-1, len(cohort.subjects)).T
    return Index(
        ids=np.array([subject.id for subject in subjects]),
        groups=np.array([subjects[root].group for root in roots]),
        labels=np.array([subject.label for subject in subjects], np.int64),
        folds=np.array([subject.fold for subject in subjects], np.int64),
        shares_with_test=np.isin(roots, roots[sealed]) & ~sealed,
        concepts=cohort.concepts[positions],
        certainties=certainties[positions],
        kept=kept[positions],
        view_counts=np.array([len(each.source_hashes) for each in stored], np.int64),
        view_hashes=np.array([image for each in stored for image in each.source_hashes]),
    )
