"""Scoring a stack's members on their validation subjects."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from cbmtune.cbm.evaluation.metrics import Array, Measured
from cbmtune.cbm.evaluation.scoring import (
    CONCEPT_AUROC,
    CORRECTION_GAP,
    INTERVENTION_AREA,
    LEAKAGE,
    Prediction,
    Scorer,
)
from cbmtune.cbm.evaluation.sparse_concepts import Sketch
from cbmtune.cbm.interventions.bottleneck import Bottleneck, as_prediction
from cbmtune.cbm.interventions.faithfulness import correction_gap, leakage
from cbmtune.cbm.interventions.policies import intervention_scores
from cbmtune.cbm.training.inference import Logits
from cbmtune.cbm.training.linear import Affine
from cbmtune.cbm.training.stack import Stack
from cbmtune.tuning.state.run import Run

_SCALE_SUBJECTS = 512
"""A set concept becomes a value that is typical of training subjects. So many will find it."""
_references: WeakKeyDictionary[Scorer, dict[tuple[int, bool], Affine]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Validation:
    prediction: Prediction
    measured: dict[str, Measured]
    sketch: Sketch | None
    """Of the sparse concepts, if the data has any."""


def validate(stack: Stack, folds: list[int], scorer: Scorer, run: Run) -> list[Validation | None]:
    """Each member's predictions and scores on its fold, or None if they are not finite."""
    dataset, kind, spec = stack.dataset, stack.plan.config.kind, run.spec
    intervenes = spec.metric == INTERVENTION_AREA or (kind.competes and run.scoring.intervenes)
    corrects = intervenes or kind.has_concepts
    most = len(dataset) if intervenes or kind.oracle else _SCALE_SUBJECTS
    trained = [_some(member.subjects, most * corrects) for member in stack.members]

    def one(member: int, logits: Logits) -> Validation:
        fold, subjects = folds[member], scorer.subjects[folds[member]]
        own, truth = logits.of(slice(len(subjects))), dataset.concepts[subjects]
        labels, stats = dataset.labels[subjects], stack.balance(member)
        if corrects:
            seen = logits.concepts[len(subjects) :]
            bottleneck = Bottleneck.scaled_on(stack, member, trained[member], seen, own)
        if kind.oracle:
            prediction = bottleneck.predict(truth)
        else:
            prediction = as_prediction(own, dataset.schema, stats)
        measured = scorer.measure(fold, prediction, kind.competes, (spec.metric, CONCEPT_AUROC))
        if intervenes:
            measured |= intervention_scores(bottleneck, truth, labels)
        if not kind.competes:
            return Validation(prediction, measured, None)
        measured[LEAKAGE] = leakage(bottleneck, prediction)
        if run.checks_corrections:
            reference = _reference(stack, member, fold, scorer)
            measured[CORRECTION_GAP] = correction_gap(
                bottleneck, prediction, truth, labels, reference, stats.classes
            )
        return Validation(prediction, measured, scorer.sketch(fold, prediction))

    asked = [np.append(scorer.subjects[f], own) for f, own in zip(folds, trained, strict=True)]
    answers = enumerate(stack.predict(asked))
    return [one(member, logits) if logits.finite else None for member, logits in answers]


def _some(subjects: Array, most: int) -> Array:
    places = np.linspace(0, len(subjects) - 1, min(most, len(subjects)))
    return subjects.take(places.round().astype(int))


def _reference(stack: Stack, member: int, fold: int, scorer: Scorer) -> Affine:
    """The fold's logistic regression on the true concepts, with the member's class weights."""
    own, known = stack.members[member], _references.setdefault(scorer, {})
    if (key := (fold, own.config.class_weights)) not in known:
        known[key] = stack.true_concept_head(member)
    return known[key]
