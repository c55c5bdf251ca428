"""Scoring predictions fold by fold: the label's metrics, concept quality and the objective."""

from dataclasses import dataclass

import numpy as np

from cbmtune.cbm.metrics import METRICS, Array, Measured, column_auroc
from cbmtune.datasets.dataset import Dataset
from cbmtune.datasets.schema import Schema

CONCEPT_AUROC = "concept_auroc"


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

    Mean concept AUROC takes the columns that have both values in every fold, and averages first
    within a categorical concept. A continuous concept counts by its AUROC for "above the median".
    """

    def __init__(self, dataset: Dataset, folds: Array) -> None:
        self.labels = dataset.labels
        self.subjects = [np.flatnonzero(folds == fold) for fold in range(folds.max() + 1)]
        self.truth = dataset.concepts.T.copy()
        for column in np.flatnonzero(continuous_columns(dataset.schema)):
            values, known = self.truth[column], ~np.isnan(self.truth[column])
            if known.any():
                values[known] = values[known] > np.median(values[known])
        usable = np.all(
            [(self.truth[:, part] == value).any(1) for part in self.subjects for value in (0, 1)], 0
        )
        weights = np.zeros(len(usable))
        for columns in dataset.schema.slices:
            weights[columns] = usable[columns] / max(1, usable[columns].sum())
        self.columns = np.flatnonzero(usable)
        self.weights = weights[usable] / weights.sum() if usable.any() else weights[usable]

    def measure(self, fold: int, prediction: Prediction) -> dict[str, Measured]:
        """Every metric of a prediction for the fold's subjects, in their order."""
        subjects = self.subjects[fold]
        measured = {
            name: metric(self.labels[subjects], prediction.classes)
            for name, metric in METRICS.items()
        }
        if len(self.columns):
            truth = self.truth[np.ix_(self.columns, subjects)]
            each = column_auroc(truth, prediction.concepts.T[self.columns])
            measured[CONCEPT_AUROC] = Measured(*(self.weights @ part for part in each))
        return measured


def objective(measured: dict[str, Measured], metric: str, concept_weight: float) -> Measured:
    """What a sweep maximises."""
    terms = [(float(METRICS[metric].sign), measured[metric])]
    if CONCEPT_AUROC in measured:
        terms.append((concept_weight, measured[CONCEPT_AUROC]))
    return Measured(
        np.sum([weight * term.value for weight, term in terms], 0),
        np.sum([weight * term.contributions for weight, term in terms], 0),
    )
