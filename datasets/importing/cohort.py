"""What every importer hands to the writer: annotated subjects whose images are still unread."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from cbmtune.datasets.images.decoding import File
from cbmtune.datasets.schema import Frozen, Schema


class Finding(Frozen):
    """Something that the user should know of, with every case of it."""

    kind: str
    summary: str
    cases: tuple[str, ...]


def finding(kind: str, summary: str, cases: Iterable[str]) -> list[Finding]:
    """One finding, or none if there are no cases."""
    # File names need not be valid text.
    listed = tuple(case.encode(errors="backslashreplace").decode() for case in cases)
    return [Finding(kind=kind, summary=summary, cases=listed)] if listed else []


@dataclass(frozen=True, slots=True)
class Source:
    image: File
    masks: tuple[File, ...] = ()


@dataclass(frozen=True, slots=True)
class Subject:
    id: str
    group: str
    label: int
    sources: tuple[Source, ...]
    split: str = "train"
    fold: int = -1


@dataclass(frozen=True)
class Cohort:
    schema: Schema
    subjects: Sequence[Subject]
    concepts: NDArray[np.float32]  # [N, K]
    certainties: NDArray[np.float32] | None = None  # [N, K]
    findings: Sequence[Finding] = ()
    kept: Mapping[str, Sequence[str]] = field(default_factory=dict)  # [N] each


def join_groups(ties: Iterable[Iterable[Hashable]]) -> NDArray[np.int64]:
    """For each subject, the first subject that a chain of shared ties connects it to."""
    parent: list[int] = []
    owner: dict[Hashable, int] = {}

    def root(subject: int) -> int:
        while parent[subject] != subject:
            parent[subject] = subject = parent[parent[subject]]
        return subject

    for subject, own in enumerate(ties):
        parent.append(subject)
        for tie in own:
            low, high = sorted((root(subject), root(owner.setdefault(tie, subject))))
            parent[high] = low
    return np.array([root(subject) for subject in range(len(parent))], np.int64)
