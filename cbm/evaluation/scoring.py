"""Scoring predictions fold by fold: the label's metrics, concept quality and the objective."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

import numpy as np

from cbmtune.cbm.evaluation.auroc_aupr import Ranking
from cbmtune.cbm.evaluation.metrics import METRICS, NOT_COMPUTED, Answers, Array, Measured
from cbmtune.cbm.evaluation.sparse_concepts import Sketch
from cbmtune.datasets.dataset import Dataset
from cbmtune.datasets.schema import Schema

CONCEPT_AUROC, INTERVENTION_AREA = "concept_auroc", "intervention_area"
LEAKAGE, CORRECTION_GAP = "leakage", "correction_gap"
MOST_GAP = 0.02
"""A configuration with a larger `correction_gap` ranks below all that have none as large."""
LEAKAGE_WEIGHT = 0.1
"""Small enough that leakage decides only between configurations that are all but tied."""
GOALS = METRICS | {INTERVENTION_AREA: METRICS["auroc"]}
"""What a sweep can optimise, each with the metric whose direction and range it has."""
CONCEPT_METRICS = {f"concept_{name}": METRICS[name] for name in ("auroc", "aupr", "accuracy")}
CONCEPT_METRICS["concept_f1"] = METRICS["macro_f1"]
SCORES = (*METRICS, *CONCEPT_METRICS, INTERVENTION_AREA, *(f"intervened_{n}" for n in METRICS))
SCORES += (LEAKAGE, CORRECTION_GAP)


def sign_of(score: str) -> int:
    """-1 where lower is better."""
    return GOALS[score].sign if score in GOALS else -1 if score in (LEAKAGE, CORRECTION_GAP) else 1


def gap_penalty(gap: Array | float) -> Array:
    """What a fold mean of `correction_gap` takes from the objective when the winner is chosen."""
    return 1000.0 * (np.asarray(gap) > MOST_GAP)


@dataclass(frozen=True)
class Prediction:
    classes: Array
    """[n, C] probabilities."""
    concepts: Array
    """[n, K] probabilities; a continuous concept is in its own units."""


def continuous_columns(schema: Schema) -> Array:
    """[K] whether each concept column holds a number."""
    widths = [len(own.values) if own.kind == "categorical" else 1 for own in schema.concepts]
    return np.array([own.kind == "continuous" for own in schema.concepts], bool).repeat(widths)


class Scorer:
    """Scores the subjects of one fold at a time.

    A mean over concepts averages first within a categorical concept. A continuous concept counts by
    its AUROC for "above the median".

    `measure` takes the `columns` that have both values in every fold. The `sparse` ones go into a
    `sketch`, to be scored over the pooled folds. The rest cannot be scored, because a value is
    missing, or lies in a single fold whose model never saw it.
    """

    def __init__(self, dataset: Dataset, folds: Sequence[Array], pools: bool = True) -> None:
        self.labels, self.classes = dataset.labels, len(dataset.schema.classes)
        self.subjects = list(folds)
        self.cuts = np.full((len(dataset.schema.columns), 1), 0.5)
        self.truth = dataset.concepts.T.copy()
        for column in np.flatnonzero(continuous_columns(dataset.schema)):
            values, known = self.truth[column], ~np.isnan(self.truth[column])
            if known.any():
                self.cuts[column] = np.median(values[known])
                values[known] = values[known] > self.cuts[column]
        sides = np.stack([self.truth == 0, self.truth == 1])
        by_fold = np.array([sides[..., part].sum(-1) for part in self.subjects])
        in_all = sides[..., np.unique(np.concatenate(self.subjects))].sum(-1)
        dense = (by_fold > 0).all((0, 1))
        usable = dense | pools & ((by_fold > 0) & (by_fold < in_all)).any(0).all(0)
        weights = np.zeros(len(usable))
        for columns in dataset.schema.slices:
            weights[columns] = usable[columns] / max(1, usable[columns].sum())
        self.columns, self.sparse = np.flatnonzero(dense), np.flatnonzero(usable & ~dense)
        self.unscored = np.flatnonzero(~usable)
        self.weights = weights[dense] / weights[dense].sum()
        self._sparse_weights = weights[self.sparse] / weights.sum()
        self.categorical = [own for own in dataset.schema.slices if own.stop - own.start > 1]
        self.binary = np.ones(len(usable), bool)
        for columns in self.categorical:
            self.binary[columns] = False
        self.sides = [sides[:, self.columns].take(part, -1) for part in self.subjects]
        """For each fold [2, columns, n], who lacks each concept and who has it."""

    def sketch(self, fold: int, prediction: Prediction) -> Sketch | None:
        if not len(self.sparse):
            return None
        truth = self.truth[np.ix_(self.sparse, self.subjects[fold])]
        return Sketch.of(truth, prediction.concepts.T[self.sparse], self._sparse_weights)

    def measure(
        self,
        fold: int,
        prediction: Prediction,
        concepts: bool = True,
        influence_of: Container[str] = SCORES,
    ) -> dict[str, Measured]:
        """Every metric of a prediction for the fold's subjects, in their order.

        Influence values cost more than the metrics do, so `influence_of` names who needs them.
        """
        answers = Answers(self.labels[self.subjects[fold]], prediction.classes)
        measured = {n: metric.measure(answers, n in influence_of) for n, metric in METRICS.items()}
        if concepts:
            measured |= self.measure_concepts(fold, prediction.concepts, influence_of)
        return measured

    def measure_concepts(
        self, fold: int, concepts: Array, wanted: Container[str] = SCORES
    ) -> dict[str, Measured]:
        """The concept metrics of predictions [n, K], with influence values for those `wanted`."""
        if not len(self.columns):
            return {}
        said = np.ascontiguousarray(concepts.T)
        absent, present = self.sides[fold]
        scores, weights = said[self.columns], self.weights
        ranking = Ranking(present, absent, scores)
        above = scores > self.cuts[self.columns]
        calls = above.copy()
        for columns in self.categorical:
            own = (columns.start <= self.columns) & (self.columns < columns.stop)
            calls[own] = scores[own] == said[columns].max(0)
        known, right = present | absent, (above & present) | (~above & absent)
        counts = known.sum(1)
        accuracy, each = right.sum(1) / counts, weights / counts
        # A concept of one column has a second value, its absence, and F1 is the mean of the two.
        halves = weights * self.binary[self.columns] / 2
        f1 = [
            _f1(present, calls & known, weights - halves, "concept_f1" in wanted),
            _f1(absent, ~calls & known, halves, "concept_f1" in wanted),
        ]
        influence: dict[str, Callable[[], Array]] = {
            CONCEPT_AUROC: lambda: ranking.auroc_influence(weights),
            "concept_aupr": lambda: ranking.average_precision_influence(weights),
            "concept_accuracy": lambda: each @ right - (each * accuracy) @ known,
            "concept_f1": lambda: f1[0].influence + f1[1].influence,
        }
        values = [weights @ own for own in (ranking.auroc, ranking.average_precision, accuracy)]
        return {
            name: Measured(value, influence[name]() if name in wanted else NOT_COMPUTED)
            for name, value in zip(influence, [*values, f1[0].value + f1[1].value], strict=True)
        }


def _f1(present: Array, calls: Array, weights: Array, influence: bool) -> Measured:
    """The weighted sum of the F1 scores of columns [K, n]."""
    hits, total = present & calls, present.sum(1) + calls.sum(1)
    f1 = 2 * hits.sum(1) / total
    if not influence:
        return Measured(weights @ f1)
    each = weights / total
    return Measured(weights @ f1, 2 * each @ hits - (each * f1) @ present - (each * f1) @ calls)


def objective(measured: dict[str, Measured], metric: str, concept_weight: float) -> Measured:
    """What a sweep maximises. One that checks corrections holds leakage against a model too."""
    terms = [(float(sign_of(metric)), measured[metric])]
    if CONCEPT_AUROC in measured:
        terms.append((concept_weight, measured[CONCEPT_AUROC]))
    if CORRECTION_GAP in measured:
        terms.append((-LEAKAGE_WEIGHT, measured[LEAKAGE]))
    return Measured(
        np.sum([weight * term.value for weight, term in terms], 0),
        np.sum([weight * term.influence for weight, term in terms], 0),
    )
