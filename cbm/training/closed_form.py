"""The `ridge` model: closed-form concept heads, under a logistic model of the true concepts.

All that follows the ridge regression is fitted to its held-out predictions. Those of the training
subjects themselves are too good to learn from.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import expit, logit

from cbmtune.cbm.config import widths
from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.evaluation.scoring import continuous_columns
from cbmtune.cbm.layers import stream
from cbmtune.cbm.training import linear
from cbmtune.cbm.training.linear import Affine
from cbmtune.cbm.training.problem import Problem, Weights
from cbmtune.cbm.training.ridge import fit_ridge
from cbmtune.cbm.training.true_concepts import true_concept_head
from cbmtune.cbm.variants.gated import terms

_LEAST_SLOPE = 0.05
"""Calibration never reverses a concept's ranking, nor flattens it."""
_SUBJECTS_PER_COLUMN = 50
"""With so many for each column, a concept is calibrated on the others' predictions too."""
_TEMPERATURE_PENALTY = 1.0
_DEEP_PENALTY = 0.1


@dataclass(frozen=True)
class _Concepts:
    head: Affine
    sample: Array
    logits: Array
    """[sample, K] held out."""


def solve_ridge(problem: Problem) -> Weights:
    member = problem.member
    if member.seed not in problem.shared:
        problem.shared[member.seed] = _concepts(problem)
    concepts: _Concepts = problem.shared[member.seed]
    weights = concepts.head.named("lower.concepts")
    if member.config.target_layers == "none":
        return weights | _target(problem, concepts).named("upper.classes")
    *hidden, last = _deep_target(problem, concepts)
    for depth, layer in enumerate(hidden):
        weights |= layer.named(f"upper.hidden.{2 * depth}")
    return weights | last.named("upper.classes")


def _concepts(problem: Problem) -> _Concepts:
    dataset, subjects, stats = problem.dataset, problem.member.subjects, problem.balance
    truth = ((dataset.concepts[subjects] - stats.centre) / stats.spread).astype(np.float32)
    ridge = fit_ridge(problem.rows, subjects, truth, dataset.groups[subjects])
    binary = np.flatnonzero(~continuous_columns(dataset.schema))
    calibration = Affine(np.eye(truth.shape[1]), np.zeros(truth.shape[1]))
    if len(binary):
        known = truth[np.ix_(ridge.sample, binary)]
        own = linear.on_standardised(ridge.held_out[:, binary], lambda x: _to_logits(x, known))
        calibration.weight[np.ix_(binary, binary)], calibration.bias[binary] = own.weight, own.bias
    return _Concepts(ridge.model.then(calibration), ridge.sample, calibration(ridge.held_out))


def _to_logits(scores: Array, truth: Array) -> Affine:
    """Platt scaling of each concept, and with enough subjects a term for every other concept."""
    loss, columns = linear.binary_cross_entropy(truth), truth.shape[1]
    prior = logit((np.nansum(truth, 0) + 0.5) / ((~np.isnan(truth)).sum(0) + 1))

    def platt(weights: Array) -> tuple[float, Array]:
        value, gradient = loss(prior + weights[0] * scores + weights[1])
        return value, np.stack([(gradient * scores).sum(0), gradient.sum(0)])

    lowest, start = np.array([[_LEAST_SLOPE], [-np.inf]]), np.repeat([[1.0], [0.0]], columns, 1)
    slopes, biases = linear.minimise(platt, start, np.array([[1], [0.1]]), lowest)
    alone = Affine(np.diag(slopes), prior + biases)
    if len(scores) < _SUBJECTS_PER_COLUMN * columns:
        return alone
    rest = linear.fit_linear(scores, loss, linear.zeros(columns, columns), 10, alone(scores))
    return Affine(alone.weight + rest.weight, alone.bias + rest.bias)


def _target(problem: Problem, concepts: _Concepts) -> Affine:
    """The true concepts' head, plus terms for the concepts that are not set.

    Those terms are a temperature and a bias, which calibrate the answer, and with `cross_fit` a
    weight on each concept's logit.
    """
    dataset, member, sample = problem.dataset, problem.member, concepts.sample
    true = true_concept_head(dataset, member.subjects, problem.balance, problem.variables)
    continuous = continuous_columns(dataset.schema)
    values, gated, logits, gates = (
        each.numpy() for each in terms(torch.tensor(concepts.logits), torch.tensor(continuous))
    )
    columns, labels = len(continuous), problem.labels[sample]
    loss = linear.cross_entropy(labels, problem.balance.classes[labels])
    offset = true(np.hstack([values, problem.variables[sample]]))
    effects, total = true.weight[:columns], gates.sum(0) + 1e-9
    mean_value, mean_logit = gated.sum(0) / total, logits.sum(0) / total
    evidence = (gated - gates * mean_value) @ effects
    centred = logits - gates * mean_logit
    scale = member.config.cross_fit**0.5 / np.maximum(centred.std(0), 1e-3)
    share = 1 / max(1, (~continuous).sum())
    x = np.column_stack([centred * scale, gates.sum(1) * share]).astype(np.float32)
    shape = columns + 1, len(true.bias)

    def of_weights(flat: Array) -> tuple[float, Array]:
        weights = flat[1:].reshape(shape).astype(np.float32)
        value, gradient = loss(offset + flat[0] * evidence + x @ weights)
        return value, np.append((gradient * evidence).sum(), x.T @ gradient.astype(np.float32))

    penalty = np.concatenate(
        [[_TEMPERATURE_PENALTY], np.ones(columns * shape[1]), [0.1] * shape[1]]
    )
    found = linear.minimise(of_weights, np.zeros(len(penalty)), penalty)
    warmer, weights = max(found[0], _LEAST_SLOPE - 1), found[1:].reshape(shape)
    on_values, on_logits = warmer * effects, weights[:-1] * scale[:, None]
    on_gates = (
        share * weights[-1] - on_values * mean_value[:, None] - on_logits * mean_logit[:, None]
    )
    return Affine(
        np.vstack([effects, on_values, on_logits, on_gates, true.weight[columns:]]), true.bias
    )


def _deep_target(problem: Problem, concepts: _Concepts) -> list[Affine]:
    """Layers for a label that depends on concepts in combination.

    They learn from each subject twice: by its held-out predictions, and by its true concepts.
    """
    dataset, member, stats, sample = (
        problem.dataset,
        problem.member,
        problem.balance,
        concepts.sample,
    )
    continuous = continuous_columns(dataset.schema)
    predicted = np.where(continuous, concepts.logits, expit(concepts.logits))
    truth = (dataset.concepts[member.subjects[sample]] - stats.centre) / stats.spread
    values = np.vstack([predicted, np.where(np.isnan(truth), predicted, truth)])
    x = np.hstack([values, np.tile(problem.variables[sample], (2, 1))])
    labels = np.tile(problem.labels[sample], 2)
    first, *others = linear.fit_perceptron(
        x,
        linear.cross_entropy(labels, stats.classes[labels] / 2),
        (*widths(member.config.target_layers), len(stats.classes)),
        _DEEP_PENALTY,
        stream(member.seed, "target"),
    )
    gated_terms = np.zeros((3 * len(continuous), len(first.bias)))
    return [Affine(np.insert(first.weight, [len(continuous)], gated_terms, 0), first.bias), *others]
