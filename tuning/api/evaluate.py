"""`evaluate`: a saved model's scores on a data set, as it is or shifted."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from natsort import natsorted

from cbmtune.cbm.evaluation.calibration import Aim
from cbmtune.cbm.evaluation.impurity import oracle_impurity
from cbmtune.cbm.evaluation.metrics import METRICS, Array, Measured
from cbmtune.cbm.evaluation.scoring import Prediction, Scorer, continuous_columns
from cbmtune.cbm.saved.card import Card
from cbmtune.cbm.saved.model import Model, short_hashes
from cbmtune.cluster.documents import validate
from cbmtune.cluster.errors import UserError, nearest
from cbmtune.datasets.dataset import Dataset, open_dataset
from cbmtune.datasets.shifts.shift import Shift
from cbmtune.datasets.words import fold
from cbmtune.tuning.api.predict import labelled_data, loaded, look, predict_subjects
from cbmtune.tuning.stats.bootstrap import Estimate, draw_counts, resampled
from cbmtune.tuning.stats.diagnostic_rates import called_rates, sensitivity_at

_MOST_VALUES = 50


@dataclass(frozen=True)
class Scores:
    """With 95% intervals that allow for groups. What is undefined is NaN."""

    subjects: int
    scores: dict[str, Estimate]
    rates: dict[str, dict[str, Estimate]]
    """Sensitivity and the like, of each class against the rest. Of two, only the positive one."""


@dataclass(frozen=True)
class Evaluation(Scores):
    split: str
    calibrated: bool
    threshold: float | None
    specificity: float
    """The one of `sensitivity_at_specificity`."""
    concepts: dict[str, dict[str, Estimate]]
    """The concepts that vary among these subjects."""
    by: dict[str, dict[str, Scores]]
    """For each value of a kept column; "" stands for a missing one."""
    seen: int
    """Subjects with a view that the model was trained on."""
    same_group: int | None
    """Other subjects of a training subject's group. None if the training data is not at hand."""
    impurity: float | None


def evaluate(
    model: Model | str | Path,
    data: str | Path,
    split: str | None = None,
    *,
    by: str | Sequence[str] = (),
    specificity: float = 0.9,
    hard: bool = False,
    impurity: bool = False,
    trust: bool = False,
    **shift: Any,
) -> Evaluation:
    """Score a model on a split: by default the test split, or all subjects if there is none.

    `by` names kept columns, each value of which is also scored apart. `hard` rounds the predicted
    concepts before the target head reads them, and `impurity` adds the oracle impurity score. Other
    keywords shift the data, as in `corruption="fog"`.
    """
    validate(Aim, {"rate": "specificity", "value": specificity}, "--specificity")
    how, model = validate(Shift, shift, "evaluate"), loaded(model, trust)
    dataset, card = labelled_data(model, data, split, how), model.card
    columns = dict(_column(dataset, name) for name in ([by] if isinstance(by, str) else by))
    panel = look(model, dataset)
    prediction = predict_subjects(model, dataset, panel, None)
    if hard:
        rounded = np.where(continuous_columns(dataset.schema), np.nan, prediction.concepts > 0.5)
        prediction = Prediction(panel.predict(rounded).classes, prediction.concepts)

    def scores(chosen: Array) -> Scores:
        own = Prediction(prediction.classes[chosen], prediction.concepts[chosen])
        return _scores(card, dataset, np.flatnonzero(chosen), own, specificity)

    competes = card.config.recipe.competes
    seen = _seen(model, dataset)
    return Evaluation(
        **vars(scores(np.ones(len(dataset), bool))),
        split=dataset.split,
        calibrated=bool(card.decision.calibration),
        threshold=card.decision.threshold,
        specificity=specificity,
        concepts=dict(_by_concept(dataset, prediction)) if competes else {},
        by={
            name: {value: scores(values == value) for value in natsorted(set(values.tolist()))}
            for name, values in columns.items()
        },
        seen=int(seen.sum()),
        same_group=_same_group(model, dataset, seen),
        impurity=_impurity(dataset, prediction) if impurity and competes else None,
    )


def _column(dataset: Dataset, name: str) -> tuple[str, Array]:
    own = next((kept for kept in dataset.kept if fold(kept) == fold(name)), None)
    if own is None:
        others = f"{nearest(name, dataset.kept)} Or import" if dataset.kept else "Import"
        raise UserError(f"{dataset.uri} has no kept column '{name}'. {others} it with --keep.")
    if (count := len(np.unique(dataset.kept[own]))) > _MOST_VALUES:
        raise UserError(
            f"{own} has {count:,} values, and --by takes up to {_MOST_VALUES}. "
            "Merge them on import, with --bins or --map."
        )
    return own, dataset.kept[own]


def _scores(
    card: Card, dataset: Dataset, subjects: Array, prediction: Prediction, specificity: float
) -> Scores:
    labels, groups, classes = dataset.labels[subjects], dataset.groups[subjects], prediction.classes
    counts, called = _counts(groups), card.decision.labels(classes)
    measured = Scorer(dataset, [subjects]).measure(0, prediction, card.config.recipe.competes)
    measured |= {name: card.decision.measure(name, labels, classes) for name in METRICS}
    rates = {}
    for at, name in list(enumerate(dataset.schema.classes))[classes.shape[1] == 2 :]:
        rates[name] = called_rates(labels == at, called == at, groups) | {
            "sensitivity_at_specificity": sensitivity_at(
                specificity, labels == at, classes[:, at], counts
            )
        }
    return Scores(len(subjects), _estimates(measured, counts), rates)


def _by_concept(
    dataset: Dataset, prediction: Prediction
) -> Iterator[tuple[str, dict[str, Estimate]]]:
    """Each concept scored as if it were the only one, so that the table adds up to the means."""
    schema, counts = dataset.schema, _counts(dataset.groups)
    for concept, columns in zip(schema.concepts, schema.slices, strict=True):
        alone = schema.model_copy(update={"concepts": (concept,)})
        own = replace(dataset, schema=alone, concepts=dataset.concepts[:, columns])
        answers = Prediction(prediction.classes, prediction.concepts[:, columns])
        measured = Scorer(own, [np.arange(len(own))]).measure(0, answers)
        short = {n.removeprefix("concept_"): m for n, m in measured.items() if n not in METRICS}
        if short:
            yield concept.name, _estimates(short, counts)


def _counts(groups: Array) -> Array:
    return draw_counts(groups, np.random.default_rng(0))


def _estimates(measured: Mapping[str, Measured], counts: Array) -> dict[str, Estimate]:
    found = {}
    for name, (value, influence, _) in measured.items():
        rounds = resampled(Measured(value, influence[None]), counts)
        ceiling = METRICS[name].ceiling if name in METRICS else 1.0
        found[name] = Estimate(float(value), Estimate.of(rounds, ceiling).interval)
    return found


def _impurity(dataset: Dataset, prediction: Prediction) -> float | None:
    scorer = Scorer(dataset, [np.arange(len(dataset))])
    if not len(columns := scorer.columns):
        return None
    return oracle_impurity(prediction.concepts[:, columns], scorer.truth[columns].T, dataset.groups)


def _seen(model: Model, dataset: Dataset) -> Array:
    """[n] whether the model was trained on one of the subject's views."""
    views = np.isin(short_hashes(dataset.view_hashes), model.seen)
    return np.logical_or.reduceat(views, dataset.offsets[:-1])


def _same_group(model: Model, dataset: Dataset, seen: Array) -> int | None:
    """A model holds no patient's name, not even hashed, so they are read from its training data."""
    uri = model.card.data.uri
    if uri.startswith("s3://") and not dataset.uri.startswith("s3://"):
        return None  # Local work opens no connection.
    try:
        training = open_dataset(uri, "all")
    except UserError:
        return None
    trained = {*training.groups[_seen(model, training)], *dataset.groups[seen]}
    return int(np.isin(dataset.groups[~seen], list(trained)).sum()) if trained else None
