"""`predict` with a row for each subject: of an imported data set, a folder or a table."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path

import numpy as np

from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.evaluation.scoring import Prediction
from cbmtune.cbm.maps import drawing
from cbmtune.cbm.saved import inputs
from cbmtune.cbm.saved.alignment import match_classes
from cbmtune.cbm.saved.card import Card
from cbmtune.cbm.saved.model import Model
from cbmtune.cluster.errors import UserError
from cbmtune.datasets.dataset import open_dataset
from cbmtune.datasets.importing.scans import Scan, find_scans
from cbmtune.datasets.threads import in_threads
from cbmtune.datasets.words import printable
from cbmtune.tuning.api import site_data
from cbmtune.tuning.api.predict import likeliest
from cbmtune.tuning.api.site_data import SUBJECTS_AT_ONCE, NameMaps
from cbmtune.tuning.outputs.progress import say

Row = dict[str, object]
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
    images: str | Sequence[str] = (),
    mask: str | None = None,
    id: str | None = None,
    label: str | None = None,
    keep: Sequence[str] = (),
    sheet: str | None = None,
    maps: str | Path | None = None,
) -> list[Row]:
    """A row for each scan in a folder, or for each subject of a table, with no import.

    `images` and `mask` are patterns, as on import. `id`, `label` and `keep` name a table's columns.
    A subject that cannot be answered has None for its answers, and the cause as its `problem`.
    `maps` is a folder in which to draw where each concept was seen.
    """
    loaded = Model.open(model, trust)
    return list(file_rows(loaded, source, corrections, images, mask, id, label, keep, sheet, maps))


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
    faults, schema = inputs.check_dataset(card, dataset), card.meaning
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
    concepts = list(zip(schema.concepts, schema.slices, strict=True))
    for at, answer in enumerate(_answers(card, site_data.predictions(model, dataset, known))):
        row = _row(str(dataset.ids[at]), answer, faults[at]) | {"label": labels[dataset.labels[at]]}
        for concept, columns in concepts if card.config.kind.has_concepts else ():
            truth = dataset.concepts[at, columns]
            row[f"true_{concept.name}"] = (
                None if np.isnan(truth[0]) else likeliest(concept, truth)[0]
            )
        yield _with_kept(row, {name: str(values[at]) for name, values in dataset.kept.items()})


def file_rows(
    model: Model,
    source: str | Path,
    corrections: Mapping[str, str] | None,
    images: str | Sequence[str],
    mask: str | None,
    id: str | None,
    label: str | None,
    keep: Sequence[str],
    sheet: str | None,
    maps: str | Path | None,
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
    columns = [*filter(None, [label]), *keep]
    scans = find_scans(Path(source).expanduser(), patterns, mask, id, columns, sheet)
    if not patterns and card.data.most_views > max(1, card.preparation.patches):
        say("Each file is a subject of its own. To join views, use --images '{case}_*.png'.")
    problems: list[str] = []
    folder, folders = None if maps is None else drawing.maps_folder(card, maps), drawing.FileNames()

    def load(scan: Scan) -> Array | str:
        try:
            return inputs.from_files(card, scan.sources)
        except UserError as error:
            return str(error)

    def readable() -> Iterator[Array]:
        loaded = site_data.with_progress(in_threads(load, scans), len(scans))
        for scan, pixels in zip(scans, loaded, strict=True):
            problems.append(pixels if isinstance(pixels, str) else "")
            if not isinstance(pixels, str):
                if folder:
                    pictures = drawing.original_pictures(card, scan.sources)
                    drawing.write_maps(model, pixels, pictures, folder, f"{folders.add(scan.id)}/")
                yield pixels

    subjects, parts = readable(), []
    for first in subjects:
        part = chain([first], islice(subjects, SUBJECTS_AT_ONCE - 1))
        parts.append(model.encode_subjects(part).predict(known))
    if not parts:
        raise UserError(f"No subject of {source} can be answered. {problems[0]}")
    answers = chain.from_iterable(_answers(card, part) for part in parts)
    blank = next(_answers(card, parts[0]))
    for scan, problem in zip(scans, problems, strict=True):
        row = _row(_valid(scan.id), blank if problem else next(answers), _valid(problem))
        row["image"] = _valid("; ".join(str(own.image.path) for own in scan.sources))
        row |= {"label": scan.cells[label]} if label else {}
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


def _row(id: str, answer: Row, problem: str) -> Row:
    return {"id": id, **(dict.fromkeys(answer) if problem else answer), "problem": problem}


def _with_kept(row: Row, kept: Mapping[str, str]) -> Row:
    return row | {f"kept_{name}" if name in row else name: value for name, value in kept.items()}


def _valid(text: str) -> str:
    """File names need not be valid text."""
    return text.encode(errors="backslashreplace").decode()
