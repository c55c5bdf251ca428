"""The papers' models that are solved, not trained by steps. Each gives ordinary heads' weights."""

import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from sklearn.ensemble import RandomForestClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.svm import LinearSVC
from torch import Tensor
from torch.nn import functional

from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.evaluation.scoring import continuous_columns
from cbmtune.cbm.training.linear import Affine, on_standardised
from cbmtune.cbm.training.problem import Problem, Weights
from cbmtune.cbm.variants.references import LEAVES, TREES

_MATCHED = 0.45
"""A label-free concept is dropped if it matches CLIP less well than this, on held-out subjects."""


def _concept_vectors(problem: Problem) -> Affine:
    """A linear SVM's signed distance for each concept, and a ridge regression for a number."""
    balance, schema = problem.balance, problem.dataset.schema
    truth = (problem.dataset.concepts[problem.member.subjects] - balance.centre) / balance.spread
    strength = problem.member.config.svm_c

    def fit(x: Array) -> Affine:
        fitted = Affine(np.zeros((x.shape[1], truth.shape[1])), np.zeros(truth.shape[1]))
        for k, is_number in enumerate(continuous_columns(schema)):
            known = ~np.isnan(truth[:, k])
            if len(np.unique(truth[known, k])) > 1:
                svm = LinearSVC(C=strength, class_weight="balanced", random_state=0)
                model = (Ridge(1 / strength) if is_number else svm).fit(x[known], truth[known, k])
                length = 1 if is_number else max(float(np.linalg.norm(model.coef_)), 1e-12)
                fitted.weight[:, k] = model.coef_.ravel() / length
                fitted.bias[k] = np.ravel(model.intercept_)[0] / length
        return fitted

    return on_standardised(problem.features, fit)


def _elastic_net(problem: Problem, concepts: Array) -> Affine:
    strength = 1 / (problem.member.config.sparsity * len(concepts))
    model = LogisticRegression(C=strength, l1_ratio=0.99, solver="saga", tol=1e-3, random_state=0)
    return on_standardised(problem.target_inputs(concepts), partial(_logistic, problem, model))


def _logistic(problem: Problem, model: LogisticRegression, x: Array) -> Affine:
    """The class logits of `model`, fitted to the training subjects' `x`."""
    labels, count = problem.labels, len(problem.dataset.schema.classes)
    model.fit(x, labels, sample_weight=problem.balance.classes[labels])
    weight, bias = model.coef_, model.intercept_
    if len(bias) == 1:
        weight, bias = np.vstack([-weight, weight]) / 2, np.hstack([-bias, bias]) / 2
    fitted = Affine(np.zeros((x.shape[1], count)), np.full(count, -30.0))
    fitted.weight[:, model.classes_], fitted.bias[model.classes_] = weight.T, bias
    return fitted


def _variables_alone(problem: Problem) -> Weights:
    """Logistic regression on the clinical variables. The concepts get no weight."""
    blank = np.zeros((len(problem.labels), len(problem.dataset.schema.columns)))
    model = LogisticRegression(max_iter=1000)
    return _logistic(problem, model, problem.target_inputs(blank)).named("upper.classes")


def _minimise(x: Array, outputs: int, loss: Callable[[Tensor], Tensor], start: float) -> Affine:
    """A linear map with a small L2 penalty, from random weights of size `start`."""
    inputs = torch.tensor(np.column_stack([x, np.ones(len(x))]), dtype=torch.float32)
    noise = np.random.default_rng(0).normal(0, start, (inputs.shape[1], outputs))
    weight = torch.tensor(noise, dtype=torch.float32, requires_grad=True)
    optimiser = torch.optim.Adam([weight], 3e-3, weight_decay=0.01)
    for _ in range(200):
        optimiser.zero_grad()
        loss(inputs @ weight).backward()
        optimiser.step()
    return Affine(weight.detach().numpy()[:-1], weight.detach().numpy()[-1])


def _pcbm(problem: Problem, hybrid: bool = False) -> Weights:
    lower = _concept_vectors(problem)
    upper = _elastic_net(problem, lower(problem.features))
    weights = lower.named("lower.concepts") | upper.named("upper.classes")
    if not hybrid:
        return weights
    so_far = torch.tensor(upper(problem.target_inputs(lower(problem.features))))
    labels, classes = torch.tensor(problem.labels), torch.tensor(problem.balance.classes)

    def loss(residual: Tensor) -> Tensor:
        return functional.cross_entropy(so_far + residual, labels, classes.double())

    residual = on_standardised(problem.features, lambda x: _minimise(x, len(classes), loss, 0))
    return weights | residual.named("lower.residual")


def _cubed_cosines(a: Tensor, b: Tensor) -> Tensor:
    a, b = (((x - x.mean(0)) / x.std(0)) ** 3 for x in (a, b))
    return functional.cosine_similarity(a, b, dim=0)


def _label_free(problem: Problem) -> Weights:
    """Label-free CBM (Oikarinen et al. 2023). The concepts' true values are never read."""
    assert problem.similarities is not None
    x = problem.features
    wanted = torch.tensor(problem.similarities[problem.member.subjects])
    held = np.random.default_rng(0).permutation(len(x)) % 5 == 0

    def loss(projected: Tensor) -> Tensor:
        return -_cubed_cosines(projected, wanted[~held]).sum()

    lower = on_standardised(x[~held], lambda own: _minimise(own, wanted.shape[1], loss, 1e-3))
    projected = lower(x)
    match = _cubed_cosines(torch.tensor(projected[held]).float(), wanted[held]).nan_to_num().numpy()
    scale = (match >= min(_MATCHED, np.median(match))) / projected.std(0)
    lower = Affine(lower.weight * scale, (lower.bias - projected.mean(0)) * scale)
    return lower.named("lower.concepts") | _elastic_net(problem, lower(x)).named("upper.classes")


def _forest(problem: Problem) -> Weights:
    owners = np.repeat(np.arange(len(problem.dataset)), problem.feed.counts)
    views = np.flatnonzero(np.isin(owners, problem.member.subjects))
    balanced = "balanced" if problem.member.config.class_weights else None
    seed = problem.member.seed[0]
    forest = RandomForestClassifier(
        TREES, max_leaf_nodes=LEAVES, class_weight=balanced, random_state=seed
    )
    forest.fit(problem.feed.rows[views], problem.dataset.labels[owners[views]])
    shape = (TREES, 2 * LEAVES - 1)
    arrays = {name: np.zeros(shape) for name in ("features", "thresholds", "left", "right")}
    arrays["shares"] = np.zeros((*shape, len(problem.dataset.schema.classes)))
    for number, tree in enumerate(estimator.tree_ for estimator in forest.estimators_):
        nodes = np.arange(tree.node_count)
        arrays["features"][number, nodes] = np.maximum(tree.feature, 0)
        arrays["thresholds"][number, nodes] = tree.threshold
        for side, children in (("left", tree.children_left), ("right", tree.children_right)):
            arrays[side][number, nodes] = np.where(children < 0, nodes, children)
        arrays["shares"][number][np.ix_(nodes, forest.classes_)] = tree.value[:, 0]
    return {f"lower.{name}": array for name, array in arrays.items()}


SOLVERS: dict[str, Callable[[Problem], Weights]] = {
    "pcbm": _pcbm,
    "pcbm-h": lambda problem: _pcbm(problem, hybrid=True),
    "label-free": _label_free,
    "forest": _forest,
    "variables": _variables_alone,
    "none": lambda _: {},
}


def solve(problem: Problem) -> Weights:
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return SOLVERS[problem.member.config.kind.solver](problem)
