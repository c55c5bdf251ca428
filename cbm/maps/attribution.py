"""Maps of where in a subject's views a model sees each concept.

A patch's score is the gradient of the concept's logit times the patch's feature vector, less the
vector that a blank view has there. Without that, borders and position embeddings would light up in
every image. A user's own encoder may move pixels about in ways that its layers do not show, so its
maps come from occlusion.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cbmtune.cbm.config import Config
from cbmtune.cbm.encoders.backbones import Plain
from cbmtune.cbm.encoders.encoder import Encoder, Encoders
from cbmtune.cbm.encoders.patches import as_patches
from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.parts import Heads
from cbmtune.cbm.saved.card import Card
from cbmtune.cbm.saved.model import Model
from cbmtune.cbm.saved.subject_views import NamedViews, SubjectViews, unpacked
from cbmtune.cluster.errors import UserError

SIZE = 64
"""The side of a map."""
_OCCLUSION_GRID = 8

ReadOut = Callable[[Tensor], Tensor]
"""From view vectors [B, V, D] to concept logits [B, K]."""
Method = Callable[[Encoders, ReadOut, Tensor], Tensor]


def require_maps(card: Card) -> None:
    if card.embeddings:
        raise UserError("A map shows places in an image, and this model reads only embeddings.")
    if not card.config.kind.competes:
        raise UserError(f"{card.config.model} predicts no concepts from images, so it has no maps.")


def uses_occlusion(model: Model) -> bool:
    """Whether its maps take 65 passes through the encoder, because that is the user's own."""
    return isinstance(model.members[0].encoder.each[0].network, Plain)


def concept_maps(model: Model, views: SubjectViews, columns: Sequence[int] | None = None) -> Array:
    """[V, K, SIZE, SIZE] for one subject's views [V, S, S, 3 or 4] and each concept column.

    A map covers its whole square view, before any zoom. It is above 0 where a place argues for the
    concept more than the view's average place does, and 0 where the model does not look.
    `columns` asks for some columns only, which is quicker where there are many.
    """
    require_maps(model.card)
    config, first = model.card.config, model.members[0].encoder.each[0]
    pixels, names = unpacked(model.card, views)
    read = torch.tensor(pixels, device=first.mean.device)
    present = torch.tensor([True] * len(read) if names is None else names + 1, device=read.device)
    groups: dict[Encoders, list[Heads]] = {}
    for member in model.members:  # Frozen members share an encoder, which then runs only once.
        groups.setdefault(member.encoder, []).append(member.heads)
    wanted = list(range(len(model.card.meaning.columns)) if columns is None else columns)
    methods = [_by_occlusion] if uses_occlusion(model) else _methods(first, read[:1], config)
    found = [
        [
            method(own, partial(_logits, heads, wanted, present), read)
            for own, heads in groups.items()
        ]
        for method in methods
    ]
    scores = _summed([torch.stack(each).mean(0).cpu() for each in found])
    scores -= scores.mean((-2, -1), keepdim=True)

    # The picture was zoomed, and any silhouette was not.
    rim = round(SIZE * (1 - 1 / config.zoom) / 2)
    maps = functional.pad(_resized(scores[:, 0], SIZE - 2 * rim), [rim] * 4)
    if config.silhouette:
        maps += _resized(scores[:, 1], SIZE)
    unread = len(views.values if isinstance(views, NamedViews) else views) - len(read)
    return np.pad(maps.numpy(), [(0, unread), (0, 0), (0, 0), (0, 0)])


def _methods(encoder: Encoder, pixels: Tensor, config: Config) -> list[Method]:
    """One for the pooled patches, and one for the encoder's own vector, where the heads read it."""
    methods: list[Method] = []
    if encoder.patches and encoder.patches.layers and config.pooling != "own":
        methods.append(partial(_by_gradient, "patches.tap", slice(None)))
        if config.pooling in ("focus", "mask"):
            return methods
    if layer := _patch_layer(encoder, pixels):
        own = encoder.layout.columns("own") if encoder.patches else slice(None)
        methods.append(partial(_by_gradient, layer, own))
    return methods or [_by_occlusion]


def _summed(scores: Sequence[Tensor]) -> Tensor:
    """Scores of patches [V, looks, K, side, side], each spread over the finest of their grids."""
    side = max(each.shape[-1] for each in scores)
    spread = [_resized(each.flatten(0, 1), side) * (each.shape[-1] / side) ** 2 for each in scores]
    return torch.unflatten(torch.stack(spread).sum(0), 0, scores[0].shape[:2])


def _resized(maps: Tensor, side: int) -> Tensor:
    return functional.interpolate(maps, (side, side), mode="bilinear", antialias=True)


def _copies(encoders: Encoders, view: int) -> list[Encoder]:
    """Those that read a subject's view of this number, one for each branch."""
    return encoders.each[min(view, encoders.positions - 1) :: encoders.positions]


def _encode(encoders: Encoders, view: int, pixels: Tensor) -> Tensor:
    return torch.cat([copy.whole(pixels) for copy in _copies(encoders, view)], 1)


def _vectors(encoders: Encoders, pixels: Tensor) -> Tensor:
    """[V, D] for a subject's views."""
    return torch.cat([_encode(encoders, *view) for view in enumerate(pixels[:, None])])


def _blank(pixels: Tensor) -> Tensor:
    """Each view in its median colour, with no silhouette."""
    colours = pixels.flatten(1, 2).median(1).values
    colours[:, 3:] = 0
    return colours[:, None, None].expand_as(pixels)


def _logits(
    members: Sequence[Heads], columns: list[int], present: Tensor, vectors: Tensor
) -> Tensor:
    """[B, K] the members' mean concept logits, from view vectors [B, V, D]."""
    present = present.expand(1, *vectors.shape[:2])
    each = [heads.concepts(vectors[None], present).concepts for heads in members]
    return torch.cat(each).mean(0)[:, columns]


@torch.enable_grad()
def _patch_layer(encoder: Encoder, pixels: Tensor) -> str | None:
    """The name of the last layer whose patches have an effect on the encoder's vector.

    In a transformer that reads its class token, that lies before the last attention.
    """
    outputs: list[tuple[str, Tensor]] = []

    def note(name: str, output: object) -> None:
        if isinstance(output, Tensor) and len(output) == encoder.looks and output.requires_grad:
            outputs.append((name, output))

    with ExitStack() as hooks:
        for name, module in encoder.network.named_modules(prefix="network"):
            # These pass on attention weights too, which are square and are no picture.
            if not isinstance(module, nn.Dropout | nn.Identity | nn.Softmax):
                hooks.enter_context(module.register_forward_hook(_hook(partial(note, name))))
        vector = encoder.whole(pixels.float().requires_grad_())[:, encoder.layout.columns("own")]
    names = [name for name, _ in outputs]
    probe = torch.linspace(-1, 2, vector.numel(), device=vector.device).view_as(vector)
    for name, output in reversed(outputs):
        runs_once = names.count(name) == 1 + encoder.mirror
        if runs_once and as_patches(output) is not None:
            (gradient,) = torch.autograd.grad(vector, output, probe, True, materialize_grads=True)
            if (patches := as_patches(gradient)) is not None and patches.any():
                return name
    return None


def _hook(function: Callable[[Tensor], Tensor | None]) -> Callable[..., Tensor | None]:
    return lambda module, inputs, output: function(output)


@torch.enable_grad()
def _by_gradient(
    layer: str, through: slice, encoders: Encoders, logits: ReadOut, pixels: Tensor
) -> Tensor:
    """[V, looks, K, side, side], where the second look is at the silhouette.

    The gradient goes `through` those columns of the encoder's rows.
    """
    outputs: list[Tensor] = []

    def keep(output: Tensor) -> Tensor:
        outputs.append(output.detach().requires_grad_())
        return outputs[-1].clone()  # The next layer may work in place.

    with ExitStack() as hooks:
        for copy in encoders.each:
            module: nn.Module = copy.get_submodule(layer)
            hooks.enter_context(module.register_forward_hook(_hook(keep)))
        with torch.no_grad():
            _vectors(encoders, _blank(pixels))
        blank = torch.cat(outputs).detach().float()
        outputs.clear()
        rows = _vectors(encoders, pixels)
    vectors = rows.detach().clone()
    vectors[:, through] = rows[:, through]
    changes, columns = torch.cat(outputs).detach() - blank, []
    for logit in logits(vectors[None])[0]:
        gradients = torch.autograd.grad(logit, outputs, retain_graph=True, materialize_grads=True)
        patches = as_patches(torch.cat(gradients) * changes)
        assert patches is not None
        columns.append(patches.sum(-1))
    first = encoders.each[0]
    passes = torch.stack(columns, 1).unflatten(0, (len(pixels), -1, 1 + first.mirror, first.looks))
    scores: Tensor = passes.sum(1)  # Over the branches
    return scores[:, 0] + scores[:, 1].flip(-1) if first.mirror else scores[:, 0]


@torch.no_grad()
def _by_occlusion(encoders: Encoders, logits: ReadOut, pixels: Tensor) -> Tensor:
    """As `_by_gradient`: how far each logit falls when a square of the view is made blank."""
    vectors = _vectors(encoders, pixels)
    grid, size = _OCCLUSION_GRID, pixels.shape[1]
    cells = (torch.arange(size, device=pixels.device) + 0.5) * grid / size
    bands = (cells - torch.arange(grid, device=pixels.device)[:, None] - 0.5).abs() < 1
    channels = torch.arange(pixels.shape[-1], device=pixels.device)
    falls = []
    for at, (view, blank) in enumerate(zip(pixels, _blank(pixels), strict=True)):
        for look in [channels < 3, channels == 3][: encoders.each[0].looks]:
            for rows in bands:
                hidden = (rows[:, None] & bands[:, None])[..., None] & look
                changed = vectors.repeat(grid, 1, 1)
                changed[:, at] = _encode(encoders, at, torch.where(hidden, blank, view))
                falls.append(logits(vectors[None]) - logits(changed))
    return torch.unflatten(torch.stack(falls), 0, (len(pixels), -1, grid)).movedim(-1, 2)
