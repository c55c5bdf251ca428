"""Scoring a stack's members on their validation subjects."""

from dataclasses import dataclass

import numpy as np

from cbmtune.cbm.evaluation.metrics import Measured
from cbmtune.cbm.evaluation.scoring import CONCEPT_AUROC, INTERVENTION_AREA, Prediction, Scorer
from cbmtune.cbm.evaluation.sparse_concepts import Sketch
from cbmtune.cbm.interventions.bottleneck import Bottleneck, as_prediction
from cbmtune.cbm.interventions.policies import intervention_scores
from cbmtune.cbm.training.inference import Logits
from cbmtune.cbm.training.stack import Stack
from cbmtune.tuning.spec.sweep_spec import Spec


@dataclass(frozen=True)
class Validation:
    prediction: Prediction
    measured: dict[str, Measured]
    sketch: Sketch | None
    """Of the sparse concepts, if the data has any."""


def validate(stack: Stack, folds: list[int], scorer: Scorer, spec: Spec) -> list[Validation | None]:
    """Each member's predictions and scores on its fold, or None if they are not finite."""
    dataset, kind = stack.dataset, stack.plan.config.kind
    intervenes = spec.metric == INTERVENTION_AREA or (
        kind.competes and (spec.interventions or INTERVENTION_AREA in spec.aims)
    )
    # An intervention sets a concept to a typical logit of the training subjects, so predict all.
    everyone = intervenes or kind.oracle
    asked = [np.arange(len(dataset)) if everyone else scorer.subjects[fold] for fold in folds]

    def one(member: int, logits: Logits) -> Validation:
        fold, subjects = folds[member], scorer.subjects[folds[member]]
        if everyone:
            bottleneck, truth = (
                Bottleneck.of(stack, member, logits, subjects),
                dataset.concepts[subjects],
            )
            prediction = bottleneck.predict(truth if kind.oracle else None)
        else:
            prediction = as_prediction(logits, dataset.schema, stack.balance(member))
        measured = scorer.measure(fold, prediction, kind.competes, (spec.metric, CONCEPT_AUROC))
        if intervenes:
            measured |= intervention_scores(bottleneck, truth, dataset.labels[subjects])
        sketch = scorer.sketch(fold, prediction) if kind.competes else None
        return Validation(prediction, measured, sketch)

    answers = enumerate(stack.predict(asked))
    return [one(member, logits) if logits.finite else None for member, logits in answers]
