"""`predict`: a saved model on one subject's raw files, or on an imported data set."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.evaluation.scoring import Prediction
from cbmtune.cbm.interventions.bottleneck import Ensemble
from cbmtune.cbm.interventions.policies import influence, priorities
from cbmtune.cbm.saved.model import Model
from cbmtune.cluster.errors import UserError
from cbmtune.datasets.dataset import Dataset, open_dataset
from cbmtune.datasets.images.preparation import load_subject
from cbmtune.datasets.schema import Concept, Schema
from cbmtune.datasets.shifts.shift import Shift, shifted

_MUST_AGREE = ("cut", "mask_margin", "ultrasound", "patches", "square")


@dataclass(frozen=True)
class Finding:
    value: str | float
    probability: float | None
    """Of that value; None for a continuous concept."""
    weight: float
    """In the model's own decision, from 0 to 1."""
    corrected: bool


@dataclass(frozen=True)
class Answer:
    """The model's answer for one subject. A black box has no concepts."""

    label: str
    probabilities: dict[str, float]
    calibrated: bool
    threshold: float | None
    """The last class is the label from this probability up. If None, the likeliest one is."""
    concepts: dict[str, Finding]
    check_first: str | None
    """Of the concepts that are not set, the highest in uncertainty plus weight."""


def predict(
    model: Model | str | Path,
    images: Sequence[str | Path],
    corrections: Mapping[str, str] | None = None,
    masks: Sequence[str | Path] = (),
    trust: bool = False,
) -> Answer:
    """Predict for one subject from its raw views, with any concepts set to known values."""
    model = loaded(model, trust)
    card, known = model.card, model.corrections(corrections or {})
    size, zoom, silhouette = card.config.framing
    pixels = load_subject(
        list(map(Path, images)), card.preparation, size, list(map(Path, masks)), zoom, silhouette
    )
    bottleneck = model.encode(pixels, np.array([0, len(pixels)]), mc_dropout=True)
    prediction, schema = bottleneck.predict(known), card.meaning
    probabilities = dict(zip(schema.classes, prediction.classes[0].tolist(), strict=True))
    decision = card.decision
    label, calibrated = (
        schema.classes[decision.labels(prediction.classes)[0]],
        bool(decision.calibration),
    )
    answer = Answer(label, probabilities, calibrated, decision.threshold, {}, None)
    if not card.config.recipe.has_concepts:
        return answer
    findings, open_ones = {}, {}
    weights, urgency = influence(bottleneck)[0].tolist(), priorities(bottleneck, (1, 1, 0))[0]
    for concept, columns, weight, urgent in zip(
        schema.concepts, schema.slices, weights, urgency, strict=True
    ):
        corrected = not np.isnan(known[columns]).any()
        findings[concept.name] = Finding(
            *_likeliest(concept, prediction.concepts[0, columns]), weight, corrected
        )
        if not corrected:
            open_ones[concept.name] = urgent
    first = max(open_ones, key=open_ones.__getitem__, default=None)
    return replace(answer, concepts=findings, check_first=first)


def predict_data(
    model: Model | str | Path,
    data: str | Path,
    split: str = "all",
    corrections: Mapping[str, str] | None = None,
    trust: bool = False,
) -> list[dict[str, object]]:
    """A row a subject: `id`, `prediction`, any `threshold`, `p_<class>` and `c_<concept>`."""
    model = loaded(model, trust)
    schema, known = model.card.meaning, model.corrections(corrections or {})
    dataset = _in_columns_of(open_dataset(str(data), split), schema)
    prediction = predict_subjects(model, dataset, look(model, dataset), known)
    names = [f"p_{name}" for name in schema.classes]
    names += [f"c_{name}" for name in schema.columns if model.card.config.recipe.has_concepts]
    numbers = np.hstack([prediction.classes, prediction.concepts], dtype=float)[:, : len(names)]
    decision = model.card.decision
    rule = {} if decision.threshold is None else {"threshold": round(decision.threshold, 6)}
    labels = decision.labels(prediction.classes)
    rows = zip(dataset.ids.tolist(), labels, numbers.round(6).tolist(), strict=True)
    return [
        {
            "id": id_,
            "prediction": schema.classes[label],
            **rule,
            **dict(zip(names, row, strict=True)),
        }
        for id_, label, row in rows
    ]


def loaded(model: Model | str | Path, trust: bool) -> Model:
    return model if isinstance(model, Model) else Model.load(str(model), trust)


def labelled_data(
    model: Model, data: str | Path, split: str | None, shift: Shift | None = None
) -> Dataset:
    """A split to score on: by default the test split, or all subjects if there is none."""
    dataset = open_dataset(str(data), split or "all")
    if split is None and "test" in dataset.split_names:
        dataset = open_dataset(str(data), "test")
    own, theirs = model.card.meaning, dataset.schema
    if own.classes != theirs.classes:
        raise UserError(
            f"{dataset.uri} has the classes {', '.join(theirs.classes)}, and the model has "
            f"{', '.join(own.classes)}. Import it with the same --class options."
        )
    return _in_columns_of(shifted(dataset, shift or Shift()), own)


def look(model: Model, dataset: Dataset, mc_dropout: bool = False) -> Ensemble:
    for step in _MUST_AGREE:
        ours, theirs = getattr(model.card.preparation, step), getattr(dataset.preparation, step)
        if ours != theirs:
            raise UserError(
                f"{dataset.uri} was imported with {step}={theirs}, and the model's training data "
                f"with {step}={ours}. Import it in the same way."
            )
    return model.encode(dataset.pixels(*model.card.config.framing), dataset.offsets, mc_dropout)


def predict_subjects(
    model: Model, dataset: Dataset, bottleneck: Ensemble, known: Array | None
) -> Prediction:
    """The model that reads true concepts takes them from the data, where they are not `known`."""
    if model.card.config.recipe.oracle:
        known = (
            dataset.concepts
            if known is None
            else np.where(np.isnan(known), dataset.concepts, known)
        )
    return bottleneck.predict(known)


def _in_columns_of(dataset: Dataset, schema: Schema) -> Dataset:
    """With its concepts in the model's columns, by name and value, and NaN where it has none."""
    pairs = zip(dataset.schema.concepts, dataset.schema.slices, strict=True)
    theirs = {concept.name: (concept, columns) for concept, columns in pairs}
    concepts, certainties = np.full((2, len(dataset), len(schema.columns)), np.nan, np.float32)
    for concept, columns in zip(schema.concepts, schema.slices, strict=True):
        if concept.name not in theirs:
            continue
        other, source = theirs[concept.name]
        values = dataset.concepts[:, source]
        if dataset.certainties is not None:
            certainties[:, columns] = dataset.certainties[:, source].max(1, keepdims=True)
        if concept.kind == other.kind == "continuous":
            concepts[:, columns] = values
        elif set(concept.values) & set(other.values):
            values = np.hstack([1 - values, values]) if other.kind == "binary" else values
            wanted = concept.values[1:] if concept.kind == "binary" else concept.values
            concepts[:, columns] = values @ np.equal.outer(other.values, wanted)
    known = None if dataset.certainties is None else certainties
    return replace(dataset, schema=schema, concepts=concepts, certainties=known)


def _likeliest(concept: Concept, columns: Array) -> tuple[str | float, float | None]:
    if concept.kind == "continuous":
        return float(columns[0]), None
    shares = np.hstack([1 - columns, columns]) if concept.kind == "binary" else columns
    top = int(shares.argmax())
    return concept.values[top], float(shares[top] / max(shares.sum(), 1e-30))
