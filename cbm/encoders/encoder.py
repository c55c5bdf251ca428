"""An encoder: pixels to one row a view, split into a frozen and a trained part.

The frozen part's output can be computed once and cached. With `finetune: none` that is the whole
network, with `last` everything before the last block, and with `all` nothing. A row is the
network's own vector. With `depths` it also has the pooled patches that `patches.py` describes.
"""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from cbmtune.cbm.config import Config
from cbmtune.cbm.encoders.augment import AUGMENTATIONS
from cbmtune.cbm.encoders.backbones import create_backbone
from cbmtune.cbm.encoders.patches import Layout, Patches
from cbmtune.cbm.encoders.pretrained import Pretrained
from cbmtune.cbm.encoders.winograd import SmallMapConvolution
from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.precision import Precision
from cbmtune.cluster.errors import UserError
from cbmtune.datasets.images.steps import Preparation


class _ReachedError(Exception):
    """Ends a forward pass at the last block."""


class Encoder(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, config: Config, pretrained: Pretrained, precision: Precision) -> None:
        super().__init__()
        self.finetune, self.augment, self.precision = config.finetune, config.augment, precision
        self.batchnorm, self.size = config.batchnorm, config.size
        self.mirror, self.looks = config.mirror, 1 + config.silhouette
        self.network = create_backbone(pretrained, config.size).eval()
        self.network.to(memory_format=torch.channels_last)
        for name in ("mean", "std"):
            self.register_buffer(
                name, torch.tensor(self.network.pretrained_cfg[name])[:, None, None]
            )
        self.network.requires_grad_(config.finetune == "all")
        if config.finetune != "none" and not list(self.network.parameters()):
            raise UserError(f"finetune: {config.encoder} has nothing to train. Use none.")
        blank = torch.zeros(1, 3, config.size, config.size)
        try:
            with torch.no_grad():
                self.width: int = self._whole(blank).shape[1] * self.looks
        except (RuntimeError, AssertionError) as error:
            raise UserError(
                f"size: {config.encoder} cannot take {config.size} px ({error}). Try its own size."
            ) from error
        self.patches = Patches(self.network, config, blank) if config.pools_patches else None
        self.layout = self.patches.layout if self.patches else Layout(self.width)
        self.width = self.layout.width
        self.tail = self._find_tail(blank) if config.finetune == "last" else []
        for module in self.tail:
            module.requires_grad_(True)

    def place(self, device: torch.device) -> Self:
        """Move to a device, with the convolutions that are quickest there."""
        if device.type != "cpu" or (self.precision == "bfloat16" and self.finetune != "all"):
            return self.to(device)
        suited: dict[nn.Module, bool] = {}

        def note(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            suits = SmallMapConvolution.suits(module, inputs[0].shape, self.precision)
            suited[module] = suits and suited.get(module, module not in self.tail)

        plain = {n: m for n, m in self.network.named_modules() if isinstance(m, nn.Conv2d)}
        with ExitStack() as hooks, torch.no_grad():
            for module in plain.values():
                hooks.enter_context(module.register_forward_pre_hook(note))
            self._whole(torch.zeros(1, 3, self.size, self.size))
        for name, module in plain.items():
            if suited.get(module):
                self.network.set_submodule(name, SmallMapConvolution(module))
        return self

    def frozen(self, pixels: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """What `forward` reads, from `Dataset.pixels`. A generator turns augmentation on."""
        if self.finetune == "all":
            return pixels
        with torch.no_grad():
            if not self.tail:
                return self.whole(pixels, generator)
            with self._autocast():
                rows = self._before(self.tail[0], self._normalise(pixels, generator)).float()
        return rows.reshape(-1, self.looks, *rows.shape[1:])

    def forward(self, rows: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """The trained part: from `frozen`'s output to [V, width]."""
        if self.finetune == "none":
            return rows
        if self.finetune == "all":
            mirror = self.mirror and not self.network.training
            return self._vectors(self._normalise(rows, generator), mirror)
        rows = rows.flatten(0, 1)
        if rows.ndim == 4:
            rows = rows.contiguous(memory_format=torch.channels_last)
        with self._autocast():
            return self._through(self.tail, rows).float().reshape(-1, self.width)

    def whole(self, pixels: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """Both parts in one pass that gradients can go through, from pixels to [V, width]."""
        views = self._normalise(pixels, generator)
        if self.patches is None:
            return self._vectors(views, self.mirror)
        with self._autocast():
            rows: Tensor = self.patches(self.network, views, pixels[..., 3:])
        return rows

    def train(self, mode: bool = True) -> Self:
        """Only the trained part ever leaves evaluation mode."""
        super().train(False)
        for part in [self.network] if self.finetune == "all" else self.tail:
            for module in part.modules():
                frozen = self.batchnorm == "frozen" and hasattr(module, "running_mean")
                module.training = mode and not frozen
        return self

    def trained_state(self) -> dict[str, Tensor]:
        """The parameters and statistics that training changes."""
        parts = [self.network] if self.finetune == "all" else self.tail
        names = tuple(f"{n}." for n, module in self.named_modules() if module in parts)
        return {name: value for name, value in self.state_dict().items() if name.startswith(names)}

    def _autocast(self) -> AbstractContextManager[Any]:
        if self.precision == "float32":
            return nullcontext()
        return torch.autocast(self.mean.device.type, torch.bfloat16)

    def _normalise(self, pixels: Tensor, generator: torch.Generator | None) -> Tensor:
        """[V × looks, 3, S, S]: each view, followed by any silhouette."""
        channels = pixels.permute(0, 3, 1, 2)
        views = channels[:, :3] / 255
        if self.looks > 1:
            shapes = channels[:, 3:].float()
            views = torch.stack([views, shapes.expand_as(views)], 1).flatten(0, 1)
        if generator is not None and self.augment != "none":
            views = AUGMENTATIONS[self.augment](views, generator)
        return views.sub_(self.mean).div_(self.std).contiguous(memory_format=torch.channels_last)

    def _vectors(self, views: Tensor, mirror: bool) -> Tensor:
        with self._autocast():
            vectors = self._whole(views).float()
            if mirror:
                vectors = (vectors + self._whole(views.flip(-1))) / 2
        return vectors.reshape(-1, self.width)

    def _whole(self, views: Tensor) -> Tensor:
        return self._through([], self.network.forward_features(views))

    def _through(self, modules: list[nn.Module], x: Tensor) -> Tensor:
        for module in modules:
            x = module(x)
        vectors: Tensor = self.network.forward_head(x)
        return vectors

    def _before(self, block: nn.Module, views: Tensor) -> Tensor:
        reached: list[Tensor] = []

        def stop(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            reached.append(inputs[0])
            if not torch.compiler.is_exporting():  # An export must run on, and drops the rest.
                raise _ReachedError

        with block.register_forward_pre_hook(stop), suppress(_ReachedError):
            self.network.forward_features(views)
        return reached[0]

    def _later_modules(self, path: str) -> Iterator[nn.Module]:
        """A module, then its later siblings, then those of each of its ancestors."""
        yield self.network.get_submodule(path)
        while path:
            path, _, name = path.rpartition(".")
            children = dict(self.network.get_submodule(path).named_children())
            yield from list(children.values())[list(children).index(name) + 1 :]

    @torch.no_grad()
    def _find_tail(self, blank: Tensor) -> list[nn.Module]:
        """The last block and what follows it, checked to give what the whole network gives."""
        probe = torch.linspace(-1, 1, blank.numel()).view_as(blank)
        with suppress(RuntimeError, TypeError, AttributeError, LookupError, ValueError):
            later = list(self._later_modules(self.network.feature_info[-1]["module"]))
            ran: list[nn.Module] = []
            with ExitStack() as hooks:
                for module in later:
                    hooks.enter_context(
                        module.register_forward_pre_hook(lambda m, _: ran.append(m))
                    )
                maps = self.network.forward_features(probe)
            expected = self._through([], maps)
            tail = ran[ran.index(later[0]) :]
            learns = any(True for _ in tail[0].parameters())
            if learns and self._through(tail, self._before(tail[0], probe)).allclose(expected):
                return tail
        raise UserError(
            "finetune: this encoder has no last block that can be trained apart. Use none or all."
        )


class Precomputed(Encoder):
    """Stands in for the encoder that made a data set's embeddings, and passes them on."""

    def __init__(self, width: int) -> None:
        nn.Module.__init__(self)
        self.finetune, self.tail, self.width, self.layout = "none", [], width, Layout(width)
        self.register_buffer("mean", torch.zeros(1))  # Callers ask it for the device.

    def place(self, device: torch.device) -> Self:
        return self.to(device)

    def frozen(self, pixels: Tensor, generator: torch.Generator | None = None) -> Tensor:
        return pixels


def create_encoder(
    config: Config, pretrained: Pretrained, precision: Precision, preparation: Preparation
) -> Encoder:
    """The encoder for views that were prepared in this way."""
    if preparation.embedding:
        return Precomputed(preparation.embedding.width)
    return Encoder(config, pretrained, precision)


class Encoders(nn.Module):
    """Copies of an encoder: one for each position of a view, in each of a model's branches."""

    def __init__(self, start: Encoder, positions: int = 1, branches: int = 1) -> None:
        super().__init__()
        self.each = [copy.deepcopy(start) for _ in range(positions * branches)]
        self.copies = nn.ModuleList(self.each)
        self.positions, self.width = positions, start.width * branches
        self.layout = start.layout

    def forward(
        self, rows: Tensor, positions: Array, generator: torch.Generator | None = None
    ) -> Tensor:
        """From the frozen part's output, sorted by position, to [V, width × branches]."""
        sizes = np.bincount(positions.clip(0, self.positions - 1)).tolist()
        parts = [rows] if self.positions == 1 else rows.split(sizes)
        branches = [
            torch.cat([self.each[first + at](part, generator) for at, part in enumerate(parts)])
            for first in range(0, len(self.each), self.positions)
        ]
        return torch.cat(branches, 1)

    def trained_state(self) -> dict[str, Tensor]:
        return {
            f"copies.{number}.{name}": value
            for number, encoder in enumerate(self.each)
            for name, value in encoder.trained_state().items()
        }
