"""Layers with a leading dimension M, so that a stack of M small models runs as one module."""

import zlib
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

Seed = tuple[int, ...]
NORM = 6.0
"""The typical norm of standardised features. Fixing it lets one range of rates suit any encoder."""


def stream(seed: Seed, purpose: str, *place: int) -> np.random.Generator:
    """A member's random generator for one purpose. It does not depend on the rest of the stack."""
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
    """Standardises features [M, B, T, D] with the statistics of each member's training subjects."""

    shift: Tensor
    gain: Tensor

    def __init__(self, members: int, width: int) -> None:
        super().__init__()
        self.register_buffer("shift", torch.zeros(members, 1, 1, width))
        self.register_buffer("gain", torch.ones(members, 1, 1, width))

    def fit(self, member: int, mean: NDArray[np.float32], spread: NDArray[np.float32]) -> None:
        """Set a member's statistics. A floor on `spread` keeps near-constant features small."""
        floor = 0.1 * float(spread.mean()) or 1.0
        gain = torch.from_numpy(NORM / len(mean) ** 0.5 / np.maximum(spread, floor))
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
