"""The list of subjects, worst mistakes first, and its filters."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from natsort import natsorted
from pydantic import Field

from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.saved.card import Card
from cbmtune.cluster.errors import UserError, nearest
from cbmtune.datasets.format.manifest import digest
from cbmtune.datasets.schema import Concept, Frozen
from cbmtune.tuning.serve.subjects import Subjects

_MOST_CHOICES = 200
"""A kept column with more values than this is filtered by typing one."""


class Query(Frozen):
    """Which subjects to list. Every filter that is given must hold."""

    show: Literal["all", "wrong", "right", "corrected"] = "all"
    label: str | None = None
    prediction: str | None = None
    concept: str | None = None
    source: Literal["predicted", "recorded", "differing"] = "predicted"
    """Where the concept's value is read. "differing" takes the recorded one, if it was missed."""
    value: str | None = None
    low: float = -np.inf
    high: float = np.inf
    column: str | None = None
    cell: str | None = None
    id: str = ""
    offset: int = Field(0, ge=0)
    limit: int = Field(48, ge=1, le=1000)


@dataclass(frozen=True)
class Entry:
    """A subject as the gallery lists it, with the model's answer before any correction."""

    key: str
    id: str
    label: str
    prediction: str
    probability: float
    """That of the positive class of two, or else that of the prediction."""
    corrected: bool


@dataclass(frozen=True)
class Listing:
    total: int
    wrong: int
    subjects: list[Entry]


class Gallery:
    def __init__(self, card: Card, subjects: Subjects) -> None:
        self.card, self.subjects, dataset = card, subjects, subjects.dataset
        self.called = card.decision.labels(subjects.prediction.classes)
        self.wrong = self.called != dataset.labels
        order = np.lexsort([self._margins(), ~self.wrong])
        self.order = order[subjects.shown[order]]
        hashes, edges = dataset.view_hashes.tolist(), dataset.offsets.tolist()
        # Another data set may use the same ids, so a subject's key names its images too.
        self.keys = [
            digest(id, hashes[edges[at] : edges[at + 1]])
            for at, id in enumerate(dataset.ids.tolist())
        ]
        self.places = {self.keys[at]: at for at in self.order.tolist()}
        self._folded_ids = np.strings.lower(dataset.ids)

    def kept_choices(self) -> list[tuple[str, list[str] | None]]:
        """Each kept column, with its values if they are few."""
        found = ((name, set(cells.tolist())) for name, cells in self.subjects.dataset.kept.items())
        return [
            (name, natsorted(own) if len(own) <= _MOST_CHOICES else None) for name, own in found
        ]

    def listing(self, query: Query, corrected: Collection[str]) -> Listing:
        """`corrected` holds the keys of the cases that have corrections."""
        found = self.order[self._matching(query, corrected)[self.order]]
        dataset, classes = self.subjects.dataset, self.card.meaning.classes
        probabilities = self.subjects.prediction.classes
        entries = [
            Entry(
                key=self.keys[at],
                id=str(dataset.ids[at]),
                label=classes[dataset.labels[at]],
                prediction=classes[self.called[at]],
                probability=float(probabilities[at, 1 if len(classes) == 2 else self.called[at]]),
                corrected=self.keys[at] in corrected,
            )
            for at in found[query.offset : query.offset + query.limit]
        ]
        return Listing(len(found), int(self.wrong[found].sum()), entries)

    def _margins(self) -> Array:
        """[n] by how many log-odds the true class leads its best rival, past the threshold."""
        threshold, labels = self.card.decision.threshold, self.subjects.dataset.labels
        needed = 1 if threshold is None else np.array([1 - threshold, threshold]) + 1e-30
        logs = np.log(self.subjects.prediction.classes.astype(float) / needed + 1e-300)
        is_true = labels[:, None] == np.arange(logs.shape[1])
        return np.asarray(logs[is_true] - logs.max(1, where=~is_true, initial=-np.inf))

    def _matching(self, query: Query, corrected: Collection[str]) -> Array:
        dataset, classes = self.subjects.dataset, self.card.meaning.classes
        chosen = np.strings.find(self._folded_ids, query.id.strip().lower()) >= 0
        if query.show == "corrected":
            places = [self.places[key] for key in corrected if key in self.places]
            chosen &= np.isin(np.arange(len(dataset)), places)
        elif query.show != "all":
            chosen &= self.wrong == (query.show == "wrong")
        for name, labels in ((query.label, dataset.labels), (query.prediction, self.called)):
            if name is not None:
                chosen &= labels == place_of(name, classes, "class")
        if query.concept is not None:
            chosen &= self._with_finding(query, query.concept)
        elif query.model_fields_set & {"source", "value", "low", "high"}:
            raise UserError("source, value, low and high describe a concept. Name the concept.")
        if query.column is not None:
            place_of(query.column, list(dataset.kept), "kept column")
            chosen &= True if query.cell is None else dataset.kept[query.column] == query.cell
        elif query.cell is not None:
            raise UserError("cell is a value of a kept column. Name the column.")
        return chosen

    def _with_finding(self, query: Query, name: str) -> Array:
        schema = self.card.meaning
        names = [own.name for own in schema.concepts if self.card.config.kind.has_concepts]
        at = place_of(name, names, "concept")
        concept, columns = schema.concepts[at], schema.slices[at]
        predicted = _values(concept, self.subjects.prediction.concepts[:, columns])
        recorded = _values(concept, self.subjects.dataset.concepts[:, columns])
        values = predicted if query.source == "predicted" else recorded
        chosen = (query.low <= values) & (values <= query.high)
        if query.value is not None:
            chosen &= values == _values(concept, np.array([concept.encode(query.value)], "f4"))
        if query.source == "differing":
            # A number is missed if it is off by more than a standard deviation.
            spread = self.card.scales[0].spread[columns.start]
            chosen &= np.abs(predicted - recorded) > spread * (concept.kind == "continuous")
        return chosen


def _values(concept: Concept, columns: Array) -> Array:
    """[n] a continuous concept's numbers, or another's likeliest values by place, or NaN."""
    if concept.kind == "continuous":
        return columns[:, 0]
    places = columns[:, 0] > 0.5 if concept.kind == "binary" else columns.argmax(1)
    return np.where(np.isnan(columns[:, 0]), np.nan, places)


def place_of(name: str, known: Sequence[str], kind: str) -> int:
    if name not in known:
        raise UserError(f"There is no {kind} '{name}'. {nearest(name, known) if known else ''}")
    return known.index(name)
