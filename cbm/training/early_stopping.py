"""Cutting the rate on a plateau, and stopping early. Both watch a split of the training part."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.layers import stream
from cbmtune.cbm.training.batches import Member

_INNER_SHARE = 0.1


def inner_split(member: Member, groups: Array) -> tuple[Member, Member]:
    """The member with the subjects that it trains on, and with a tenth of its groups to watch."""
    group_of = np.unique(groups[member.subjects], return_inverse=True)[1]
    count = group_of.max() + 1
    held = stream(member.seed, "inner").permutation(count)[group_of] < max(1, _INNER_SHARE * count)
    return replace(member, subjects=member.subjects[~held]), replace(
        member, subjects=member.subjects[held]
    )


class EarlyStopping:
    """Its state is [M, 4]: the lowest loss, epochs since then, epochs since a cut, and cuts."""

    def __init__(self, members: int, plateau: int, patience: int) -> None:
        self.plateau, self.patience = plateau or torch.inf, patience or torch.inf
        self.state = torch.tensor([[torch.inf, 0, 0, 0]] * members)

    def factors(self) -> Sequence[float]:
        """What each member's rate is multiplied by; 0 once it has stopped."""
        return [0.1**cuts * (stale < self.patience) for _, stale, _, cuts in self.state.tolist()]

    def note(self, losses: Tensor) -> None:
        lowest, stale, waited, cuts = self.state.unbind(1)
        better = (losses < lowest) & (stale < self.patience)
        stale, waited = (torch.where(better, 0, epochs + 1) for epochs in (stale, waited))
        cut = waited >= self.plateau
        lowest = torch.where(better, losses, lowest)
        self.state.copy_(torch.stack([lowest, stale, waited * ~cut, cuts + cut], 1))
