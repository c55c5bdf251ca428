"""Reading an encoder's patch vectors at several depths, and pooling them in one pass.

A patch is a transformer's token, or a place in a convolutional network's feature map. There are
P patches in a square, each with the C channels of all depths.
"""

import math
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from cbmtune.cbm.config import Config

_CENTRE = 0.3
"""The σ of the Gaussian around the centre, as a share of half the view's width."""


@dataclass(frozen=True)
class Layout:
    """The parts of a view's cached row, from which every pooling can be read.

    In order, they are the encoder's own vector, the even mean of the patches, their mean around the
    centre, three means by the mask if there is a silhouette, and the grid of patches for a focus.
    """

    own: int
    channels: int = 0
    looks: int = 1
    """2 where the silhouette is encoded too, which doubles the first three parts."""
    grid: int = 0
    """The side of the cached grid."""

    def columns(self, pooling: str) -> slice:
        own, mean = self.own * self.looks, self.channels * self.looks
        centre = own + 2 * mean
        mask = centre + 3 * self.channels * (self.looks - 1)
        return {
            "own": slice(0, own),
            "even": slice(0, own + mean),
            "centre": slice(0, centre),
            "mask": slice(centre, mask),
            "focus": slice(mask, mask + self.grid**2 * self.channels),
        }[pooling]

    @property
    def width(self) -> int:
        return int(self.columns("focus").stop)


def as_patches(output: Tensor) -> Tensor | None:
    """[B, side, side, C] from a layer's output, if that is a square of feature vectors."""
    if output.ndim == 3 and (side := math.isqrt(output.shape[1])) > 1:
        return torch.unflatten(output[:, -side * side :], 1, (side, side))  # No class token
    if output.ndim == 4 and output.shape[2] == output.shape[3] > 1:
        return output.permute(0, 2, 3, 1)
    if output.ndim == 4 and output.shape[1] == output.shape[2] > 1:
        return output
    return None


def resampled(squares: Tensor, side: int) -> Tensor:
    """[B, side, side, C] means over equal areas. Unlike torch's own pooling, it exports to ONNX."""
    if (before := squares.shape[1]) == side:
        return squares
    old, new = (torch.linspace(0, 1, n + 1, device=squares.device) for n in (before, side))
    overlap = new[1:, None].minimum(old[1:]) - new[:-1, None].maximum(old[:-1])
    shares = side * overlap.clamp(min=0)
    return shares @ torch.unflatten(shares @ squares.flatten(2), 2, squares.shape[2:])


def mask_shares(masks: Tensor, side: int, zoom: float) -> Tensor:
    """[B, side, side] how much of each patch lies in the mask, from whole masks [B, S, S]."""
    size = masks.shape[1]
    rim = min(round(size * (1 - 1 / zoom) / 2), (size - 1) // 2)
    return resampled(masks[:, rim : size - rim, rim : size - rim, None].float(), side)[..., 0]


def weighted_means(patches: Tensor, *weights: Tensor) -> Tensor:
    """[..., C × len(weights)] from patches [..., P, C]. Weights [..., P] of 0 weigh evenly."""
    stacked = torch.stack(weights, -2) + 1e-6
    return ((stacked / stacked.sum(-1, keepdim=True)) @ patches).flatten(-2)


class Patches(nn.Module):
    """Runs a network once, and makes the row of its `layout`.

    In a network that shows no patches, such as a user's own, its vector stands for a single patch.
    """

    def __init__(self, network: Any, config: Config, blank: Tensor) -> None:
        super().__init__()
        self.zoom, self.mirror = config.zoom, config.mirror
        self.tap = nn.Identity()
        """Every patch vector passes through it, for maps to hook."""
        names = [each["module"] for each in getattr(network, "feature_info", ())]
        self.layers = [name for name in names if name in dict(network.named_modules())]
        with torch.no_grad():
            own, found = self._run(network, blank)
        count, steps = len(found), range(1, config.depths + 1)
        depths = sorted({min(count * step // config.depths, count - 1) for step in steps})
        self.layers = [list(found)[depth] for depth in depths if count]
        kept = [found[name] for name in self.layers] or [own[:, None, None]]
        self.side = kept[-2:][0].shape[1]  # A convolutional network's last map is too coarse.
        channels = sum(each.shape[-1] for each in kept)
        looks, grid = 1 + config.silhouette, min(config.grid, self.side)
        self.layout = Layout(own.shape[1], channels, looks, grid)

    def forward(self, network: Any, views: Tensor, masks: Tensor) -> Tensor:
        """[V, width] from views [V × looks, 3, S, S] and their masks [V, S, S, looks − 1]."""
        own, squares = self._read(network, views)
        if self.mirror:
            other, flipped = self._read(network, views.flip(-1))
            own, squares = (own + other) / 2, (squares + flipped.flip(2)) / 2
        with torch.autocast(views.device.type, enabled=False):
            return self._row(own, squares, masks)

    def _row(self, own: Tensor, squares: Tensor, masks: Tensor) -> Tensor:
        looks, patches = self.layout.looks, squares.flatten(1, 2)
        places = (torch.arange(self.side, device=own.device) + 0.5) * 2 / self.side - 1
        bell = (-0.5 * (places / _CENTRE) ** 2).exp()
        means = own, patches.mean(1), weighted_means(patches, (bell[:, None] * bell).flatten())
        parts = [each.reshape(-1, looks * each.shape[1]) for each in means]
        if looks > 1:  # A silhouette has nothing inside, so only its edge is read.
            inside = mask_shares(masks[..., 0], self.side, self.zoom).flatten(1)
            whole = mask_shares(masks[..., 0], self.side, 1).flatten(1)
            parts.append(weighted_means(patches[::2], inside, inside * (1 - inside)))
            parts.append(weighted_means(patches[1::2], whole * (1 - whole)))
        if self.layout.grid:
            parts.append(resampled(squares[::looks], self.layout.grid).flatten(1))
        return torch.cat(parts, 1)

    def _read(self, network: Any, views: Tensor) -> tuple[Tensor, Tensor]:
        """The network's own vectors, and its patches [B, side, side, C]."""
        own, found = self._run(network, views)
        with torch.autocast(views.device.type, enabled=False):
            each = [resampled(found[name], self.side) for name in self.layers]
        return own, self.tap(torch.cat(each, -1)) if each else own[:, None, None]

    def _run(self, network: Any, views: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        found: dict[str, Tensor] = {}

        def note(name: str, module: nn.Module, inputs: object, output: object) -> None:
            if isinstance(output, Tensor) and (patches := as_patches(output)) is not None:
                # Normalised, so that a few patches with huge values do not decide a mean.
                found[name] = functional.layer_norm(patches.float(), patches.shape[-1:])

        with ExitStack() as hooks:
            for name in self.layers:
                layer = network.get_submodule(name)
                hooks.enter_context(layer.register_forward_hook(partial(note, name)))
            own = network.forward_head(network.forward_features(views))
        return own.float(), found
