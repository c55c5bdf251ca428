"""The audit that is stored with a data set: its counts, and what in it could falsify a score."""

from collections.abc import Iterable
from typing import Any

from pydantic import Field

from cbmtune.datasets.schema import Frozen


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


class ConceptCounts(Frozen):
    """Subjects per value, or for a continuous concept its lowest and highest value."""

    name: str
    values: dict[str, int] = Field(default_factory=dict)
    extent: tuple[float, float] | None = None
    missing: int


class Audit(Frozen):
    """Counts are of subjects, over all splits."""

    subjects: int
    views: int
    groups: int
    splits: dict[str, int]
    sealed: tuple[str, ...] = ()
    """The splits that sweeps and training never read."""
    classes: dict[str, int]
    views_per_subject: dict[int, int]
    named_views: dict[str, int] = Field(default_factory=dict)
    embeddings: str = ""
    """If the views are embeddings, their width and origin in words."""
    concepts: tuple[ConceptCounts, ...]
    variables: tuple[ConceptCounts, ...] = ()
    findings: tuple[Finding, ...]
    kept: dict[str, int] = Field(default_factory=dict)
    """How many different values each kept column has."""
    scales: dict[str, str] = Field(default_factory=dict)
    """For each kind of deep image, its intensity scale and where that came from, in words."""
    recipe: dict[str, Any] = Field(default_factory=dict)
