"""A saved model as one torch module, from a subject's views to its calibrated probabilities.

`forward` is what `export` traces. It has three steps: `frozen`, `encode` and `targets`. `predict`
runs the same three, but on batches, and keeps the logits before the last to try corrections on.
"""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from cbmtune.cbm.encoders.encoder import Encoders
from cbmtune.cbm.heads import Outputs
from cbmtune.cbm.interventions.bottleneck import Bottleneck, Ensemble, TargetHeads
from cbmtune.cbm.parts import Heads
from cbmtune.cbm.saved.card import Card
from cbmtune.cbm.training.inference import Logits, raw_answers
from cbmtune.cbm.training.loader import Bucket, Views

_MOST_SLOTS = 64


def view_slots(card: Card) -> int | None:
    """The most views that a graph takes, if it treats each by its place and must be unrolled."""
    if card.config.fusion == "first" or (card.config.fusion != "lstm" and card.positions == 1):
        return None
    return min(card.data.most_views, _MOST_SLOTS)


class TrainedMember(nn.Module):
    """A refit, or one fold's model in an ensemble."""

    def __init__(self, encoder: Encoders, heads: Heads) -> None:
        super().__init__()
        self.encoder, self.heads = encoder, heads


class Network(nn.Module):
    def __init__(self, card: Card, members: Sequence[TrainedMember]) -> None:
        super().__init__()
        self.card, self.each, self.members = card, members, nn.ModuleList(members)
        heads = [member.heads.upper for member in members if member.heads.upper is not None]
        self.targets = TargetHeads(heads, card.scales, card.meaning, card.calibrator)

    def frozen(self, pixels: Tensor) -> Tensor:
        """The output of the encoder's frozen part, which all members share."""
        return self.each[0].encoder.each[0].frozen(pixels)

    def encode(self, views: Views, mc_dropout: bool = False) -> list[list[Tensor]]:
        """Each member's `raw_answers` for a batch of `frozen` rows."""
        return [
            raw_answers(own.heads, views, own.encoder(views.rows, views.positions), mc_dropout)
            for own in self.each
        ]

    def ensemble(self, logits: Sequence[Logits]) -> Ensemble:
        """Each member's `logits` before `targets`, on the CPU."""
        targets = self.targets
        members = [
            Bottleneck(copy.deepcopy(head).cpu(), own, targets.schema, scale)
            for head, own, scale in zip(targets.heads, logits, targets.scales, strict=True)
        ]
        return Ensemble(members, targets.calibrator)

    def forward(
        self,
        pixels: Tensor,
        corrections: Tensor,
        variables: Tensor | None = None,
        names: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Classes [C] and concepts [K], from pixels or embeddings [V, ...], known concepts [K], and
        any clinical variables [T] and names of views [V]."""
        rows = self.frozen(pixels[:1] if self.card.config.fusion == "first" else pixels)
        outs = [
            Outputs(concepts, side if side.shape[-1] else None, classes=classes)
            for concepts, side, classes, _ in self.encode(self._batch(rows, variables, names))
        ]
        classes, concepts = self.targets(outs, corrections[None, None])
        return classes[0, 0], concepts[0, 0]

    def _batch(self, rows: Tensor, variables: Tensor | None, names: Tensor | None) -> Views:
        """One subject as a batch, in operations that can be traced for any number of views."""
        count, places = rows.shape[0], torch.arange(rows.shape[0])
        if slots := view_slots(self.card):  # A view too many is an error, and is never dropped.
            rows = rows.new_zeros(slots, *rows.shape[1:]).index_put((places,), rows)
            places = torch.arange(slots)
        present = places < count
        if names is not None:  # A look-up, so that a number which names no view is an error.
            present = torch.arange(1, len(self.card.meaning.views) + 1)[names]
        given = None if variables is None else variables[None, None]
        bucket = Bucket(present[None, None], None)
        return Views(rows, np.arange(slots or 1), None, (bucket,), None, given)
