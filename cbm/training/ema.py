"""Averaging a model's weights over its recent steps, which takes the place of a falling rate."""

from collections.abc import Sequence

import torch
from torch import Tensor

_RECENCY = 8
"""The average lags by a ninth of the steps so far. It never reads how many there will be."""


class WeightEma:
    """An EMA of the weights. `swap` exchanges it with the live ones."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self.weights = [weight for weight in weights if weight.is_floating_point()]
        self.others = [weight.clone() for weight in self.weights]

    def note(self, steps_done: int) -> None:
        """After a step of training."""
        torch._foreach_lerp_(self.others, self.weights, _RECENCY / (steps_done - 1 + _RECENCY))

    def swap(self) -> None:
        for weight, other in zip(self.weights, self.others, strict=True):
            held = weight.clone()
            weight.copy_(other)
            other.copy_(held)
