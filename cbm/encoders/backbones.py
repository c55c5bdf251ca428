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
from cbmtune.cbm.plugins import is_import_path, load_plugin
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
    with torch.random.fork_rng(devices=[]), weights_file(pretrained) as file:
        torch.manual_seed(0)
        if name == TINY:
            return Tiny()
        if name == RADIOMICS:
            return Plain(Radiomics())
        return Plain(load_plugin(name)()) if is_import_path(name) else _from_timm(name, size, file)


def _from_timm(architecture: str, size: int, file: str) -> nn.Module:
    import timm
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    if not timm.is_model(architecture):  # timm would also take a name that it has to fetch.
        raise UserError(f"encoder: timm {timm.__version__} has no '{architecture}'. Upgrade timm.")
    options: dict[str, Any] = {"num_classes": 0}
    source = timm.models.get_pretrained_cfg(architecture)
    if source is not None and source.fixed_input_size:
        options["img_size"] = size
    if not file:
        return timm.create_model(architecture, **options)
    try:
        weights = load_file(file)
        with torch.random.fork_rng(devices=[]):
            overlay = {"state_dict": dict(weights), "custom_load": False}
            network = timm.create_model(
                architecture, True, pretrained_cfg_overlay=overlay, **options
            )
        # timm renames some weights as it loads them, and only logs those that it does not find.
        if unnamed := dict(network.named_parameters()).keys() - weights.keys():
            for name, start in timm.create_model(architecture, **options).named_parameters():
                if name in unnamed and start.std() > 0 and start.equal(network.get_parameter(name)):
                    raise RuntimeError(f"{name} is missing")
    except (RuntimeError, SafetensorError) as error:
        cause = " ".join(str(error).split())[:200]
        raise UserError(f"encoder: the weights do not fit {architecture}: {cause}") from error
    return network
