"""Layers with a leading model dimension: M small models run as one, and one is a stack of one."""

import zlib
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from cbmtune.cbm.evaluation.metrics import Array

Seed = tuple[int, ...]
_LENGTH = 6.0
"""Of a standardised vector. At this length, one range of learning rates suits any encoder."""


def stream(seed: Seed, purpose: str, *place: int) -> np.random.Generator:
    """A member's own random stream for one purpose, whatever else is in its stack."""
    return np.random.default_rng([*seed, zlib.crc32(purpose.encode()), *place])


def _uniform(seeds: Sequence[Seed], name: str, shape: tuple[int, int], fan: int) -> nn.Parameter:
    drawn = {seed: stream(seed, name).random(shape, np.float32) for seed in set(seeds)}
    unit = torch.from_numpy(np.stack([drawn[seed] for seed in seeds]))
    return nn.Parameter(unit.mul_(2).sub_(1).mul_(fan**-0.5))


class Linear(nn.Module):
    """[M, B, inputs] to [M, B, outputs], initialised as `nn.Linear` is."""

    def __init__(self, seeds: Sequence[Seed], name: str, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = _uniform(seeds, f"{name}.weight", (inputs, outputs), inputs)
        self.bias = _uniform(seeds, f"{name}.bias", (1, outputs), inputs)

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x, self.weight)


class Standardiser(nn.Module):
    """Gives the features [M, B, T, D] of each member's training part equal spread about zero."""

    shift: Tensor
    gain: Tensor

    def __init__(self, members: int, width: int) -> None:
        super().__init__()
        self.register_buffer("shift", torch.zeros(members, 1, 1, width))
        self.register_buffer("gain", torch.ones(members, 1, 1, width))

    def fit(self, member: int, mean: Array, spread: Array) -> None:
        """A feature that hardly varies in training is not blown up."""
        floor = 0.1 * float(spread.mean()) or 1.0
        gain = torch.from_numpy(_LENGTH / len(mean) ** 0.5 / np.maximum(spread, floor))
        self.gain[member], self.shift[member] = gain, -gain * torch.from_numpy(mean)

    def forward(self, views: Tensor) -> Tensor:
        return torch.addcmul(self.shift, views, self.gain)


def perceptron(seeds: Sequence[Seed], name: str, widths: Sequence[int]) -> nn.Sequential:
    """Linear layers through `widths`, each followed by a ReLU."""
    layers = nn.Sequential()
    for depth, (inputs, outputs) in enumerate(pairwise(widths)):
        layers.append(Linear(seeds, f"{name}.{depth}", inputs, outputs))
        layers.append(nn.ReLU(inplace=True))
    return layers
