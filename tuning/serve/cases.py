"""One subject or upload at a time: its views, the answer with its reasons, and its corrections."""

import hashlib
import io
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property, lru_cache
from threading import Lock

import numpy as np

from cbmtune.cbm.interventions.bottleneck import Ensemble
from cbmtune.cbm.maps.attribution import require_maps
from cbmtune.cbm.maps.drawing import Canvas, Picture, canvases, original_pictures, png
from cbmtune.cbm.saved import inputs
from cbmtune.cbm.saved.given_variables import (
    Reading,
    Typed,
    read_variables,
    stored_readings,
    variable_columns,
)
from cbmtune.cbm.saved.model import Model
from cbmtune.cbm.saved.subject_views import SubjectViews, stored_views
from cbmtune.cluster.errors import UserError
from cbmtune.datasets.format.manifest import digest
from cbmtune.datasets.images.frames import File
from cbmtune.datasets.images.preparation import placement
from cbmtune.tuning.api.predict import Answer, answer_for, likeliest
from cbmtune.tuning.serve.corrections import Correction, Corrections, Record
from cbmtune.tuning.serve.gallery import Gallery, place_of
from cbmtune.tuning.serve.subjects import fold_model

_OPEN_CASES, _UPLOADS, _THUMBNAILS = 32, 16, 4096
"""How many of each stay in memory."""
_THUMBNAIL_SIDE = 224


class NotFound(UserError):
    """The server has no such case, view or map."""


@dataclass(frozen=True)
class Upload:
    """One subject's files."""

    images: Sequence[File]
    masks: Sequence[File]
    names: Sequence[str]
    """That of each image's views, or empty."""


@dataclass(frozen=True)
class Facts:
    """What is known of a case without the model. An upload has only its id and its views."""

    id: str
    label: str | None = None
    recorded: dict[str, str | float] = field(default_factory=dict)
    kept: dict[str, str] = field(default_factory=dict)
    fold: int | None = None
    """The fold whose model answers, counted from 1."""
    views: Sequence[str] = ()
    """The name of each picture, if the views are named."""


@dataclass(frozen=True)
class Case:
    facts: Facts
    model: Model
    pixels: SubjectViews
    """The views as the model reads them."""
    pictures: Sequence[Picture]
    """A subject's stored views, or an upload's whole images."""
    ensemble: Ensemble
    """The encoder has run once, so that a correction costs only the target head."""
    readings: dict[str, Reading]

    @cached_property
    def uncorrected(self) -> Answer:
        return answer_for(self.model.card, self.ensemble, self.model.corrections({}), self.readings)

    def answer(self, corrections: Mapping[str, str]) -> Answer:
        if not corrections:
            return self.uncorrected
        if not self.uncorrected.concepts:
            raise UserError("This model is a black box, and has no concepts to correct.")
        known = self.model.corrections(corrections)
        after = answer_for(self.model.card, self.ensemble, known, self.readings)
        if not np.isfinite(list(after.contributions.values())).all():
            raise UserError("A number is too large for the model. Check its value and its unit.")
        return replace(after, before=self.uncorrected)

    @cached_property
    def canvases(self) -> list[Canvas]:
        predicted = self.ensemble.predict().concepts[0]
        return list(canvases(self.model, self.pixels, predicted, self.pictures))


@dataclass(frozen=True)
class CaseAnswer:
    key: str
    facts: Facts
    views: int
    answer: Answer


class Cases:
    """Safe to share between threads. A correction does not wait while the encoder draws maps."""

    def __init__(self, model: Model, gallery: Gallery | None, corrections: Corrections) -> None:
        self.model, self.gallery, self.corrections = model, gallery, corrections
        self._uploads: dict[str, Case] = {}
        self._subject = lru_cache(_OPEN_CASES)(self._read_subject)
        self.thumbnail = lru_cache(_THUMBNAILS)(self._thumbnail)
        self._encoding, self._saving = Lock(), Lock()

    def predict(self, files: Upload, variables: Typed, corrections: Mapping[str, str]) -> Answer:
        """The answer for a subject's files, of which nothing is kept."""
        return self._read_files(files, variables).answer(corrections)

    def upload(self, files: Upload, variables: Typed) -> CaseAnswer:
        """Open a subject's files as a case. The same files get the same key, and corrections."""
        contents = (own.content or b"" for own in (*files.images, *files.masks))
        key = digest(
            [hashlib.sha256(own).hexdigest() for own in contents], *filter(None, files.names)
        )
        case = self._read_files(files, variables)
        with self._saving:
            others = [item for item in self._uploads.items() if item[0] != key]
            self._uploads = dict([*others, (key, case)][-_UPLOADS:])
        return self.correct(key, {})

    def correct(self, key: str, changes: Mapping[str, str | None]) -> CaseAnswer:
        """Set concepts, or take back those that are None, and save that. Others stay."""
        case = self._case(key)
        with self._saving:
            record = self.corrections.read(key)
            saved = {own.concept: own for own in record.corrections} if record else {}
            self._require_concepts(changes)
            saved = {name: own for name, own in saved.items() if name not in changes}
            given = {name: value for name, value in changes.items() if value is not None}
            answer = case.answer(self._understood(saved) | given)
            if changes:
                self.corrections.write(key, self._record(key, case, answer, saved, given))
            return CaseAnswer(key, case.facts, len(case.pictures), answer)

    def picture(self, key: str, view: int, column: str | None) -> bytes:
        """A view as a PNG file, under the map of a concept column if one is named."""
        case, card = self._case(key), self.model.card
        if card.embeddings:
            require_maps(card)
        if view >= len(case.pictures):
            raise NotFound(f"The case has no view {view}. They are counted from 0.")
        if column is None:
            return png(case.pictures[view].image.copy())
        at = place_of(column, card.meaning.columns, "map")
        with self._encoding:
            canvas = case.canvases[view]
        return png(canvas.with_map(at))

    def _record(
        self,
        key: str,
        case: Case,
        answer: Answer,
        saved: Mapping[str, Correction],
        given: Mapping[str, str],
    ) -> Record:
        made = (
            Correction(
                concept=name,
                corrected=answer.concepts[name].value,
                predicted=case.uncorrected.concepts[name].value,
                recorded=case.facts.recorded.get(name),
                saved=datetime.now(UTC).isoformat(timespec="seconds"),
            )
            for name in given
        )
        return Record(
            id=case.facts.id,
            uploaded=key in self._uploads,
            label=case.facts.label,
            prediction_before=case.uncorrected.label,
            prediction_after=answer.label,
            corrections=(*saved.values(), *made),
        )

    def _require_concepts(self, changes: Mapping[str, str | None]) -> None:
        """Names must be exact, or one concept could be saved under two."""
        names = [concept.name for concept in self.model.card.meaning.concepts]
        for name in changes:
            place_of(name, names, "concept")

    def _understood(self, saved: Mapping[str, Correction]) -> dict[str, str]:
        """Corrections that were made with another model may name what this one lacks."""
        found: dict[str, str] = {}
        for name, own in saved.items() if self.model.card.config.kind.has_concepts else ():
            with suppress(UserError):
                self.model.corrections(typed := {name: str(own.corrected)})
                found |= typed
        return found

    def _case(self, key: str) -> Case:
        return self._uploads.get(key) or self._subject(key)

    def _find(self, key: str) -> tuple[Gallery, int]:
        if not self.gallery or key not in self.gallery.places:
            raise NotFound(
                "The server does not have this case. If it was an upload, send it again."
            )
        return self.gallery, self.gallery.places[key]

    def _read_subject(self, key: str) -> Case:
        gallery, at = self._find(key)
        dataset, folds, card = gallery.subjects.dataset, gallery.subjects.folds, self.model.card
        start, stop = dataset.offsets[at : at + 2].tolist()
        concepts = zip(card.meaning.concepts, card.meaning.slices, strict=True)
        facts = Facts(
            id=str(dataset.ids[at]),
            label=card.meaning.classes[dataset.labels[at]],
            recorded={
                concept.name: likeliest(concept, values)[0]
                for concept, columns in concepts
                if not np.isnan(values := dataset.concepts[at, columns]).any()
            },
            kept={name: str(cells[at]) for name, cells in dataset.kept.items()},
            fold=None if folds is None else int(folds[at]) + 1,
        )
        model = self.model if folds is None else fold_model(self.model, folds[at])
        [pixels] = stored_views(card, dataset, [at])
        names = [
            dataset.schema.views[n] for n in dataset.view_names[start:stop] if dataset.schema.views
        ]
        pictures = [
            # The copy reads the file to its end, which threads could not do together.
            Picture(facts.id, view.copy(), [placement(view.size, dataset.preparation)])
            for view in (() if card.embeddings else dataset.pictures(start, stop))
        ]
        readings = stored_readings(card, dataset.variables[at])
        return self._encode(replace(facts, views=names), model, pixels, pictures, readings)

    def _read_files(self, files: Upload, variables: Typed) -> Case:
        card, images, masks = self.model.card, files.images, files.masks
        readings = read_variables(card, variables)
        if card.needs_masks and not masks:
            raise UserError("This model needs each image's mask. Send the masks with the images.")
        sources = inputs.one_subject(card, images, masks, names=files.names)
        pixels = inputs.from_files(card, sources)
        named = [(own.name, each) for own in sources for each in original_pictures(card, [own])]
        names, pictures = [name for name, _ in named if name], [each for _, each in named]
        facts = Facts("; ".join(str(image.path) for image in images), views=names)
        return self._encode(facts, self.model, pixels, pictures, readings)

    def _encode(
        self,
        facts: Facts,
        model: Model,
        pixels: SubjectViews,
        pictures: list[Picture],
        readings: dict[str, Reading],
    ) -> Case:
        variables = [variable_columns(model.card, readings)]
        with self._encoding:
            ensemble = model.encode_subjects([pixels], variables=variables)
        return Case(facts, model, pixels, pictures, ensemble, readings)

    def _thumbnail(self, key: str) -> bytes:
        gallery, at = self._find(key)
        dataset = gallery.subjects.dataset
        dataset.require_images("A thumbnail")
        [picture] = dataset.pictures(first := int(dataset.offsets[at]), first + 1)
        picture.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
        picture.save(file := io.BytesIO(), "JPEG", quality=88)
        return file.getvalue()
