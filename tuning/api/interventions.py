"""`interventions`: how the answer changes as concepts are corrected, for a run or for a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cbmtune.cbm.evaluation.metrics import METRICS, Array, Measured
from cbmtune.cbm.interventions import policies as policy
from cbmtune.cbm.interventions.bottleneck import Ensemble
from cbmtune.cbm.interventions.effects import list_effects
from cbmtune.cbm.interventions.explanations import effects
from cbmtune.cbm.plugins import require_consent
from cbmtune.cbm.saved.model import Model
from cbmtune.cbm.training.features import FeatureCache
from cbmtune.cbm.training.stack import default_device
from cbmtune.cluster.errors import UserError, nearest
from cbmtune.datasets.dataset import Dataset
from cbmtune.datasets.shifts.shift import Shift
from cbmtune.tuning.api.site_data import (
    NameMaps,
    require_concepts,
    scored_data,
    scored_splits,
    subject_pixels,
)
from cbmtune.tuning.state.run import read_run
from cbmtune.tuning.state.summary import Curve, Curves, FiledCurves, best
from cbmtune.tuning.worker.fold_models import CrossValidatedModel

_RANDOM_ORDERS = 10


@dataclass(frozen=True, kw_only=True)
class ModelCurves(Curves):
    """A saved model's curves, with what `Evaluation` says of the subjects."""

    split: str
    subjects: int
    unmatched: list[str]
    seen: int
    seen_left_out: bool


def interventions(
    source: Model | str | Path,
    data: str | Path | None = None,
    *,
    split: str | None = None,
    metric: str = "auroc",
    error: float = 0.0,
    mix: tuple[float, float, float] = (1.0, 1.0, 1.0),
    trust: bool = False,
    names: NameMaps | None = None,
) -> Curves:
    """Curves of a run's winner on its out-of-fold subjects, or of a model on `data`.

    `error` is how often the supervisor is wrong. `mix` weighs CUS, CWS and SCS when combined.
    `names` maps the data's classes, concepts and values onto the model's, as in `evaluate`.
    """
    if metric not in METRICS:
        raise UserError(f"There is no metric '{metric}'. {nearest(metric, METRICS)}")
    if not 0 <= error <= 1:
        raise UserError(f"The supervisor's error rate is {error}. Give one from 0 to 1.")
    if data is None:
        if split or names or isinstance(source, Model):
            raise UserError("A model, --split and the --map options need a data set. Give --data.")
        run = read_run(str(source))
        validated = CrossValidatedModel.of(run, best(str(source)).id, dataset := run.dataset())
        config = validated.result.config
        require_consent([config.model, run.pretrained(config).architecture], trust, str(source))
        folds = _out_of_fold(validated, FeatureCache(dataset, run.precision, default_device()))
        return _curves(dataset, folds, metric, error, mix)
    model = Model.open(source, trust)
    if not model.card.config.recipe.competes:
        raise UserError(f"{model.card.config.model} predicts no concepts that could be corrected.")
    own = scored_data(model, scored_splits(data, split)[0], names, bool(split), Shift())
    dataset = own.dataset
    require_concepts(dataset, own.unmatched)
    subjects = subject_pixels(model, dataset)
    folds = [(model.encode_subjects(subjects, mc_dropout=True), np.arange(len(dataset)))]
    return ModelCurves(
        **vars(_curves(dataset, folds, metric, error, mix)),
        split=dataset.split,
        subjects=len(dataset),
        unmatched=own.unmatched,
        seen=own.seen,
        seen_left_out=own.seen_left_out,
    )


def store_curves(validated: CrossValidatedModel, inputs: FeatureCache) -> None:
    """Store a configuration's intervention curves in its run, for the report."""
    curves = _curves(validated.dataset, _out_of_fold(validated, inputs), "auroc", 0.0, (1, 1, 1))
    FiledCurves(id=validated.result.proposal.id, curves=curves).save(validated.run.store)


def _curves(
    dataset: Dataset,
    folds: Sequence[tuple[Ensemble, Array]],
    metric: str,
    error: float,
    mix: tuple[float, float, float],
) -> Curves:
    mixes: dict[str, tuple[float, float, float] | None] = {
        "random": None,
        "cus": (1, 0, 0),
        "cws": (0, 1, 0),
    }
    if dataset.certainties is not None:
        mixes["scs"] = (0, 0, 1)
    mixes["combined"] = mix
    orders = {name: _curve(dataset, folds, metric, error, own) for name, own in mixes.items()}
    each = [effects(ensemble) for ensemble, _ in folds]
    learnt = list_effects(dataset.schema, np.mean(each, 0), each)
    return Curves(metric, policy.steps(dataset.schema), orders, learnt)


def _curve(
    dataset: Dataset,
    folds: Sequence[tuple[Ensemble, Array]],
    metric: str,
    error: float,
    mix: tuple[float, float, float] | None,
) -> Curve:
    """The curve of one policy. Without a `mix` it is the mean of several random orders."""
    schema, random = dataset.schema, np.random.default_rng(0)
    supplied = policy.supervise(dataset.concepts, schema, error, random)
    rounds, scores, counts = _RANDOM_ORDERS if mix is None else 1, [], []
    for bottleneck, subjects in list(folds) * rounds:
        labels, priority = (
            dataset.labels[subjects],
            random.random((len(subjects), len(schema.concepts))),
        )
        if mix is not None:
            sure = None if dataset.certainties is None else dataset.certainties[subjects]
            priority = policy.priorities(bottleneck, mix, sure) + 1e-9 * priority
        answers = np.stack(list(policy.intervene(bottleneck, supplied[subjects], priority)))
        scores.append(bottleneck.decision.measure(metric, labels, answers).value)
        right = bottleneck.decision.labels(answers) == labels
        changes = np.stack([right & ~right[0], ~right & right[0], right == right[0]])
        counts.append(changes @ np.eye(len(schema.classes))[labels] / rounds)
    mean = np.mean(scores, 0)
    by_class = [
        dict(zip(schema.classes, each.T.round(6).tolist(), strict=True))
        for each in np.sum(counts, 0)
    ]
    return Curve(mean.tolist(), float(policy.area(Measured(mean, mean), schema).value), *by_class)


def _out_of_fold(
    validated: CrossValidatedModel, inputs: FeatureCache
) -> list[tuple[Ensemble, Array]]:
    """Each fold's model and validation subjects, calibrated as `train` would calibrate it."""
    decision, _ = validated.decision()
    return [
        (Ensemble([own], decision), held)
        for _, own, held in validated.folds(inputs, mc_dropout=True)
    ]
