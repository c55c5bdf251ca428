"""`evaluate`: a saved model's scores on a data set, as it is or shifted."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from natsort import natsorted

from cbmtune.cbm.evaluation.calibration import Aim
from cbmtune.cbm.evaluation.impurity import oracle_impurity
from cbmtune.cbm.evaluation.metrics import METRICS, Array, Measured
from cbmtune.cbm.evaluation.scoring import Prediction, Scorer
from cbmtune.cbm.maps.drawing import FileNames
from cbmtune.cbm.maps.pointing import pointings
from cbmtune.cbm.saved.card import Card
from cbmtune.cbm.saved.model import Model
from cbmtune.cluster.documents import validate
from cbmtune.cluster.errors import UserError, nearest
from cbmtune.cluster.storage.paths import resolve_output
from cbmtune.cluster.storage.uris import open_store
from cbmtune.datasets.dataset import Dataset
from cbmtune.datasets.shifts.shift import Shift
from cbmtune.datasets.words import normalise
from cbmtune.tuning.api.site_data import (
    NameMaps,
    ScoredData,
    predictions,
    scored_data,
    scored_splits,
)
from cbmtune.tuning.outputs.evaluation import Evaluation, MapScore, Scores
from cbmtune.tuning.outputs.progress import progress
from cbmtune.tuning.stats.diagnostic_rates import called_rates, sensitivity_at, share
from cbmtune.tuning.stats.intervals import Estimate
from cbmtune.tuning.stats.sample_scores import estimates

_MOST_VALUES = 50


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
    names: NameMaps | None = None,
    report: str | Path | None = None,
    **shift: Any,
) -> Evaluation:
    """Score a model on a split: by default on each sealed one, or on all subjects if none is.

    `by` names kept columns, each value of which is also scored apart. `hard` rounds the predicted
    concepts before the target head reads them, and `impurity` adds the oracle impurity score.
    `names` maps the data's "classes", "concepts" and "values" onto the model's, as in
    `{"values": {"Shape": {"ovoid": "oval"}}}`. `report` is a folder for each split's page, tables
    and figures. Other keywords shift the data, as in `corruption="fog"`.
    """
    validate(Aim, {"rate": "specificity", "value": specificity}, "--specificity")
    title = "Model" if isinstance(model, Model) else Path(model).name
    how, model = validate(Shift, shift, "evaluate"), Model.open(model, trust)
    if not model.card.config.kind.competes:  # It has no concepts to round or to score.
        hard = impurity = False
    splits = [
        scored_data(model, own, names, bool(split), how) for own in scored_splits(data, split)
    ]
    by = [by] if isinstance(by, str) else by
    asked = how.model_dump(exclude_defaults=True) | ({"hard": True} if hard else {})
    found, folders = [], FileNames()
    for own in splits:
        evaluation, classes = _evaluate(model, own, by, specificity, hard, impurity)
        found.append(evaluation)
        if report is not None:
            from cbmtune.tuning.report.evaluation import Scored, write_evaluation

            folder = open_store(f"{resolve_output(str(report))}/{folders.add(evaluation.split)}")
            called = model.card.decision.labels(classes)
            write_evaluation(folder, title, Scored(evaluation, own.dataset, classes, called, asked))
    first, *others = found
    return replace(first, others={own.split: own for own in others})


def _evaluate(
    model: Model,
    data: ScoredData,
    by: Sequence[str],
    specificity: float,
    hard: bool,
    impurity: bool,
) -> tuple[Evaluation, Array]:
    """The scores, and each subject's class probabilities."""
    dataset, card = data.dataset, model.card
    columns = dict(_column(dataset, name) for name in by)
    prediction = predictions(model, dataset, hard=hard)

    def scores(chosen: Array) -> Scores:
        own = Prediction(prediction.classes[chosen], prediction.concepts[chosen])
        return _scores(card, dataset, np.flatnonzero(chosen), own, specificity)

    evaluation = Evaluation(
        **vars(scores(np.ones(len(dataset), bool))),
        split=dataset.split,
        calibrated=bool(card.decision.calibration),
        threshold=card.decision.threshold,
        specificity=specificity,
        concepts=dict(_by_concept(dataset, prediction)) if card.config.kind.competes else {},
        by={
            name: {value: scores(values == value) for value in natsorted(set(values.tolist()))}
            for name, values in columns.items()
        },
        unmatched=data.unmatched,
        seen=data.seen,
        seen_left_out=data.seen_left_out,
        same_group=data.same_group,
        unlike=data.unlike,
        impurity=_impurity(dataset, prediction) if impurity else None,
        maps=_map_scores(model, dataset) if dataset.has_masks and card.config.kind.competes else {},
    )
    return evaluation, prediction.classes


def _map_scores(model: Model, dataset: Dataset) -> dict[str, MapScore]:
    groups = np.unique(dataset.groups, return_inverse=True)[1]
    with progress("maps") as update:
        found = dict(pointings(model, dataset, update))
    return {
        name: MapScore(
            len(own.hits),
            share(own.hits, groups[own.subjects]),
            float(own.areas.mean()),
            float(own.swapped.mean()),
        )
        for name, own in found.items()
    }


def _column(dataset: Dataset, name: str) -> tuple[str, Array]:
    own = next((kept for kept in dataset.kept if normalise(kept) == normalise(name)), None)
    if own is None:
        others = f"{nearest(name, dataset.kept)} Or import" if dataset.kept else "Import"
        raise UserError(f"{dataset.uri} has no kept column '{name}'. {others} it with --keep.")
    if (count := len(np.unique(dataset.kept[own]))) > _MOST_VALUES:
        raise UserError(
            f"{own} has {count:,} values, and --by takes up to {_MOST_VALUES}. "
            "Merge them on import, with --bins or --map."
        )
    return own, dataset.kept[own]


def measure(card: Card, scorer: Scorer, prediction: Prediction) -> dict[str, Measured]:
    """Every metric on a scorer's one fold, with the model's own threshold."""
    labels, classes = scorer.labels[scorer.subjects[0]], prediction.classes
    measured = scorer.measure(0, prediction, card.config.kind.competes)
    return measured | {name: card.decision.measure(name, labels, classes) for name in METRICS}


def _scores(
    card: Card, dataset: Dataset, subjects: Array, prediction: Prediction, specificity: float
) -> Scores:
    labels, classes = dataset.labels[subjects], prediction.classes
    groups = np.unique(dataset.groups[subjects], return_inverse=True)[1]
    scorer, called = Scorer(dataset, [subjects]), card.decision.labels(classes)
    measured = measure(card, scorer, prediction)
    rates = {}
    for at, name in list(enumerate(dataset.schema.classes))[classes.shape[1] == 2 :]:
        rates[name] = called_rates(labels == at, called == at, groups) | {
            "sensitivity_at_specificity": sensitivity_at(
                specificity, labels == at, classes[:, at], groups
            )
        }
    return Scores(len(subjects), estimates(measured, scorer, groups), rates)


def _by_concept(
    dataset: Dataset, prediction: Prediction
) -> Iterator[tuple[str, dict[str, Estimate]]]:
    """Each concept scored as if it were the only one, so that the table adds up to the means."""
    schema, groups = dataset.schema, np.unique(dataset.groups, return_inverse=True)[1]
    for concept, columns in zip(schema.concepts, schema.slices, strict=True):
        alone = schema.model_copy(update={"concepts": (concept,)})
        own = replace(dataset, schema=alone, concepts=dataset.concepts[:, columns])
        scorer = Scorer(own, [np.arange(len(own))])
        if measured := scorer.measure_concepts(0, prediction.concepts[:, columns]):
            found = estimates(measured, scorer, groups)
            yield concept.name, {name.removeprefix("concept_"): found[name] for name in found}


def _impurity(dataset: Dataset, prediction: Prediction) -> float | None:
    scorer = Scorer(dataset, [np.arange(len(dataset))])
    if not len(columns := scorer.columns):
        return None
    return oracle_impurity(prediction.concepts[:, columns], scorer.truth[columns].T, dataset.groups)
