"""`evaluate`: a saved model's scores on a data set, as it is or shifted."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cbmtune.cbm.impurity import oracle_impurity
from cbmtune.cbm.metrics import METRICS, Measured
from cbmtune.cbm.model import Model, short_hashes
from cbmtune.cbm.scoring import Prediction, Scorer, continuous_columns
from cbmtune.cluster.documents import validate
from cbmtune.datasets.shifts import Shift
from cbmtune.tuning.correction import Estimate, draw_counts, resampled
from cbmtune.tuning.predicting import decide, labelled_data, loaded, look


@dataclass(frozen=True)
class Evaluation:
    split: str
    subjects: int
    seen: int
    """Subjects with a view that the model was trained on."""
    scores: dict[str, Estimate]
    """With 95% intervals from resampling groups. A metric that is undefined is NaN."""
    impurity: float | None


def evaluate(
    model: Model | str | Path,
    data: str | Path,
    split: str | None = None,
    *,
    hard: bool = False,
    impurity: bool = False,
    trust: bool = False,
    **shift: Any,
) -> Evaluation:
    """Score a model on a split: by default the test split, or all subjects if there is none.

    `hard` rounds the predicted concepts before the target head reads them, and `impurity` adds the
    oracle impurity score. Other keywords shift the data, as in `corruption="fog"`.
    """
    how, model = validate(Shift, shift, "evaluate"), loaded(model, trust)
    dataset, recipe = labelled_data(model, data, split, how), model.card.config.recipe
    bottleneck = look(model, dataset)
    prediction = decide(model, dataset, bottleneck, None)
    if hard:
        rounded = np.where(continuous_columns(dataset.schema), np.nan, prediction.concepts > 0.5)
        prediction = Prediction(bottleneck.decide(rounded).classes, prediction.concepts)
    scorer, scores = Scorer(dataset, [np.arange(len(dataset))]), {}
    counts = draw_counts(dataset.groups, np.random.default_rng(0))
    for name, (value, contributions) in scorer.measure(0, prediction, recipe.competes).items():
        rounds = resampled(Measured(value, contributions[None]), counts)
        ceiling = METRICS[name].ceiling if name in METRICS else 1.0
        scores[name] = Estimate(float(value), Estimate.of(rounds, ceiling).interval)
    leak, columns = None, scorer.columns
    if impurity and recipe.competes and len(columns):
        leak = oracle_impurity(
            prediction.concepts[:, columns], scorer.truth[columns].T, dataset.groups
        )
    trained_on = np.isin(short_hashes(dataset.view_hashes), model.seen)
    seen = np.logical_or.reduceat(trained_on, dataset.offsets[:-1]).sum()
    return Evaluation(dataset.split, len(dataset), int(seen), scores, leak)
