"""The closed-form model's target head, which tells a concept that was set from a predicted one."""

import torch
from torch import Tensor

from cbmtune.cbm.heads import HeadSpec, TargetHead
from cbmtune.cbm.registry import SET_LOGIT


def terms(logits: Tensor, continuous: Tensor | None) -> list[Tensor]:
    """What the head reads of each concept: its value, and three terms that vanish once it is set.

    Those are its probability, its logit and 1, each times a gate that falls smoothly from 1 to 0 as
    the logit nears that of a set concept. A continuous concept has only its value.
    """
    values, gates = logits.sigmoid(), (-((2 * logits / SET_LOGIT) ** 4)).exp()
    if continuous is not None:
        values, gates = torch.where(continuous, logits, values), gates * ~continuous
    return [values, gates * values, gates * logits, gates]


class GatedTarget(TargetHead):
    """A sum of one term for each concept. With all of them set, it is linear in their values."""

    def __init__(self, plan: HeadSpec) -> None:
        super().__init__(plan, 4 * plan.concepts)

    def scores(self, values: Tensor, side: Tensor | None) -> Tensor:
        return super().scores(torch.cat(terms(values, self.continuous), -1), side)
