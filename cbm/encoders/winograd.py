"""3 × 3 convolutions on small maps as matrix products, for a CPU.

There the library multiplies by the padding and repacks the weights at every step. Along one axis,
each method here is y = A ((B x) ⊙ (G w)) with fewer products than the plain sum (Winograd's minimal
filtering). Applied along both axes, the ⊙ becomes one batched product over the channels, and
autograd supplies the backward pass. In float32, results equal the library's to about 2e-5 of their
spread. In bfloat16, tiles of four would magnify the rounding, so only tiles of two are used.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.precision import Precision

_LARGEST_MAP = {"float32": 28, "bfloat16": 8}
_FEWEST_CHANNELS = 64
_FEWEST_TILES = 16
"""With fewer in a batch, the weights' transform for tiles of four costs more than it saves."""


@dataclass(frozen=True)
class _Method:
    """For n products a tile, t tiles, and an axis of length L that becomes one of length O."""

    products: int
    inputs: Tensor
    """B [n × t, L]"""
    weights: Tensor | None
    """G ⊗ G [n², 9], or None for the weights as they are."""
    outputs: Tensor
    """A [O, n × t]"""


def _tiled(length: int, stride: int, b: Array, g: Array | None, a: Array) -> _Method:
    """Repeat one tile's matrices along a zero-padded axis."""
    (made, products), reach = a.shape, b.shape[1]
    size = (length - 1) // stride + 1
    tiles, hop = -(-size // made), made * stride
    inputs = np.zeros((products, tiles, tiles * hop + reach))
    outputs = np.zeros((tiles * made, products, tiles))
    for tile in range(tiles):
        inputs[:, tile, tile * hop : tile * hop + reach] = b
        outputs[tile * made : (tile + 1) * made, :, tile] = a
    return _Method(
        products,
        torch.tensor(inputs[..., 1 : length + 1]).float().flatten(0, 1),
        None if g is None else torch.tensor(np.kron(g, g)).float(),
        torch.tensor(outputs[:size]).float().flatten(1),
    )


@cache
def _method(length: int, stride: int, tile: int) -> _Method:
    if stride > 1 or length == 1:
        return _tiled(length, stride, np.eye(3), None, np.ones((1, 3)))
    if length == 2:  # Both neighbours are padding, so Karatsuba's three products do.
        b = np.array([[0, 1, 1, 0], [0, 0, 1, 0], [0, 1, 0, 0]])
        g = np.array([[0, 1, 0], [0, -1, 1], [1, -1, 0]])
        return _tiled(length, 1, b, g, np.array([[1, 1, 0], [1, 0, 1]]))

    def evaluation(terms: int) -> Array:
        """Of a polynomial, at a few small points and at infinity."""
        points = np.array([0, 1, -1, 2, -0.5][: tile + 1])
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    return _tiled(
        length, 1, np.linalg.inv(evaluation(tile + 2)).T, evaluation(3), evaluation(tile).T
    )


class SmallMapConvolution(nn.Module):
    """Stands in for an `nn.Conv2d`, under the same parameter name and shape."""

    def __init__(self, plain: nn.Conv2d) -> None:
        super().__init__()
        self.stride = plain.stride[0]
        by_tap = plain.weight.detach().permute(2, 3, 1, 0).contiguous()
        self.weight = nn.Parameter(by_tap.permute(3, 2, 0, 1), plain.weight.requires_grad)

    @staticmethod
    def suits(module: nn.Module, shape: torch.Size, precision: Precision) -> bool:
        """Whether it can replace this module, and is quicker on an input of this shape."""
        largest: dict[object, int] = {(1, 1): _LARGEST_MAP[precision], (2, 2): 4}
        return (
            type(module) is nn.Conv2d
            and (module.kernel_size, module.padding, module.dilation) == ((3, 3), (1, 1), (1, 1))
            and (module.groups, module.bias, module.padding_mode) == (1, None, "zeros")
            and min(module.in_channels, module.out_channels) >= _FEWEST_CHANNELS
            and shape[2] == shape[3] <= largest.get(module.stride, 0)
        )

    def forward(self, maps: Tensor) -> Tensor:
        count, channels, length, _ = maps.shape
        many = count * (-(-length // 4)) ** 2 >= _FEWEST_TILES
        tile = 4 if many and not torch.is_autocast_enabled("cpu") else 2
        method = _method(length, self.stride, tile)
        n, size = method.products, len(method.outputs)
        weights = self.weight.permute(2, 3, 1, 0).reshape(9, -1)
        if method.weights is not None:
            weights = method.weights @ weights

        x = method.inputs @ maps.permute(2, 3, 0, 1).reshape(length, -1)
        x = x.view(n, -1, length, count * channels).transpose(1, 2).reshape(n, length, -1)
        x = torch.bmm(method.inputs.expand(n, -1, -1), x).view(n * n, -1, channels)
        y = torch.bmm(x, weights.view(n * n, channels, -1))
        y = torch.bmm(method.outputs.expand(n, -1, -1), y.view(n, len(method.inputs), -1))
        y = y.view(n, size, -1, count * len(self.weight)).transpose(1, 2)
        y = (method.outputs @ y.reshape(len(method.inputs), -1)).view(size, size, count, -1)
        return y.permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)
