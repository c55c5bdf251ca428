"""An imported data set in a model's terms, for `evaluate`, `interventions` and `predict`."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.evaluation.scoring import Prediction
from cbmtune.cbm.saved import inputs
from cbmtune.cbm.saved.alignment import Names, align_concepts, match_classes
from cbmtune.cbm.saved.given_variables import align_variables
from cbmtune.cbm.saved.model import Model
from cbmtune.cbm.saved.subject_views import SubjectViews, stored_views
from cbmtune.cluster.documents import validate
from cbmtune.cluster.errors import UserError
from cbmtune.datasets.copies import copies_of, signatures
from cbmtune.datasets.dataset import Dataset, open_dataset
from cbmtune.datasets.format.manifest import digest
from cbmtune.datasets.shifts.shift import Shift, shifted
from cbmtune.tuning.outputs.progress import progress

NameMaps = Mapping[str, Mapping[str, Any]]
"""`Names` as plain dictionaries."""
T = TypeVar("T")

SUBJECTS_AT_ONCE = 1024


@dataclass(frozen=True)
class ScoredData:
    """The subjects to score a model on, with the model's classes and concept columns."""

    dataset: Dataset
    unmatched: list[str]
    """A sentence on each class, concept or value that the model and the data do not share."""
    seen: int
    """The split's subjects with a view that the model was trained on, or a near copy of one."""
    seen_left_out: bool
    same_group: int | None
    """Other subjects of a training subject's group. None if the training data is not at hand."""
    unlike: int
    """The subjects that are scored, though `predict` would refuse their masks or views."""


def scored_splits(data: str | Path, split: str | None) -> list[Dataset]:
    """The named split. By default each sealed one, `test` first, or all subjects if none is."""
    dataset = open_dataset(str(data), split or "all")
    sealed = [] if split else sorted(dataset.sealed_splits, key=lambda name: name != "test")
    return [open_dataset(str(data), name) for name in sealed] or [dataset]


def scored_data(
    model: Model, dataset: Dataset, names: NameMaps | None, asked: bool, shift: Shift
) -> ScoredData:
    """Subjects that the model was trained on are left out, unless there are no others.

    They also stay in a development split that was `asked` for by name.
    """
    faults = inputs.check_dataset(model.card, dataset)
    unlike = set(dataset.ids[list(map(bool, faults))].tolist())
    dataset, notes = _in_classes_of(model, dataset, parse_names(names))
    training = _training_data(model, dataset)
    seen = _seen(model, dataset, training)
    trained_groups = [*(training.groups if training else ()), *dataset.groups[seen]]
    related = set(dataset.ids[~seen & np.isin(dataset.groups, trained_groups)].tolist())
    is_test = not asked or dataset.split in dataset.sealed_splits
    leave_out = is_test and bool(seen.any() and not seen.all())
    dataset = shifted(_part(dataset, ~seen) if leave_out else dataset, shift)
    dataset, more = in_concepts_of(model, dataset, parse_names(names))
    scored = set(dataset.ids.tolist())
    same_group = len(related & scored) if training else None
    return ScoredData(
        dataset, notes + more, int(seen.sum()), leave_out, same_group, len(unlike & scored)
    )


def _training_data(model: Model, dataset: Dataset) -> Dataset | None:
    """The model's training subjects, if they are at hand. It holds no name of theirs itself."""
    uri = model.card.data.uri
    if uri.startswith("s3://") and not dataset.uri.startswith("s3://"):
        return None  # Local work opens no connection.
    try:
        training = open_dataset(uri, "all")
        return training.where(_subjects_with(model.identical_views(training), training))
    except UserError:
        return None


def _seen(model: Model, dataset: Dataset, training: Dataset | None) -> Array:
    """[n] whether one of the subject's views is a training view, or a near copy of one."""
    views, known = model.identical_views(dataset), model.signatures
    if known is None and training:
        known = signatures(training)
    return _subjects_with(views if known is None else views | copies_of(known, dataset), dataset)


def _subjects_with(views: Array, dataset: Dataset) -> Array:
    return np.logical_or.reduceat(views, dataset.offsets[:-1])


def parse_names(names: NameMaps | None) -> Names:
    return validate(Names, names or {}, "names")


def in_concepts_of(model: Model, dataset: Dataset, names: Names) -> tuple[Dataset, list[str]]:
    """The data with the model's concepts and clinical variables, and notes on what differed."""
    card = model.card
    dataset, notes = align_concepts(dataset, card.meaning, card.scales[0].spread, names)
    if card.config.kind.oracle:
        require_concepts(dataset, notes)
    dataset, of_variables = align_variables(dataset, card, names)
    return dataset, (notes if card.config.kind.has_concepts else []) + of_variables


def require_concepts(dataset: Dataset, notes: list[str]) -> None:
    if np.isnan(dataset.concepts).all():
        fault = f"{dataset.uri} has no value for any of the model's concepts."
        raise UserError("\n".join([fault, *notes]))


def _in_classes_of(model: Model, dataset: Dataset, names: Names) -> tuple[Dataset, list[str]]:
    """Subjects of a class that the model lacks are left out, unless it may only be misnamed."""
    ours, theirs = model.card.meaning.classes, dataset.schema.classes
    places = match_classes(theirs, ours, names)
    labels = places[dataset.labels]
    unknown = {theirs[at]: int((dataset.labels == at).sum()) for at in np.flatnonzero(places < 0)}
    spare = [name for at, name in enumerate(ours) if at not in places]
    unmapped = len(unknown) > list(names.classes.values()).count("")
    if (unmapped and spare) or (labels < 0).all():
        raise UserError(
            f"{dataset.uri} has the classes {', '.join(unknown)}, which the model lacks, and the "
            f"model has {', '.join(spare or ours)}. Match them with --map-class DATA=MODEL, or "
            "leave one out with --map-class DATA="
        )
    listed = ", ".join(f"'{name}' ({count:,})" for name, count in unknown.items() if count)
    note = f"Subjects of classes that the model lacks are left out: {listed}. See --map-class."
    schema = dataset.schema.model_copy(update={"classes": ours})
    relabelled = replace(dataset, schema=schema, labels=labels)
    # A shift that paints by class caches its pixels under the fingerprint.
    if theirs != ours or names.classes:
        relabelled = replace(relabelled, fingerprint=digest(dataset.fingerprint, places.tolist()))
    return (_part(relabelled, labels >= 0), [note]) if listed else (relabelled, [])


def _part(dataset: Dataset, chosen: Array) -> Dataset:
    fingerprint = digest(dataset.fingerprint, np.flatnonzero(~chosen).tolist())
    return replace(dataset.where(chosen), fingerprint=fingerprint)


def with_progress(subjects: Iterable[T], total: int) -> Iterator[T]:
    with progress("subjects") as update:
        for done, subject in enumerate(subjects):
            update(done, total)
            yield subject


def subject_pixels(model: Model, dataset: Dataset) -> Iterator[SubjectViews]:
    return with_progress(stored_views(model.card, dataset), len(dataset))


def predictions(
    model: Model, dataset: Dataset, known: Array | None = None, hard: bool = False
) -> Prediction:
    """For every subject, a part at a time, so that only the answers need be in memory.

    The model that reads true concepts takes them from the data, where they are not `known`.
    """
    subjects = subject_pixels(model, dataset)
    classes, concepts = [], []
    for start in range(0, len(dataset), SUBJECTS_AT_ONCE):
        pixels, given = islice(subjects, SUBJECTS_AT_ONCE), known
        ensemble = model.encode_subjects(pixels, variables=dataset.variables[start:])
        if model.card.config.kind.oracle:
            truth = dataset.concepts[start : start + SUBJECTS_AT_ONCE]
            given = truth if known is None else np.where(np.isnan(known), truth, known)
        part = ensemble.predict_hard() if hard else ensemble.predict(given)
        classes.append(part.classes)
        concepts.append(part.concepts)
    next(subjects, None)  # Its end closes the progress bar.
    return Prediction(np.concatenate(classes), np.concatenate(concepts))
