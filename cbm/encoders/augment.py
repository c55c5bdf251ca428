"""Augmentation of a batch of views [V, 3, S, S] in 0..1, on its device, with per-view draws."""

import math
from collections.abc import Callable

import torch
from torch import Generator, Tensor
from torch.nn import functional


def _draw(sample: Callable[..., Tensor], generator: Generator, like: Tensor, *shape: int) -> Tensor:
    """Random numbers from the generator's own device, on the device of `like`."""
    return sample(shape, generator=generator, device=generator.device).to(like.device)


def _paper(views: Tensor, generator: Generator) -> Tensor:
    """One of six changes, then a black rectangle of 5% of the area, then noise."""
    count, _, size, _ = views.shape
    choice, amount, shape, left, top = _draw(torch.rand, generator, views, 5, count, 1, 1, 1)

    def change(number: int, low: float, high: float, otherwise: float) -> Tensor:
        return torch.where((choice * 6).floor() == number, low + (high - low) * amount, otherwise)

    limit = math.radians(20)
    turn, shear = change(0, -limit, limit, 0).flatten(), change(1, -limit, limit, 0).flatten()
    scale, zero = 1 / change(2, 0.6, 1, 1).flatten(), torch.zeros_like(turn)
    cos, sin = turn.cos() * scale, turn.sin() * scale
    matrices = torch.stack([cos, shear.tan() - sin, zero, sin, cos, zero], 1).view(count, 2, 3)
    grid = functional.affine_grid(matrices, list(views.shape), align_corners=False)
    views = functional.grid_sample(views, grid, align_corners=False)

    blurred = functional.avg_pool2d(views, 3, 1, 1, count_include_pad=False).lerp(views, 4 / 13)
    views = (blurred.lerp(views, change(3, 0, 8, 1)) * change(4, 0.5, 1.5, 1)).clamp(0, 1)
    views = views.pow(change(5, 0.5, 2, 1))

    width = math.sqrt(0.05) * 2 ** (shape - 0.5)
    axis = (torch.arange(size, device=views.device) + 0.5) / size

    def covered(start: Tensor, length: Tensor) -> Tensor:
        return (axis - start * (1 - length) - length / 2).abs() < length / 2

    views = views.masked_fill(covered(left, width) & covered(top, 0.05 / width).mT, 0)
    return views + 0.01 * _draw(torch.randn, generator, views, *views.shape)


def _flips(views: Tensor, generator: Generator) -> Tensor:
    """One of the square's eight symmetries."""
    coins = _draw(torch.rand, generator, views, 3, len(views), 1, 1, 1) < 0.5
    views = torch.where(coins[0], views.flip(-1), views)
    views = torch.where(coins[1], views.flip(-2), views)
    return torch.where(coins[2], views.mT, views)


AUGMENTATIONS: dict[str, Callable[[Tensor, Generator], Tensor]] = {"paper": _paper, "flips": _flips}
