"""Linear maps, and the small penalised fits that the closed-form model is made of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from cbmtune.cbm.evaluation.metrics import Array

Loss = Callable[[Array], tuple[float, Array]]
"""A summed loss and its gradient."""

_ITERATIONS = 100
_BIAS_PENALTY = 0.01
"""Keeps the logit finite of a value that no training subject has."""


@dataclass(frozen=True)
class Affine:
    weight: Array
    bias: Array

    def __call__(self, x: Array) -> Array:
        return np.asarray(x @ self.weight.astype(x.dtype, copy=False) + self.bias)

    def then(self, later: "Affine") -> "Affine":
        return Affine(self.weight @ later.weight, later(self.bias))

    def named(self, layer: str) -> dict[str, Array]:
        return {f"{layer}.weight": self.weight, f"{layer}.bias": self.bias[None]}


def on_standardised(x: Array, fit: Callable[[Array], Affine]) -> Affine:
    """Fit on standardised columns, and fold the standardising into the result."""
    centre, spread = x.mean(0), x.std(0)
    spread = np.where(spread > 1e-6, spread, np.inf)
    fitted = fit((x - centre) / spread)
    return Affine(fitted.weight / spread[:, None], fitted(-centre / spread))


def cross_entropy(labels: Array, weights: Array) -> Loss:
    """Of class logits [n, C], with a weight for each subject."""
    rows = np.arange(len(labels))

    def loss(logits: Array) -> tuple[float, Array]:
        logits = logits - logits.max(1, keepdims=True)
        totals = (p := np.exp(logits)).sum(1)
        p *= (weights / totals)[:, None]
        p[rows, labels] -= weights
        return float(weights @ (np.log(totals) - logits[rows, labels])), p

    return loss


def binary_cross_entropy(truth: Array) -> Loss:
    """Of concept logits [n, K], where `truth` is not NaN."""
    known, values = ~np.isnan(truth), np.nan_to_num(truth)

    def loss(logits: Array) -> tuple[float, Array]:
        softplus = np.maximum(logits, 0) + np.log1p(np.exp(-np.abs(logits)))
        errors = (softplus - values * logits) * known
        return float(errors.sum()), (np.exp(logits - softplus) - values) * known

    return loss


def minimise(
    loss: Loss, start: Array, penalty: Array | float, lowest: Array | None = None
) -> Array:
    """The weights that minimise the loss plus `penalty` × weight² / 2, by L-BFGS."""
    from scipy.optimize import Bounds, minimize  # It is slow to import.

    def penalised(flat: Array) -> tuple[float, Array]:
        value, gradient = loss(weights := flat.reshape(start.shape))
        pull = penalty * weights
        return value + float((pull * weights).sum()) / 2, (gradient + pull).ravel()

    bounds = None if lowest is None else Bounds(np.broadcast_to(lowest, start.shape).ravel())
    options = {"maxiter": _ITERATIONS, "ftol": 1e-7}
    found = minimize(
        penalised, start.ravel(), method="L-BFGS-B", jac=True, bounds=bounds, options=options
    )
    return np.asarray(found.x).reshape(start.shape)


def fit_linear(
    x: Array, loss: Loss, start: Affine, penalty: float, offset: Array | float = 0
) -> Affine:
    """The map whose output, plus `offset`, minimises the loss."""
    mean = x.mean(0)  # L-BFGS is far quicker on centred columns.
    inputs = np.column_stack([x - mean, np.ones(len(x))]).astype(np.float32)

    def of_weights(weights: Array) -> tuple[float, Array]:
        value, gradient = loss(inputs @ weights.astype(np.float32) + offset)
        return value, inputs.T @ gradient.astype(np.float32, copy=False)

    penalties = np.append(np.full(len(mean), penalty), _BIAS_PENALTY)[:, None]
    weights = minimise(of_weights, np.vstack([start.weight, start(mean)]), penalties)
    return Affine(weights[:-1], weights[-1] - mean @ weights[:-1])


def fit_perceptron(
    x: Array, loss: Loss, widths: Sequence[int], penalty: float, random: np.random.Generator
) -> list[Affine]:
    """Layers of these widths, with a ReLU between each two, whose output minimises the loss."""
    mean, shapes = x.mean(0), [(a + 1, b) for a, b in pairwise((x.shape[1], *widths))]
    centred, ends = (x - mean).astype(np.float32), np.cumsum([a * b for a, b in shapes])

    def layers(flat: Array) -> list[Affine]:
        parts = map(np.reshape, np.split(flat.astype(np.float32), ends[:-1]), shapes)
        return [Affine(part[:-1], part[-1]) for part in parts]

    def of_weights(flat: Array) -> tuple[float, Array]:
        inputs, own, gradients = [centred], layers(flat), []
        for layer in own[:-1]:
            inputs.append(np.maximum(layer(inputs[-1]), 0))
        value, gradient = loss(own[-1](inputs[-1]))
        for layer, below in zip(own[::-1], inputs[::-1], strict=True):
            gradients += [gradient.sum(0), (below.T @ gradient).ravel()]
            gradient = gradient @ layer.weight.T * (below > 0)
        return value, np.concatenate(gradients[::-1])

    start = np.concatenate([random.normal(0, a**-0.5, a * b) for a, b in shapes])
    first, *others = layers(minimise(of_weights, start, penalty))
    return [Affine(first.weight, first(-mean)), *others]


def zeros(inputs: int, outputs: int) -> Affine:
    return Affine(np.zeros((inputs, outputs)), np.zeros(outputs))
