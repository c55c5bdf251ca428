"""Two measures of whether a model decides by its concepts, each a mean over held-out subjects."""

import numpy as np
from scipy.special import log_softmax

from cbmtune.cbm.evaluation.calibration import FLOOR
from cbmtune.cbm.evaluation.metrics import Array, Measured, subject_mean
from cbmtune.cbm.evaluation.scoring import Prediction
from cbmtune.cbm.interventions.bottleneck import Bottleneck
from cbmtune.cbm.training.linear import Affine
from cbmtune.datasets.schema import Schema


def leakage(bottleneck: Bottleneck, prediction: Prediction) -> Measured:
    """How much probability moves between classes when every concept is confirmed as displayed.

    That part of an answer rests on the concepts' exact scores, which can carry the label itself.
    """
    confirmed = bottleneck.predict(_displayed(prediction.concepts, bottleneck.schema))
    return subject_mean(np.abs(confirmed.classes - prediction.classes).sum(1) / 2)


def correction_gap(
    bottleneck: Bottleneck,
    prediction: Prediction,
    truth: Array,
    labels: Array,
    reference: Affine,
    class_weights: Array,
) -> Measured:
    """The log loss with every recorded concept set, less that of the true-concept `reference`.

    Both read the model's own prediction of a concept that was not recorded.
    """
    scale, subjects = bottleneck.scale, np.arange(len(labels))
    values = (np.where(np.isnan(truth), prediction.concepts, truth) - scale.centre) / scale.spread
    theirs = log_softmax(reference(np.hstack([values, bottleneck.variables])), 1)[subjects, labels]
    ours = np.log(bottleneck.predict(truth).classes[subjects, labels].clip(FLOOR))
    return subject_mean((theirs.clip(np.log(FLOOR)) - ours) * class_weights[labels])


def _displayed(concepts: Array, schema: Schema) -> Array:
    """Each concept's likeliest value. A number has none, and stays as predicted."""
    shown = np.full(concepts.shape, np.nan)
    for concept, columns in zip(schema.concepts, schema.slices, strict=True):
        own = concepts[:, columns]
        if concept.kind == "binary":
            shown[:, columns] = own > 0.5
        elif concept.kind == "categorical":
            shown[:, columns] = np.eye(own.shape[1])[own.argmax(1)]
    return shown
