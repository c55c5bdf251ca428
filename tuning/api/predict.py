"""`predict`: a saved model's answer for one subject's raw files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.interventions.policies import influence, priorities
from cbmtune.cbm.saved import inputs
from cbmtune.cbm.saved.model import Model
from cbmtune.datasets.images.decoding import File
from cbmtune.datasets.images.preparation import pair_masks
from cbmtune.datasets.importing.cohort import Source
from cbmtune.datasets.schema import Concept


@dataclass(frozen=True)
class ConceptAnswer:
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
    concepts: dict[str, ConceptAnswer]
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
    model = Model.open(model, trust)
    card, known = model.card, model.corrections(corrections or {})
    paths = list(map(Path, [images] if isinstance(images, str | Path) else images))
    inputs.require_one_subject(card, paths)
    pairs = zip(paths, pair_masks(paths, list(map(Path, masks))), strict=True)
    sources = [Source(File(path), tuple(map(File, own))) for path, own in pairs]
    bottleneck = model.encode_subjects([inputs.from_files(card, sources)], mc_dropout=True)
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
    concepts, open_ones = {}, {}
    weights, urgency = influence(bottleneck)[0].tolist(), priorities(bottleneck, (1, 1, 0))[0]
    for concept, columns, weight, urgent in zip(
        schema.concepts, schema.slices, weights, urgency, strict=True
    ):
        corrected = not np.isnan(known[columns]).any()
        concepts[concept.name] = ConceptAnswer(
            *likeliest(concept, prediction.concepts[0, columns]), weight, corrected
        )
        if not corrected:
            open_ones[concept.name] = urgent
    first = max(open_ones, key=open_ones.__getitem__, default=None)
    return replace(answer, concepts=concepts, check_first=first)


def likeliest(concept: Concept, columns: Array) -> tuple[str | float, float | None]:
    """A concept's value from its columns, and the probability of that value."""
    if concept.kind == "continuous":
        return float(str(columns[0])), None  # The shortest decimal that is this float32.
    shares = np.hstack([1 - columns, columns]) if concept.kind == "binary" else columns
    top = int(shares.argmax())
    return concept.values[top], float(shares[top] / max(shares.sum(), 1e-30))
