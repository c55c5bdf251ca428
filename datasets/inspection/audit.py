"""What was imported, and what in it could falsify a score."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from cbmtune.datasets.folds import USUAL_FOLDS, classes_by_group, straddling
from cbmtune.datasets.format.manifest import is_sealed
from cbmtune.datasets.format.shards import Index
from cbmtune.datasets.importing.cohort import Finding, finding
from cbmtune.datasets.schema import Concept, Frozen, Schema
from cbmtune.datasets.words import some

_GIVES_AWAY = 0.95
_FEWEST_TO_JUDGE = 20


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
    classes: dict[str, int]
    views_per_subject: dict[int, int]
    concepts: tuple[ConceptCounts, ...]
    findings: tuple[Finding, ...]
    kept: dict[str, int] = Field(default_factory=dict)
    """How many different values each kept column has."""
    recipe: dict[str, Any] = Field(default_factory=dict)


def audit(
    schema: Schema,
    index: Index,
    splits: Sequence[str],
    stored_hashes: Sequence[str],
    earlier: Sequence[Finding],
) -> Audit:
    """Count and check a whole data set. `splits` is per subject, `stored_hashes` per view."""
    development = np.array([not is_sealed(split) for split in splits])
    findings = [
        *earlier,
        *_identical_images(schema, index, stored_hashes),
        *finding(
            "shared-with-test",
            "Development subjects that share an image or a group with a test subject; "
            "sweeps and training leave them out",
            index.ids[index.shares_with_test],
        ),
    ]
    if (searched := development & ~index.shares_with_test).any():
        findings += _fold_troubles(schema, index.where(searched))
        findings += finding(
            "gives-label-away",
            "Concepts that alone give the label away; leave out any that restates the diagnosis",
            _giveaways(schema, index.where(searched)),
        )
    return Audit(
        subjects=len(index.ids),
        views=len(index.view_hashes),
        groups=len(set(index.groups.tolist())),
        splits=Counter(splits),
        classes=_tally(schema.classes, index.labels),
        views_per_subject=dict(sorted(Counter(index.view_counts.tolist()).items())),
        concepts=tuple(_counts(*each) for each in _readings(schema, index)),
        findings=tuple(findings),
    )


def _readings(
    schema: Schema, index: Index
) -> Iterator[tuple[Concept, NDArray[np.bool_], NDArray[Any]]]:
    """Each concept, who has it recorded, and their values: positions in `values`, or numbers."""
    for concept, columns in zip(schema.concepts, schema.slices, strict=True):
        known = ~np.isnan(index.concepts[:, columns.start])
        block = index.concepts[known, columns]
        if concept.kind == "categorical":
            yield concept, known, block.argmax(axis=1)
        else:
            yield concept, known, block[:, 0].astype(int if concept.values else float)


def _tally(names: Sequence[str], positions: NDArray[Any]) -> dict[str, int]:
    return dict(zip(names, np.bincount(positions, minlength=len(names)).tolist(), strict=True))


def _counts(concept: Concept, known: NDArray[np.bool_], values: NDArray[Any]) -> ConceptCounts:
    missing = int((~known).sum())
    if concept.values:
        return ConceptCounts(
            name=concept.name, values=_tally(concept.values, values), missing=missing
        )
    extent = (values.min(), values.max()) if len(values) else None
    return ConceptCounts(name=concept.name, extent=extent, missing=missing)


def _identical_images(schema: Schema, index: Index, hashes: Sequence[str]) -> list[Finding]:
    owners = defaultdict(list)
    subjects = np.repeat(np.arange(len(index.ids)), index.view_counts).tolist()
    for subject, image in zip(subjects, hashes, strict=True):
        owners[image].append(subject)
    copies = [own for own in owners.values() if len(own) > 1]
    shared = list(dict.fromkeys(tuple(sorted(set(own))) for own in copies if len(set(own)) > 1))
    repeaters = {subject for own in copies for subject, n in Counter(own).items() if n > 1}
    return [
        *finding(
            "identical-images",
            "Subjects with an identical image, now joined in one group",
            (" = ".join(index.ids[list(own)]) for own in shared),
        ),
        *finding(
            "identical-images-disagree",
            "Identical images with different labels; check their rows",
            (
                " = ".join(f"{index.ids[i]} ({schema.classes[index.labels[i]]})" for i in own)
                for own in shared
                if len(set(index.labels[list(own)])) > 1
            ),
        ),
        *finding(
            "repeated-views", "Subjects that have the same view twice", index.ids[sorted(repeaters)]
        ),
    ]


def _fold_troubles(schema: Schema, index: Index) -> list[Finding]:
    folds = len(set(index.folds.tolist())) if index.folds.min() >= 0 else USUAL_FOLDS
    groups = np.unique(index.groups, return_inverse=True)[1]

    def rare(names: Sequence[str], values: NDArray[Any], among: NDArray[Any]) -> list[str]:
        counts = classes_by_group(values, among, len(names)).sum(axis=0)
        return [f"{name} ({n})" for name, n in zip(names, counts, strict=True) if n < folds]

    rare_values = (
        f"{concept.name}: {some(found)}"
        for concept, known, values in _readings(schema, index)
        if concept.values and known.any() and (found := rare(concept.values, values, groups[known]))
    )
    return [
        *finding(
            "rare-classes",
            f"Classes in too few groups for {folds} folds; merge or drop them with --class",
            rare(schema.classes, index.labels, groups),
        ),
        *finding(
            "rare-concepts",
            f"Concept values too rare to be scored in each of {folds} folds",
            rare_values,
        ),
        *finding(
            "folds-split-groups",
            "Subjects in two folds that share a group or an image; a sweep will refuse that",
            (
                " and ".join(index.ids[list(pair)])
                for pair in straddling(groups.tolist(), index.folds.tolist())
            ),
        ),
    ]


def _giveaways(schema: Schema, index: Index) -> Iterator[str]:
    """Concepts from which a lookup table, or thresholds on a number, get nearly every label."""
    classes = len(schema.classes)
    for concept, known, values in _readings(schema, index):
        labels = index.labels[known]
        sizes = np.bincount(labels, minlength=classes)
        present = sizes > 0
        if len(labels) < _FEWEST_TO_JUDGE or present.sum() < 2:
            continue
        if not concept.values:
            middles = sorted(
                (np.median(values[labels == c]), sizes[c]) for c in np.flatnonzero(present)
            )
            ranks = np.cumsum([size for _, size in middles])[:-1]
            values = np.searchsorted(np.sort(values)[ranks], values, side="right")
        table = np.zeros((values.max() + 1, classes))
        np.add.at(table, (values, labels), 1 / sizes[labels])
        if (accuracy := table.max(axis=1).sum() / present.sum()) >= _GIVES_AWAY:
            yield f"{concept.name} (balanced accuracy {accuracy:.2f})"
