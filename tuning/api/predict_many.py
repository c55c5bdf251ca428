"""`predict` with a row for each subject: of an imported data set, a folder or a table."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

import numpy as np

from cbmtune.cbm.evaluation.scoring import Prediction
from cbmtune.cbm.maps import drawing
from cbmtune.cbm.saved import given_variables
from cbmtune.cbm.saved.alignment import match_classes
from cbmtune.cbm.saved.card import Card
from cbmtune.cbm.saved.given_variables import Reading, Typed
from cbmtune.cbm.saved.inputs import check_dataset, from_files, in_order, require_names
from cbmtune.cbm.saved.model import Model
from cbmtune.cbm.saved.subject_views import SubjectViews
from cbmtune.cluster.errors import UserError
from cbmtune.datasets.dataset import open_dataset
from cbmtune.datasets.importing.scans import find_scans
from cbmtune.datasets.threads import in_threads
from cbmtune.datasets.words import printable
from cbmtune.tuning.api import site_data
from cbmtune.tuning.api.predict import likeliest
from cbmtune.tuning.api.site_data import SUBJECTS_AT_ONCE, NameMaps
from cbmtune.tuning.outputs.progress import say

Row = dict[str, object]
Patterns = str | Sequence[str] | Mapping[str, str | Sequence[str]]
_STORED_SIDE = 512
"""Of the imported views that maps are drawn on."""


def predict_data(
    model: Model | str | Path,
    data: str | Path,
    split: str = "all",
    corrections: Mapping[str, str] | None = None,
    trust: bool = False,
    *,
    names: NameMaps | None = None,
    maps: str | Path | None = None,
) -> list[Row]:
    """A row for each subject of an imported data set. docs/training.md lists the columns.

    `names` maps the data's classes, concepts and values onto the model's, as in `evaluate`.
    `maps` is a folder in which to draw where each concept was seen.
    """
    return list(data_rows(Model.open(model, trust), data, split, corrections, names, maps))


def predict_files(
    model: Model | str | Path,
    source: str | Path,
    corrections: Mapping[str, str] | None = None,
    trust: bool = False,
    *,
    images: Patterns = (),
    mask: str | None = None,
    id: str | None = None,
    label: str | None = None,
    keep: Sequence[str] = (),
    sheet: str | None = None,
    inputs: Typed | None = None,
    maps: str | Path | None = None,
) -> list[Row]:
    """A row for each scan in a folder, or for each subject of a table, with no import.

    `images` and `mask` are patterns, as on import. `id`, `label` and `keep` name a table's columns.
    For a model of embeddings, `source` may also be a Parquet or `.npy` file with one in each row.
    Clinical variables come from the table's columns, but for those that `inputs` sets for everyone.
    A subject that cannot be answered has None for its answers, and the cause as its `problem`.
    `maps` is a folder in which to draw where each concept was seen.
    """
    options = images, mask, id, label, keep, sheet, maps, inputs
    return list(file_rows(Model.open(model, trust), source, corrections, *options))


def data_rows(
    model: Model,
    data: str | Path,
    split: str,
    corrections: Mapping[str, str] | None,
    names: NameMaps | None,
    maps: str | Path | None,
) -> Iterator[Row]:
    card, known = model.card, model.corrections(corrections or {})
    folder = None if maps is None else drawing.maps_folder(card, maps)
    dataset, renamed = open_dataset(str(data), split), site_data.parse_names(names)
    faults, schema = check_dataset(card, dataset), card.meaning
    dataset, notes = site_data.in_concepts_of(model, dataset, renamed)
    places = match_classes(dataset.schema.classes, schema.classes, renamed)
    pairs = list(zip(dataset.schema.classes, places, strict=True))
    labels = [schema.classes[place] if place >= 0 else name for name, place in pairs]
    if unknown := [name for name, place in pairs if place < 0]:
        notes.append(f"The model has no classes {', '.join(unknown)}. See --map-class.")
    for note in notes:
        say(printable(note))
    if folder:
        folders, whole = drawing.FileNames(), dataset.subject_pixels(_STORED_SIDE, 1.0, False)
        each = zip(
            dataset.ids, faults, site_data.subject_pixels(model, dataset), whole, strict=True
        )
        for name, _, pixels, views in (own for own in each if not own[1]):
            pictures = drawing.stored_pictures(views)
            drawing.write_maps(model, pixels, pictures, folder, f"{folders.add(name)}/")
    concepts, paths = list(zip(schema.concepts, schema.slices, strict=True)), dataset.paths()
    has_paths = any(paths)
    for at, answer in enumerate(_answers(card, site_data.predictions(model, dataset, known))):
        row = _row(str(dataset.ids[at]), answer, faults[at])
        row |= {"image": _valid("; ".join(paths[at]))} if has_paths else {}
        row["label"] = labels[dataset.labels[at]]
        own = dataset.view_names[dataset.offsets[at] : dataset.offsets[at + 1]]
        row |= _missing_views(card, [n for i, n in enumerate(dataset.schema.views) if i in own])
        for concept, columns in concepts if card.config.kind.has_concepts else ():
            truth = dataset.concepts[at, columns]
            row[f"true_{concept.name}"] = (
                None if np.isnan(truth[0]) else likeliest(concept, truth)[0]
            )
        row |= _inputs(card, given_variables.stored_readings(card, dataset.variables[at]))
        yield _with_kept(row, {name: str(values[at]) for name, values in dataset.kept.items()})


def file_rows(
    model: Model,
    source: str | Path,
    corrections: Mapping[str, str] | None,
    images: Patterns,
    mask: str | None,
    id: str | None,
    label: str | None,
    keep: Sequence[str],
    sheet: str | None,
    maps: str | Path | None,
    inputs: Typed | None,
) -> Iterator[Row]:
    card, known = model.card, model.corrections(corrections or {})
    if card.config.kind.oracle:
        raise UserError(
            f"{card.config.model} reads recorded concepts. Import them, and use --data."
        )
    if card.needs_masks and not mask:
        raise UserError(
            "This model needs each image's mask. Say where they are, as in "
            "--images '{case}.png' --mask '{case}_mask.png'."
        )
    patterns = [images] if isinstance(images, str) else images
    require_names(card, list(patterns) if isinstance(patterns, Mapping) else [""])
    source, common = Path(source).expanduser(), given_variables.by_variable(card, inputs or {})
    listed = [] if source.is_dir() else [v for v in card.meaning.variables if v.name not in common]
    # What is wrong for everyone is told before any image is read.
    given_variables.read_variables(card, common | {variable.name: None for variable in listed})
    columns = dict.fromkeys([*filter(None, [label]), *keep, *(own.name for own in listed)])
    scans = find_scans(source, patterns, mask, id, list(columns), sheet, card.preparation.embedding)
    scans = [replace(scan, sources=in_order(card, scan.sources)) for scan in scans]
    ids = [scan.id for scan in scans]
    cells = {
        own.name: given_variables.table_values(own, [scan.cells[own.name] for scan in scans], ids)
        for own in listed
    }
    readings: dict[int, dict[str, Reading]] = {}
    if source.is_dir() and not patterns and card.data.most_views > max(1, card.preparation.patches):
        say("Each file is a subject of its own. To join views, use --images '{case}_*.png'.")
    elif not (patterns or id) and card.data.most_views > 1:
        say("Each row is a subject of its own. To join views, use --id.")
    problems: list[str] = []
    folder, folders = None if maps is None else drawing.maps_folder(card, maps), drawing.FileNames()

    def load(at: int) -> SubjectViews | str:
        try:
            typed = common | {name: values[at] for name, values in cells.items()}
            readings[at] = given_variables.read_variables(card, typed)
            return from_files(card, scans[at].sources)
        except UserError as error:
            return str(error)

    def readable() -> Iterator[SubjectViews]:
        loaded = site_data.with_progress(in_threads(load, range(len(scans))), len(scans))
        for scan, pixels in zip(scans, loaded, strict=True):
            problems.append(pixels if isinstance(pixels, str) else "")
            if not isinstance(pixels, str):
                if folder:
                    pictures = drawing.original_pictures(card, scan.sources)
                    drawing.write_maps(model, pixels, pictures, folder, f"{folders.add(scan.id)}/")
                yield pixels

    # A subject's variables are asked for only after its pixels, when its `problem` is known.
    variables = (
        given_variables.variable_columns(card, readings[at])
        for at, problem in enumerate(problems)
        if not problem
    )
    subjects, parts = readable(), []
    for first in subjects:
        part = chain([first], islice(subjects, SUBJECTS_AT_ONCE - 1))
        parts.append(model.encode_subjects(part, variables=variables).predict(known))
    if not parts:
        raise UserError(f"No subject of {source} can be answered. {problems[0]}")
    notes = [own.note for each in readings.values() for own in each.values() if own.note]
    if notes:
        say(
            printable(
                f"{len(notes):,} value(s) were not read as given: see `input_notes`. {notes[0]}"
            )
        )
    answers = chain.from_iterable(_answers(card, part) for part in parts)
    blank = next(_answers(card, parts[0]))
    for at, (scan, problem) in enumerate(zip(scans, problems, strict=True)):
        row = _row(_valid(scan.id), blank if problem else next(answers), _valid(problem))
        row["image"] = _valid("; ".join(str(own.image.path) for own in scan.sources))
        row |= _missing_views(card, [own.name for own in scan.sources])
        row |= {"label": scan.cells[label]} if label else {}
        row |= _inputs(card, readings.get(at, {}))
        yield _with_kept(row, {name: scan.cells[name] for name in keep})


def _answers(card: Card, prediction: Prediction) -> Iterator[Row]:
    schema, threshold = card.meaning, card.decision.threshold
    columns = [f"p_{name}" for name in schema.classes]
    columns += [f"c_{name}" for name in schema.columns if card.config.kind.has_concepts]
    rule = {} if threshold is None else {"threshold": round(threshold, 6)}
    for at, label in enumerate(card.decision.labels(prediction.classes)):
        numbers = np.hstack([prediction.classes[at], prediction.concepts[at]], dtype=float)
        shown = zip(columns, numbers.round(6).tolist(), strict=False)
        yield {"prediction": schema.classes[label], **rule, **dict(shown)}


def _inputs(card: Card, readings: Mapping[str, Reading]) -> Row:
    own = {v.name: readings.get(v.name, Reading(None)) for v in card.meaning.variables}
    notes = " ".join(reading.note for reading in own.values() if reading.note)
    values: Row = {f"input_{name}": reading.value for name, reading in own.items()}
    return values | {"input_notes": notes} if values else {}


def _missing_views(card: Card, names: Collection[str]) -> Row:
    lacking = (
        name for name in card.meaning.views if name.casefold() not in map(str.casefold, names)
    )
    return {"missing_views": "; ".join(lacking)} if card.config.fuses_by_name else {}


def _row(id: str, answer: Row, problem: str) -> Row:
    return {"id": id, **(dict.fromkeys(answer) if problem else answer), "problem": problem}


def _with_kept(row: Row, kept: Mapping[str, str]) -> Row:
    return row | {f"kept_{name}" if name in row else name: value for name, value in kept.items()}


def _valid(text: str) -> str:
    """File names need not be valid text."""
    return text.encode(errors="backslashreplace").decode()
