"""Scoring predictions fold by fold: the label's metrics, concept quality and the objective."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cbmtune.cbm.evaluation.metrics import (
    METRICS,
    Array,
    Measured,
    column_accuracy,
    column_auroc,
    column_average_precision,
    column_f1,
)
from cbmtune.datasets.dataset import Dataset
from cbmtune.datasets.schema import Schema

CONCEPT_AUROC, INTERVENTION_AREA = "concept_auroc", "intervention_area"
GOALS = METRICS | {INTERVENTION_AREA: METRICS["auroc"]}
"""What a sweep can optimise, each with the metric whose direction and range it has."""
SCORES = (
    *METRICS,
    *(CONCEPT_AUROC, "concept_aupr", "concept_accuracy", "concept_f1", INTERVENTION_AREA),
    *(f"intervened_{name}" for name in METRICS),
)


def sign_of(score: str) -> int:
    """-1 where lower is better."""
    return GOALS[score].sign if score in GOALS else 1


@dataclass(frozen=True)
class Prediction:
    classes: Array
    """[n, C] probabilities."""
    concepts: Array
    """[n, K] probabilities; a continuous concept is in its own units."""


def continuous_columns(schema: Schema) -> Array:
    """[K] whether each concept column holds a number."""
    flags = np.zeros(len(schema.columns), bool)
    for concept, columns in zip(schema.concepts, schema.slices, strict=True):
        flags[columns] = concept.kind == "continuous"
    return flags


class Scorer:
    """Scores the subjects of one fold at a time.

    A mean over concepts takes the columns that have both values in every fold, and averages first
    within a categorical concept. A continuous concept counts by its AUROC for "above the median".
    """

    def __init__(self, dataset: Dataset, folds: Sequence[Array]) -> None:
        self.labels = dataset.labels
        self.subjects = list(folds)
        self.cuts = np.full((len(dataset.schema.columns), 1), 0.5)
        self.truth = dataset.concepts.T.copy()
        for column in np.flatnonzero(continuous_columns(dataset.schema)):
            values, known = self.truth[column], ~np.isnan(self.truth[column])
            if known.any():
                self.cuts[column] = np.median(values[known])
                values[known] = values[known] > self.cuts[column]
        usable = np.all(
            [(self.truth[:, part] == value).any(1) for part in self.subjects for value in (0, 1)], 0
        )
        weights = np.zeros(len(usable))
        for columns in dataset.schema.slices:
            weights[columns] = usable[columns] / max(1, usable[columns].sum())
        self.columns = np.flatnonzero(usable)
        self.starts = [columns.start for columns in dataset.schema.slices]
        self.widths = np.diff([*self.starts, len(usable)])
        self.weights = weights[usable] / weights.sum() if usable.any() else weights[usable]

    def measure(
        self, fold: int, prediction: Prediction, concepts: bool = True
    ) -> dict[str, Measured]:
        """Every metric of a prediction for the fold's subjects, in their order."""
        subjects = self.subjects[fold]
        measured = {
            name: metric(self.labels[subjects], prediction.classes)
            for name, metric in METRICS.items()
        }
        if concepts and len(self.columns):
            truth = self.truth[np.ix_(self.columns, subjects)]
            scores = prediction.concepts.T[self.columns]
            lone = np.repeat(self.widths == 1, self.widths)[self.columns, None]
            tops = np.maximum.reduceat(prediction.concepts, self.starts, 1).repeat(self.widths, 1)
            above = scores > self.cuts[self.columns]
            calls = np.where(lone, above, scores == tops.T[self.columns])
            # A concept of one column has a second value, its absence.
            sides = np.stack([truth, np.where(lone, 1 - truth, truth)], 1)
            by_column = {
                CONCEPT_AUROC: column_auroc(truth, scores),
                "concept_aupr": column_average_precision(truth, scores),
                "concept_accuracy": column_accuracy(truth, above),
                "concept_f1": column_f1(sides, np.stack([calls, calls ^ lone], 1)).mean(),
            }
            for name, each in by_column.items():
                measured[name] = Measured(*(self.weights @ part for part in each))
        return measured


def objective(measured: dict[str, Measured], metric: str, concept_weight: float) -> Measured:
    """What a sweep maximises."""
    terms = [(float(sign_of(metric)), measured[metric])]
    if CONCEPT_AUROC in measured:
        terms.append((concept_weight, measured[CONCEPT_AUROC]))
    return Measured(
        np.sum([weight * term.value for weight, term in terms], 0),
        np.sum([weight * term.influence for weight, term in terms], 0),
    )
