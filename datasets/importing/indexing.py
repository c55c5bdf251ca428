"""The index of the subjects that were stored. A shared image joins their groups."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cbmtune.datasets.format.shards import Index
from cbmtune.datasets.groups import connected, tied_pairs
from cbmtune.datasets.importing.cohort import Cohort, Subject
from cbmtune.datasets.importing.duplicates import Digests, Duplicates
from cbmtune.datasets.importing.split_names import is_sealed


@dataclass(frozen=True, slots=True)
class Stored:
    """A subject whose views are in a shard, and its position in the cohort."""

    position: int
    subject: Subject
    digests: Digests
    mask_hash: str
    view_names: Sequence[str]


def build_index(cohort: Cohort, stored: Sequence[Stored], duplicates: Duplicates) -> Index:
    subjects = [each.subject for each in stored]
    positions = [each.position for each in stored]
    given = tied_pairs([subject.group] for subject in subjects)
    firsts = connected(len(subjects), given, duplicates.pairs)
    sealed = np.array([is_sealed(subject.split) for subject in subjects])
    certainties = cohort.concepts[:, :0] if cohort.certainties is None else cohort.certainties
    variables = cohort.concepts[:, :0] if cohort.variables is None else cohort.variables
    kept = np.array(list(cohort.kept.values()), str).reshape(-1, len(cohort.subjects)).T
    places = {name: at for at, name in enumerate(cohort.schema.views)}
    return Index(
        ids=np.array([subject.id for subject in subjects]),
        groups=np.array([subjects[first].group for first in firsts]),
        labels=np.array([subject.label for subject in subjects], np.int64),
        folds=np.array([subject.fold for subject in subjects], np.int64),
        shares_with_test=np.isin(firsts, firsts[sealed]) & ~sealed,
        concepts=cohort.concepts[positions],
        certainties=certainties[positions],
        variables=variables[positions],
        kept=kept[positions],
        view_counts=np.bincount(duplicates.subjects),
        view_hashes=np.array([view for each in stored for view in each.digests.source_hashes]),
        view_names=np.array([places.get(n, 0) for each in stored for n in each.view_names]),
    )
