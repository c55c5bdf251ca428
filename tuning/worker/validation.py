"""Scoring a stack's members on their validation subjects."""

from dataclasses import dataclass

import numpy as np

from cbmtune.cbm.evaluation.metrics import Measured
from cbmtune.cbm.evaluation.scoring import INTERVENTION_AREA, Prediction, Scorer
from cbmtune.cbm.interventions.bottleneck import as_prediction
from cbmtune.cbm.interventions.policies import intervention_scores
from cbmtune.cbm.training.inference import Logits
from cbmtune.cbm.training.stack import Stack
from cbmtune.tuning.spec.sweep_spec import Spec


@dataclass(frozen=True)
class Validation:
    prediction: Prediction
    measured: dict[str, Measured]


def validate(stack: Stack, folds: list[int], scorer: Scorer, spec: Spec) -> list[Validation | None]:
    """Each member's predictions and scores on its fold, or None if they are not finite."""
    dataset, recipe = stack.dataset, stack.plan.config.recipe
    intervenes = spec.metric == INTERVENTION_AREA or (
        recipe.competes and (spec.interventions or INTERVENTION_AREA in spec.aims)
    )
    # An intervention sets a concept to a typical logit of the training subjects, so predict all.
    everyone = intervenes or recipe.oracle
    asked = [np.arange(len(dataset)) if everyone else scorer.subjects[fold] for fold in folds]

    def one(member: int, logits: Logits) -> Validation:
        fold, subjects = folds[member], scorer.subjects[folds[member]]
        if not everyone:
            prediction = as_prediction(logits, dataset.schema, stack.balance(member))
            return Validation(prediction, scorer.measure(fold, prediction, recipe.competes))
        bottleneck, truth = stack.bottleneck(member, logits, subjects), dataset.concepts[subjects]
        prediction = bottleneck.predict(truth if recipe.oracle else None)
        measured = scorer.measure(fold, prediction, recipe.competes)
        if intervenes:
            measured |= intervention_scores(bottleneck, truth, dataset.labels[subjects])
        return Validation(prediction, measured)

    answers = enumerate(stack.predict(asked))
    return [one(member, logits) if logits.finite else None for member, logits in answers]
