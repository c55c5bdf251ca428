"""Intervention policies: the order in which concepts are corrected, and the resulting curve.

A categorical concept is corrected as a whole. There are G concepts, in K columns.
"""

from collections.abc import Iterator

import numpy as np
from scipy.special import entr

from cbmtune.cbm.evaluation.metrics import METRICS, Array, Measured
from cbmtune.cbm.evaluation.scoring import INTERVENTION_AREA, continuous_columns
from cbmtune.cbm.interventions.bottleneck import Bottleneck, Ensemble
from cbmtune.datasets.schema import Schema

_STEPS = 20


def _by_concept(values: Array, schema: Schema) -> Array:
    """[n, K] to [n, G], by each concept's highest column."""
    return np.maximum.reduceat(values, [columns.start for columns in schema.slices], 1)


def uncertainty(bottleneck: Bottleneck | Ensemble) -> Array:
    """CUS [n, G]: the entropy in bits of the MC dropout mean. A continuous concept has 0."""
    p = np.clip(bottleneck.dropped, 1e-7, 1 - 1e-7)
    entropy = (entr(p) + entr(1 - p)) / np.log(2)
    return _by_concept(entropy * ~continuous_columns(bottleneck.schema), bottleneck.schema)


def influence(bottleneck: Bottleneck | Ensemble) -> Array:
    """CWS [n, G]: probability × weight, scaled to a maximum of 1 for each subject."""
    schema = bottleneck.schema
    p = np.where(continuous_columns(schema), 1, bottleneck.predict().concepts)
    scores = _by_concept(p * bottleneck.weights(), schema)
    return np.asarray(scores / np.maximum(scores.max(1, keepdims=True), 1e-30))


def priorities(
    bottleneck: Bottleneck | Ensemble,
    mix: tuple[float, float, float],
    certainties: Array | None = None,
) -> Array:
    """[n, G] k1 CUS + k2 CWS + k3 SCS, where SCS is the supervisor's certainty [n, K]."""
    scores = mix[0] * uncertainty(bottleneck)
    if mix[1]:  # It takes a backward pass for each class.
        scores = scores + mix[1] * influence(bottleneck)
    if certainties is None:
        return scores
    return scores + mix[2] * _by_concept(np.nan_to_num(certainties), bottleneck.schema)


def supervise(truth: Array, schema: Schema, error: float, random: np.random.Generator) -> Array:
    """The true values [n, K], with a share `error` of them replaced by wrong ones."""
    supplied = truth.copy()
    for concept, columns in zip(schema.concepts, schema.slices, strict=True):
        values = truth[:, columns]
        given = ~np.isnan(values[:, 0])
        wrong = np.flatnonzero(given & (random.random(len(values)) < error))
        if concept.kind == "binary":
            supplied[wrong, columns] = 1 - values[wrong]
        elif concept.kind == "categorical":
            count = values.shape[1]
            other = values[wrong].argmax(1) + random.integers(1, count, len(wrong))
            supplied[wrong, columns] = np.eye(count)[other % count]
        elif len(wrong):
            supplied[wrong, columns] = random.choice(values[given], len(wrong))
    return supplied


def steps(schema: Schema) -> list[int]:
    """The numbers of concepts at which a curve is scored: all, or 21 evenly spaced."""
    count = len(schema.concepts)
    return sorted({round(step * count / _STEPS) for step in range(_STEPS + 1)})


def intervene(
    bottleneck: Bottleneck | Ensemble, supplied: Array, priority: Array
) -> Iterator[Array]:
    """Class probabilities [n, C] at each of `steps`, highest priority first and blanks last."""
    schema = bottleneck.schema
    priority = np.where(np.isnan(_by_concept(supplied, schema)), -np.inf, priority)
    places = np.argsort(np.argsort(-priority, 1, kind="stable"), 1)
    places = np.repeat(places, [len(concept.columns) for concept in schema.concepts], 1)
    for count in steps(schema):
        yield bottleneck.predict(np.where(places < count, supplied, np.nan)).classes


def area(curve: Measured, schema: Schema) -> Measured:
    """The mean height of a curve [steps]."""
    at = np.array(steps(schema)) / len(schema.concepts)
    return Measured(*(np.trapezoid(part, at, axis=0) for part in curve if part.size))


def intervention_scores(
    bottleneck: Bottleneck | Ensemble, truth: Array, labels: Array
) -> dict[str, Measured]:
    """The metrics with every concept corrected, and the area under AUROC in a random order."""
    order = np.random.default_rng(0).random((len(labels), len(bottleneck.schema.concepts)))
    answers = np.stack(list(intervene(bottleneck, truth, order)))
    scores = {f"intervened_{name}": metric(labels, answers[-1]) for name, metric in METRICS.items()}
    return scores | {INTERVENTION_AREA: area(METRICS["auroc"](labels, answers), bottleneck.schema)}
