"""Intervention curves: the score as concepts are corrected one by one, in several orders."""

import math
from collections.abc import Sequence

import numpy as np

from cbmtune.cbm.devices import default_device
from cbmtune.cbm.evaluation.metrics import Array, Measured
from cbmtune.cbm.interventions import policies as policy
from cbmtune.cbm.interventions.bottleneck import Ensemble
from cbmtune.cbm.interventions.effects import list_effects
from cbmtune.cbm.interventions.explanations import effects
from cbmtune.cbm.plugins import require_consent
from cbmtune.cbm.training.features import FeatureCache
from cbmtune.datasets.dataset import Dataset
from cbmtune.tuning.outputs.choice import choose
from cbmtune.tuning.state.run import read_run
from cbmtune.tuning.state.summary import Curve, Curves, FiledCurves
from cbmtune.tuning.worker.fold_models import CrossValidatedModel

_RANDOM_ORDERS, _ENOUGH_ORDERS = 10, 6000
"""Each subject gets a random order of its own, so many subjects need fewer orders each."""
Mix = tuple[float, float, float]
"""The weights of CUS, CWS and SCS in the combined order."""


def winner_curves(
    source: str, trust: bool, metric: str = "auroc", error: float = 0.0, mix: Mix = (1, 1, 1)
) -> Curves:
    """The curves of a run's winner on its out-of-fold subjects."""
    run = read_run(source)
    validated = CrossValidatedModel.of(run, choose(run).id, dataset := run.dataset())
    config = validated.result.config
    require_consent([config.model, run.pretrained(config).architecture], trust, source)
    folds = _out_of_fold(validated, FeatureCache(dataset, run.precision, default_device()))
    return curves_of(dataset, folds, metric, error, mix)


def store_curves(validated: CrossValidatedModel, inputs: FeatureCache) -> None:
    """Store a configuration's intervention curves in its run, for the report."""
    curves = curves_of(validated.dataset, _out_of_fold(validated, inputs), "auroc", 0.0, (1, 1, 1))
    FiledCurves(id=validated.result.proposal.id, curves=curves).save(validated.run.store)


def curves_of(
    dataset: Dataset,
    folds: Sequence[tuple[Ensemble, Array]],
    metric: str,
    error: float,
    mix: Mix,
) -> Curves:
    mixes: dict[str, Mix | None] = {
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
    mix: Mix | None,
) -> Curve:
    """The curve of one policy. Without a `mix` it is the mean of several random orders."""
    schema, random = dataset.schema, np.random.default_rng(0)
    supplied = policy.supervise(dataset.concepts, schema, error, random)
    needed = math.ceil(_ENOUGH_ORDERS / sum(len(subjects) for _, subjects in folds))
    rounds, scores, counts = min(_RANDOM_ORDERS, needed) if mix is None else 1, [], []
    for bottleneck, subjects in list(folds) * rounds:
        labels, priority = (
            dataset.labels[subjects],
            random.random((len(subjects), len(schema.concepts))),
        )
        if mix is not None:
            sure = None if dataset.certainties is None else dataset.certainties[subjects]
            priority = policy.priorities(bottleneck, mix, sure) + 1e-9 * priority
        answers = np.stack(list(policy.intervene(bottleneck, supplied[subjects], priority)))
        scores.append(bottleneck.decision.measure(metric, labels, answers, influence=False).value)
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
        (Ensemble([fold.bottleneck], decision), fold.subjects)
        for fold in validated.folds(inputs, mc_dropout=True)
    ]
