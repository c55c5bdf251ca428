"""The networks that encoders are made of: timm's, and a tiny one that needs no download."""

import tempfile
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cbmtune.cbm.encoders.pretrained import RADIOMICS, TINY, Pretrained
from cbmtune.cbm.encoders.timm_networks import create_network
from cbmtune.cbm.plugins import build_encoder, is_import_path, network_digest
from cbmtune.cluster.errors import UserError
from cbmtune.cluster.storage.uris import open_file


class Tiny(nn.Sequential):
    """Two convolutions with seeded random weights, behind timm's interface. For small images."""

    def __init__(self) -> None:
        def block(inputs: int, outputs: int, stride: int) -> nn.Module:
            convolution = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
            nn.init.kaiming_normal_(convolution.weight)
            return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())

        super().__init__(OrderedDict(first=block(3, 16, 1), last=block(16, 8, 2)))
        self.pretrained_cfg = {"mean": (0.3,) * 3, "std": (0.4,) * 3}
        self.feature_info = [{"module": "last"}]

    def forward_features(self, views: Tensor) -> Tensor:
        maps: Tensor = self.last(self.first(views))  # type: ignore[operator]
        return maps

    def forward_head(self, maps: Tensor) -> Tensor:
        return nn.functional.adaptive_avg_pool2d(maps, 4).flatten(1)


class Plain(nn.Module):
    """Any module from views in 0..1 to vectors, behind timm's interface."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner
        self.pretrained_cfg = {"mean": (0.0,) * 3, "std": (1.0,) * 3}
        learning = [name for name, part in inner.named_children() if list(part.parameters())]
        self.feature_info = [{"module": f"inner.{name}"} for name in learning]

    def forward_features(self, views: Tensor) -> Tensor:
        vectors: Tensor = self.inner(views)
        return vectors

    def forward_head(self, vectors: Tensor) -> Tensor:
        return vectors.flatten(1)


class Radiomics(nn.Module):
    def forward(self, views: Tensor) -> Tensor:
        from cbmtune.cbm.encoders.radiomics import radiomic_features

        greys = (255 * views.mean(1)).round().clamp(0, 255).byte().cpu().numpy()
        return views.new_tensor(np.stack([radiomic_features(grey) for grey in greys]))


@contextmanager
def weights_file(pretrained: Pretrained) -> Iterator[str]:
    """The weights as a local file; empty if there are none."""
    if not pretrained.location.startswith("s3://"):
        yield pretrained.location
        return
    store, name = open_file(pretrained.location)
    with tempfile.TemporaryDirectory() as scratch:
        store.download(name, Path(scratch, name))
        yield str(Path(scratch, name))


def create_backbone(pretrained: Pretrained, size: int) -> Any:
    """A network with `forward_features` and `forward_head` that ends in one vector a view."""
    name = pretrained.architecture
    if is_import_path(name):
        network, expected = build_encoder(name), pretrained.digest.partition("-")[2]
        if expected and network_digest(network) != expected:
            raise UserError(
                f"{name} builds another network than it did when the run began. Restore its code "
                "and weights, or start a new run. It must build the same network every time."
            )
        return Plain(network)
    with torch.random.fork_rng(devices=[]), weights_file(pretrained) as file:
        torch.default_generator.manual_seed(0)
        if name == TINY:
            return Tiny()
        if name == RADIOMICS:
            return Plain(Radiomics())
        return create_network(name, pretrained.timm_config, file, size)
