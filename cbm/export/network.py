"""A model as one torch module, from a subject's pixels to its calibrated probabilities."""

import numpy as np
import torch
from torch import Tensor, nn

from cbmtune.cbm.interventions.bottleneck import calibrated_mean
from cbmtune.cbm.saved.card import Card
from cbmtune.cbm.saved.model import Model

_MOST_SLOTS = 64


def view_slots(card: Card) -> int | None:
    """The most views that a graph takes, if it treats each by its place and must be unrolled."""
    if card.config.fusion == "first" or (card.config.fusion != "lstm" and card.positions == 1):
        return None
    return min(card.data.most_views, _MOST_SLOTS)


class Network(nn.Module):
    """It has no layer or formula of its own: it calls those that `predict` calls, in order."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.card, self.members = model.card, model.members
        self.parts = nn.ModuleList(part for m in model.members for part in (m.encoder, m.heads))

    def forward(
        self,
        pixels: Tensor,
        corrections: Tensor,
        variables: Tensor | None = None,
        names: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Classes [C] and concepts [K], from pixels or embeddings [V, ...], known concepts [K], and
        any clinical variables [T] and names of views [V]."""
        given = None if variables is None else variables[None, None]
        card, known = self.card, corrections[None, None]
        pixels = pixels[:1] if card.config.fusion == "first" else pixels
        rows = self.members[0].encoder.each[0].frozen(pixels)
        places = torch.arange(rows.shape[0])
        if slots := view_slots(card):  # A view too many is an error here, and is never dropped.
            rows = rows.new_zeros(slots, *rows.shape[1:]).index_put((places,), rows)
            places = torch.arange(slots)
        present, classes, concepts = (places < pixels.shape[0])[None, None], [], []
        if names is not None:  # A look-up, so that a number which names no view is an error.
            present = torch.arange(1, len(card.meaning.views) + 1)[names][None, None]
        for member, scale in zip(self.members, card.scales, strict=True):
            vectors = member.encoder(rows, np.arange(slots or 1))[None, None]
            out = member.heads(vectors, present, None, scale.inputs(known, card.meaning), given)
            classes.append(out.classes.softmax(-1))
            concepts.append(scale.values(out.concepts, known, card.meaning))
        answer = calibrated_mean(torch.stack(classes), card.calibrator)
        return answer[0, 0], torch.stack(concepts).mean(0)[0, 0]
