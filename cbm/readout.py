"""From a view's cached row to the vector that the heads read: a pooling, and then a projection."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from cbmtune.cbm.config import Config
from cbmtune.cbm.encoders.patches import Layout, weighted_means

_SHARPNESS = 10.0
_LEAST_PEAK = 0.05


class Readout(nn.Module):
    """Its buffers are fitted on each member's training part, and take no gradient steps."""

    focus: Tensor
    """[M, 1 + the deeper half of the channels, 1] gives a patch's share in the mask."""
    projection: Tensor
    """[M, pooled, width], in half precision because a run stores many."""
    gain: Tensor
    shift: Tensor

    def __init__(self, config: Config, layout: Layout, members: int) -> None:
        super().__init__()
        self.layout, self.pooling = layout, config.pooling if layout.channels else "own"
        self.columns, self.projects = layout.columns(self.pooling), config.projection > 0
        self.pooled = self.columns.stop - self.columns.start
        if self.pooling == "focus":
            self.pooled = 2 * layout.channels
            self.register_buffer("focus", torch.zeros(members, 1 + self.deep, 1))
        self.width = config.projection or self.pooled
        if self.projects:
            shape = members, self.pooled, self.width
            self.register_buffer("projection", torch.zeros(shape, dtype=torch.float16))
            self.register_buffer("gain", torch.ones(members, 1, self.pooled))
            self.register_buffer("shift", torch.zeros(members, 1, self.pooled))

    @property
    def deep(self) -> int:
        """How many of a patch's last channels the focus reads."""
        return (self.layout.channels + 1) // 2

    def forward(self, rows: Tensor) -> Tensor:
        """From [M, V, row] to [M, V, width]."""
        vectors = self.pool(rows)
        if not self.projects:
            return vectors
        return torch.addcmul(self.shift, vectors, self.gain) @ self.projection.float()

    def pool(self, rows: Tensor) -> Tensor:
        if self.pooling != "focus":
            return rows[..., self.columns].float()
        patches = self.patches(rows)
        inside = self.inside(patches)
        squares = inside.reshape(-1, 1, self.layout.grid, self.layout.grid)
        highs, lows = (functional.max_pool2d(each, 3, 1, 1) for each in (squares, -squares))
        return weighted_means(patches, inside**2, (highs + lows).view_as(inside) ** 2)

    def patches(self, rows: Tensor) -> Tensor:
        """[..., P, C] the cached grid."""
        return torch.unflatten(rows[..., self.columns].float(), -1, (-1, self.layout.channels))

    def inside(self, patches: Tensor) -> Tensor:
        """[M, V, P] from 0 to 1: the patches that score over half of their view's peak."""
        shares = patches[..., -self.deep :].flatten(1, 2) @ self.focus[:, 1:] + self.focus[:, :1]
        shares = shares.view(patches.shape[:-1])
        peaks = shares.amax(-1, keepdim=True).clamp(min=_LEAST_PEAK)
        return (_SHARPNESS * (shares / peaks - 0.5)).sigmoid()
