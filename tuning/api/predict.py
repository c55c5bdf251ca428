"""`predict`: a saved model's answer for one subject's raw images."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.interventions.bottleneck import Ensemble
from cbmtune.cbm.interventions.explanations import contributions, expected_shifts
from cbmtune.cbm.maps.drawing import maps_folder, original_pictures, write_maps
from cbmtune.cbm.saved.card import Card
from cbmtune.cbm.saved.given_variables import Reading, Typed, read_variables, variable_columns
from cbmtune.cbm.saved.inputs import from_files, one_subject
from cbmtune.cbm.saved.model import Model
from cbmtune.datasets.images.in_memory import Images, as_files
from cbmtune.datasets.schema import Concept


@dataclass(frozen=True)
class ConceptAnswer:
    value: str | float
    probability: float | None
    """Of that value; None for a continuous concept."""
    corrected: bool


@dataclass(frozen=True)
class Answer:
    """The model's answer for one subject. A black box has no concepts."""

    label: str
    probabilities: dict[str, float]
    calibrated: bool
    threshold: float | None
    """The last class is the label from this probability up. If None, the likeliest one is."""
    concepts: dict[str, ConceptAnswer] = field(default_factory=dict)
    explained: str | None = None
    """The class that the contributions argue for: the positive one of two, or else the label."""
    baseline: float | None = None
    """The calibrated log-odds of that class with the training subjects' average values."""
    contributions: dict[str, float] = field(default_factory=dict)
    """What each concept and input adds to `baseline`. The total is the log-odds of the answer."""
    check_first: str | None = None
    """Of the concepts that are not set, the one expected to move the answer most if checked."""
    before: "Answer | None" = None
    """Where concepts were set, the answer without that."""
    inputs: dict[str, Reading] = field(default_factory=dict)
    """The clinical variables, as the model read them."""


def predict(
    model: Model | str | Path,
    images: Images | Mapping[str, Images],
    corrections: Mapping[str, str] | None = None,
    masks: Images = (),
    trust: bool = False,
    *,
    inputs: Typed | None = None,
    maps: str | Path | None = None,
) -> Answer:
    """Predict for one subject from its raw views, with any concepts set to known values.

    Each of `images` and `masks` is a path, a PIL image, or an array [H, W] or [H, W, 3] in RGB.
    Named views come as a mapping from their names, with any masks in the same order. A model of
    embeddings takes `.npy` files, or arrays [width] or [views, width].
    `inputs` gives each of the model's clinical variables, or None for one that is not known.
    `maps` is a folder in which to draw where each concept was seen.
    """
    model = Model.open(model, trust)
    card, known = model.card, model.corrections(corrections or {})
    readings = read_variables(card, inputs or {})
    named = images.items() if isinstance(images, Mapping) else [("", images)]
    pairs = [(name, file) for name, own in named for file in as_files(own, card.preparation)]
    files, outlines = [file for _, file in pairs], as_files(masks, card.preparation, True)
    by_name = all(file.content is None for file in files + outlines)
    sources = one_subject(card, files, outlines, by_name, [name for name, _ in pairs])
    pixels = from_files(card, sources)
    ensemble = model.encode_subjects([pixels], variables=[variable_columns(card, readings)])
    if maps is not None:
        write_maps(model, pixels, original_pictures(card, sources), maps_folder(card, maps))
    before = answer_for(card, ensemble, model.corrections({}), readings) if corrections else None
    return replace(answer_for(card, ensemble, known, readings), before=before)


def answer_for(card: Card, ensemble: Ensemble, known: Array, inputs: dict[str, Reading]) -> Answer:
    """The answer for the one subject of `ensemble`, with the concepts in `known` [K] set."""
    prediction, schema, decision = ensemble.predict(known), card.meaning, card.decision
    label = int(decision.labels(prediction.classes)[0])
    probabilities = dict(zip(schema.classes, prediction.classes[0].tolist(), strict=True))
    answer = Answer(
        schema.classes[label],
        probabilities,
        bool(decision.calibration),
        decision.threshold,
        inputs=inputs,
    )
    if not card.config.kind.has_concepts:
        return answer
    concepts = {
        concept.name: ConceptAnswer(
            *likeliest(concept, prediction.concepts[0, columns]), not np.isnan(known[columns]).any()
        )
        for concept, columns in zip(schema.concepts, schema.slices, strict=True)
    }
    explained = 1 if len(schema.classes) == 2 else label
    baseline, shares = contributions(ensemble, known, explained)
    shifts = dict(zip(concepts, expected_shifts(ensemble, known), strict=True))
    unset = [name for name, own in concepts.items() if not own.corrected]
    return replace(
        answer,
        concepts=concepts,
        explained=schema.classes[explained],
        baseline=baseline,
        contributions=dict(zip([*concepts, *inputs], shares.tolist(), strict=True)),
        check_first=max(unset, key=shifts.__getitem__, default=None),
    )


def likeliest(concept: Concept, columns: Array) -> tuple[str | float, float | None]:
    """A concept's value from its columns, and the probability of that value."""
    if concept.kind == "continuous":
        return float(str(columns[0])), None  # The shortest decimal that is this float32.
    shares = np.hstack([1 - columns, columns]) if concept.kind == "binary" else columns
    top = int(shares.argmax())
    return concept.values[top], float(shares[top] / max(shares.sum(), 1e-30))
