"""The networks that encoders are made of: timm's, and a tiny one that needs no download."""

import tempfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cbmtune.cbm.pretrained import TINY, Pretrained
from cbmtune.cluster.errors import UserError
from cbmtune.cluster.storage import open_store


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


def create_backbone(pretrained: Pretrained, size: int) -> Any:
    """A network with `forward_features` and `forward_head` that ends in one vector a view."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        if pretrained.architecture == TINY:
            return Tiny()
        folder, _, name = pretrained.location.rpartition("/")
        if not folder.startswith("s3://"):
            return _from_timm(pretrained.architecture, size, pretrained.location)
        with tempfile.TemporaryDirectory() as scratch:
            open_store(folder).download(name, Path(scratch, name))
            return _from_timm(pretrained.architecture, size, str(Path(scratch, name)))


def _from_timm(architecture: str, size: int, file: str) -> nn.Module:
    import timm
    from safetensors import SafetensorError
    from safetensors.torch import load_file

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
