"""Counting what was imported, and finding what in it could falsify a score."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cbmtune.datasets.format.audit import Audit, ConceptCounts, Finding, finding
from cbmtune.datasets.format.shards import Index
from cbmtune.datasets.groups import USUAL_FOLDS, Indices, classes_by_group, straddling
from cbmtune.datasets.importing.cohort import Cohort
from cbmtune.datasets.importing.duplicates import Duplicates
from cbmtune.datasets.importing.indexing import Stored
from cbmtune.datasets.importing.split_names import is_sealed
from cbmtune.datasets.schema import Concept, Schema
from cbmtune.datasets.words import some

_GIVES_AWAY = 0.95
_FEWEST_TO_JUDGE = 20


def audit(cohort: Cohort, index: Index, splits: Sequence[str], duplicates: Duplicates) -> Audit:
    """Count and check a whole data set. `splits` names the split of each subject of `index`."""
    schema, development = cohort.schema, np.array([not is_sealed(split) for split in splits])
    of_variables = replace(index, concepts=index.variables)
    findings = [
        *cohort.findings,
        *(_shared_images(schema, index, duplicates) if duplicates.signatures.size else ()),
        *finding(
            "shared-with-test",
            "Development subjects that share an image or a group with a test subject; "
            "sweeps and training leave them out",
            index.ids[index.shares_with_test],
        ),
    ]
    if (searched := development & ~index.shares_with_test).any():
        ids = np.array([subject.id for subject in cohort.subjects])
        causes = {name: ids[pairs] for name, pairs in cohort.joined_by.items()}
        causes["shared images"] = index.ids[duplicates.pairs]
        findings += _fold_troubles(schema, index.where(searched), causes)
        findings += finding(
            "gives-label-away",
            "Concepts that alone give the label away; leave out any that restates the diagnosis",
            _giveaways(schema, index.where(searched)),
        )
        findings += finding(
            "variable-gives-label-away",
            "Clinical variables that alone give the label away; leave out any that is known only "
            "after the diagnosis",
            _giveaways(schema.of_variables, of_variables.where(searched)),
        )
    return Audit(
        subjects=len(index.ids),
        views=len(index.view_hashes),
        groups=len(set(index.groups.tolist())),
        splits=Counter(splits),
        sealed=tuple(filter(is_sealed, dict.fromkeys(splits))),
        classes=_tally(schema.classes, index.labels),
        named_views=_named_views(schema, index),
        views_per_subject=dict(sorted(Counter(index.view_counts.tolist()).items())),
        concepts=tuple(_counts(*each) for each in _readings(schema, index)),
        variables=tuple(_counts(*each) for each in _readings(schema.of_variables, of_variables)),
        findings=tuple(findings),
        kept={n: len(set(c) - {""}) for n, c in zip(cohort.kept, index.kept.T, strict=True)},
        scales=dict(cohort.scales),
    )


def equal_embeddings(stored: Sequence[Stored]) -> list[Finding]:
    """Those may come from copies of one image, but also from blank tiles or a failed extraction."""
    owners: dict[str, dict[str, None]] = defaultdict(dict)
    for each in stored:
        for view in each.digests.stored_hashes:
            owners[view][each.subject.id] = None
    return finding(
        "equal-embeddings",
        "Subjects with an equal embedding; if they share an image, give them one --group",
        dict.fromkeys(some(list(ids)) for ids in owners.values() if len(ids) > 1),
    )


def _named_views(schema: Schema, index: Index) -> dict[str, int]:
    owners = np.repeat(np.arange(len(index.ids)), index.view_counts)
    return {n: len(np.unique(owners[index.view_names == at])) for at, n in enumerate(schema.views)}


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


def _shared_images(schema: Schema, index: Index, duplicates: Duplicates) -> list[Finding]:
    subjects = duplicates.subjects

    def sharing(sets: Indices, chosen: Indices) -> list[list[int]]:
        """The subjects of each of the chosen sets of views, if they are several."""
        owners, views = defaultdict(set), np.isin(sets, chosen)
        for number, subject in zip(sets[views].tolist(), subjects[views].tolist(), strict=True):
            owners[number].add(subject)
        several = (tuple(sorted(own)) for own in owners.values() if len(own) > 1)
        return list(map(list, dict.fromkeys(several)))

    same, copies = duplicates.identical, duplicates.copies
    identical = sharing(same, same[same != np.arange(len(same))])
    saved_again = sharing(copies, copies[copies != duplicates.same_source])
    owned, times = np.unique(np.column_stack([subjects, same]), axis=0, return_counts=True)
    shown = np.bincount(subjects, duplicates.signatures[:, 0, 0])
    return [
        *finding(
            "identical-images",
            "Subjects with an identical image, now joined in one group",
            (" = ".join(index.ids[own]) for own in identical),
        ),
        *finding(
            "near-copies",
            "Subjects with resized or recompressed copies of one image, now joined in one group",
            (" = ".join(index.ids[own]) for own in saved_again),
        ),
        *finding(
            "identical-images-disagree",
            "Copies of one image with different labels; check their rows",
            (
                " = ".join(f"{index.ids[i]} ({schema.classes[index.labels[i]]})" for i in own)
                for own in identical + saved_again
                if len(set(index.labels[own])) > 1
            ),
        ),
        *finding(
            "repeated-views",
            "Subjects that have the same view twice",
            index.ids[np.unique(owned[times > 1, 0])],
        ),
        *finding(
            "blank-subjects",
            "Subjects whose views are all blank; check the files, --crop and --window",
            index.ids[shown == 0],
        ),
    ]


def _large_groups(index: Index, folds: int, causes: dict[str, NDArray[np.str_]]) -> Iterator[str]:
    """`causes` holds the pairs of ids that each column, or a shared image, has joined."""
    for group, size in Counter(index.groups.tolist()).most_common(folds):
        if size > max(-(-len(index.ids) // folds), 4):
            members = index.ids[index.groups == group]
            named = (name for name, pairs in causes.items() if np.isin(pairs, members).any())
            yield (
                f"{size:,} of {len(index.ids):,} subjects ({some(members.tolist(), 3)}), "
                f"joined by {' and '.join(named)}"
            )


def _fold_troubles(
    schema: Schema, index: Index, causes: dict[str, NDArray[np.str_]]
) -> list[Finding]:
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
            "large-groups",
            f"Groups too large for one of {folds} folds; if a value there names no patient, "
            "give it with --missing",
            _large_groups(index, folds, causes),
        ),
        *finding(
            "rare-classes",
            f"Classes in too few groups for {folds} folds; merge or drop them with --class",
            rare(schema.classes, index.labels, groups),
        ),
        *finding(
            "rare-concepts",
            f"Concept values in fewer groups than there are folds ({folds})",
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
