"""Running heads over many subjects, for a stack and for a saved model alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.layers import stream
from cbmtune.cbm.parts import Heads
from cbmtune.cbm.training.loader import FeatureLoader, Views

_MC_PASSES, _MC_DROPOUT_RATE = 20, 0.2


@dataclass(frozen=True)
class Logits:
    """One member's raw answers for n subjects. What it does not have is [n, 0]."""

    concepts: Array
    side: Array
    classes: Array
    dropped: Array
    """[n, K] concept probabilities, averaged over the passes of MC dropout."""

    @classmethod
    def joined(cls, parts: Sequence["Logits"]) -> "Logits":
        return cls(*map(np.concatenate, zip(*(vars(p).values() for p in parts), strict=True)))

    def of(self, subjects: Array | slice) -> "Logits":
        return Logits(*(values[subjects] for values in vars(self).values()))

    @property
    def finite(self) -> bool:
        return all(np.isfinite(values).all() for values in vars(self).values())


def raw_answers(heads: Heads, views: Views, vectors: Tensor, mc_dropout: bool) -> list[Tensor]:
    """The fields of `Logits` [M, B, ...] for one batch, from its views' vectors."""
    out, dropped = views.through(heads, vectors), None
    if mc_dropout and heads.lower is not None:
        kept = stream((), "doubt").random((_MC_PASSES, heads.lower.width)) >= _MC_DROPOUT_RATE
        masks = out.concepts.new_tensor(kept / (1 - _MC_DROPOUT_RATE))
        passes = (
            views.through(heads, vectors, m.expand(*out.concepts.shape[:2], -1)) for m in masks
        )
        dropped = torch.stack([each.concepts.sigmoid() for each in passes]).mean(0)
    answers = out.concepts, out.side, out.classes, dropped
    return [out.concepts[..., :0] if each is None else each for each in answers]


@torch.no_grad()
def infer(
    heads: Heads,
    encode: Callable[[Views], Tensor],
    feed: FeatureLoader,
    subjects: Sequence[Array],
    copies: Array,
    at_once: int,
    mc_dropout: bool = False,
) -> list[Logits]:
    """Each member's answers for its own subjects. `mc_dropout` asks for the passes with dropout."""
    heads.eval()
    table = np.full((len(subjects), max(map(len, subjects))), -1)
    for row, own in zip(table, subjects, strict=True):
        row[: len(own)] = own
    parts = (table[:, start : start + at_once] for start in range(0, table.shape[1], at_once))
    batches = (feed.gather(part, copies) for part in parts)
    found = [raw_answers(heads, views, encode(views), mc_dropout) for views in batches]
    whole = [torch.cat(each, 1).cpu().numpy() for each in zip(*found, strict=True)]
    return [Logits(*(each[i, : len(own)] for each in whole)) for i, own in enumerate(subjects)]
