"""`predict` and `evaluate`: a saved model on raw files, or on an imported data set."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from cbmtune.cbm.metrics import METRICS, Array, Measured
from cbmtune.cbm.model import Model, short_hashes
from cbmtune.cbm.scoring import Prediction, Scorer
from cbmtune.cluster.errors import UserError
from cbmtune.datasets.dataset import Dataset, open_dataset
from cbmtune.datasets.images import load_subject
from cbmtune.datasets.schema import Concept, Schema
from cbmtune.tuning.correction import Estimate, draw_counts, resampled

_MUST_AGREE = ("cut", "mask_margin", "ultrasound", "patches", "square")


@dataclass(frozen=True)
class Finding:
    value: str | float
    probability: float | None
    """Of that value; None for a continuous concept."""
    corrected: bool


@dataclass(frozen=True)
class Answer:
    """The model's answer for one subject."""

    label: str
    probabilities: dict[str, float]
    concepts: dict[str, Finding]


@dataclass(frozen=True)
class Evaluation:
    split: str
    subjects: int
    seen: int
    """Subjects with a view that the model was trained on."""
    scores: dict[str, Estimate]
    """With 95% intervals from resampling groups. A metric that is undefined is NaN."""


def predict(
    model: Model | str | Path,
    images: Sequence[str | Path],
    corrections: Mapping[str, str] | None = None,
    masks: Sequence[str | Path] = (),
) -> Answer:
    """Predict for one subject from its raw views, with any concepts set to known values."""
    model = _loaded(model)
    card, known = model.card, model.corrections(corrections or {})
    pixels = load_subject(
        list(map(Path, images)), card.preparation, card.config.size, list(map(Path, masks))
    )
    prediction = model.predict(pixels, np.array([0, len(pixels)]), known)
    probabilities = dict(zip(card.meaning.classes, prediction.classes[0].tolist(), strict=True))
    findings = {
        concept.name: _finding(
            concept, prediction.concepts[0, columns].tolist(), not np.isnan(known[columns]).any()
        )
        for concept, columns in zip(card.meaning.concepts, card.meaning.slices, strict=True)
    }
    return Answer(max(probabilities, key=probabilities.__getitem__), probabilities, findings)


def predict_data(
    model: Model | str | Path,
    data: str | Path,
    split: str = "all",
    corrections: Mapping[str, str] | None = None,
) -> list[dict[str, object]]:
    """A row for each subject: `id`, `prediction`, `p_<class>` and `c_<concept>`."""
    model, dataset = _loaded(model), open_dataset(str(data), split)
    schema, prediction = model.card.meaning, _on_data(model, dataset, corrections or {})
    names = [f"p_{name}" for name in schema.classes] + [f"c_{name}" for name in schema.columns]
    numbers = np.hstack([prediction.classes, prediction.concepts], dtype=float).round(6).tolist()
    return [
        {"id": id_, "prediction": schema.classes[label], **dict(zip(names, row, strict=True))}
        for id_, label, row in zip(
            dataset.ids.tolist(), prediction.classes.argmax(1), numbers, strict=True
        )
    ]


def evaluate(model: Model | str | Path, data: str | Path, split: str | None = None) -> Evaluation:
    """Score a model on a split: by default the test split, or all subjects if there is none."""
    dataset = open_dataset(str(data), split or "all")
    if split is None and "test" in dataset.split_names:
        dataset = open_dataset(str(data), "test")
    model = _loaded(model)
    own, theirs = model.card.meaning, dataset.schema
    if own.classes != theirs.classes:
        raise UserError(
            f"{dataset.uri} has the classes {', '.join(theirs.classes)}, and the model has "
            f"{', '.join(own.classes)}. Import it with the same --class options."
        )
    prediction = _on_data(model, dataset, {})
    dataset = replace(dataset, schema=own, concepts=_aligned(dataset, own))
    measured = Scorer(dataset, np.zeros(len(dataset), int)).measure(0, prediction)
    counts, scores = draw_counts(dataset.groups, np.random.default_rng(0)), {}
    for name, (value, contributions) in measured.items():
        rounds = resampled(Measured(value, contributions[None]), counts)
        ceiling = METRICS[name].ceiling if name in METRICS else 1.0
        scores[name] = Estimate(float(value), Estimate.of(rounds, ceiling).interval)
    seen = np.logical_or.reduceat(
        np.isin(short_hashes(dataset.view_hashes), model.seen), dataset.offsets[:-1]
    )
    return Evaluation(dataset.split, len(dataset), int(seen.sum()), scores)


def _loaded(model: Model | str | Path) -> Model:
    return model if isinstance(model, Model) else Model.load(str(model))


def _on_data(model: Model, dataset: Dataset, corrections: Mapping[str, str]) -> Prediction:
    for step in _MUST_AGREE:
        ours, theirs = getattr(model.card.preparation, step), getattr(dataset.preparation, step)
        if ours != theirs:
            raise UserError(
                f"{dataset.uri} was imported with {step}={theirs}, and the model's training data "
                f"with {step}={ours}. Import it in the same way."
            )
    known = model.corrections(corrections)
    return model.predict(dataset.pixels(model.card.config.size), dataset.offsets, known)


def _aligned(dataset: Dataset, schema: Schema) -> Array:
    """The data's concepts in the model's columns, by name and value; NaN where it has none."""
    theirs = dict(zip(dataset.schema.concepts, dataset.schema.slices, strict=True))
    aligned = np.full((len(dataset), len(schema.columns)), np.nan, np.float32)
    for concept, columns in zip(schema.concepts, schema.slices, strict=True):
        other = next((each for each in theirs if each.name == concept.name), None)
        if other is None or (other.kind == "continuous") != (concept.kind == "continuous"):
            continue
        values = dataset.concepts[:, theirs[other]]
        if other.kind == "binary":
            values = np.hstack([1 - values, values])
        if concept.kind != "continuous":
            wanted = concept.values[1:] if concept.kind == "binary" else concept.values
            if not set(concept.values) & set(other.values):
                continue
            values = values @ np.equal.outer(other.values, wanted)
        aligned[:, columns] = values
    return aligned


def _finding(concept: Concept, columns: list[float], corrected: bool) -> Finding:
    if concept.kind == "continuous":
        return Finding(columns[0], None, corrected)
    shares = np.array([1 - columns[0], columns[0]] if concept.kind == "binary" else columns)
    top = int(shares.argmax())
    return Finding(concept.values[top], float(shares[top] / max(shares.sum(), 1e-30)), corrected)
