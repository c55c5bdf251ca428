"""Fusions: a subject's view vectors [M, B, T, D] become one vector [M, B, D].

`present` [M, B, T] marks the real views, which come first. For `ByName` it holds their names.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from cbmtune.cbm.layers import Linear, Seed

_MOMENTUM = 0.1


class Mean(nn.Module):
    def forward(self, views: Tensor, present: Tensor) -> Tensor:
        if views.shape[2] == 1:
            return views[:, :, 0]
        return (views * present[..., None]).sum(2) / present.sum(2, keepdim=True)


class Lstm(nn.Module):
    """One layer of the views' width, read at the last real view."""

    def __init__(self, seeds: Sequence[Seed], width: int) -> None:
        super().__init__()
        self.from_view = Linear(seeds, "lstm.view", width, 4 * width)
        self.from_state = Linear(seeds, "lstm.state", width, 4 * width)

    def forward(self, views: Tensor, present: Tensor) -> Tensor:
        steps = self.from_view(views.flatten(1, 2)).unflatten(1, views.shape[1:3]).unbind(2)
        state = cell = views.new_zeros(())
        for t, step in enumerate(steps):
            gates = step + (self.from_state(state) if t else self.from_state.bias)
            admit, keep, candidate, emit = gates.chunk(4, -1)
            cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
            state = torch.where(present[:, :, t, None], emit.sigmoid() * cell.tanh(), state)
        return state


class Attention(nn.Module):
    """A mean in which the views weigh by a learnt score (Ilse et al. 2018)."""

    def __init__(self, seeds: Sequence[Seed], width: int) -> None:
        super().__init__()
        self.hidden = Linear(seeds, "attention.hidden", width, 64)
        self.score = Linear(seeds, "attention.score", 64, 1)

    def forward(self, views: Tensor, present: Tensor) -> Tensor:
        scores = self.score(self.hidden(views.flatten(1, 2)).tanh()).view_as(present)
        weights: Tensor = scores.masked_fill(~present, -torch.inf).softmax(-1)
        return (views * weights[..., None]).sum(2)


class Max(nn.Module):
    """Each feature's largest value, so that a finding in one view is not diluted by the others."""

    def forward(self, views: Tensor, present: Tensor) -> Tensor:
        return views.masked_fill(~present[..., None], -torch.inf).amax(2)


class ByName(nn.Module):
    """The mean of each of N names' views, side by side: [M, B, N × D].

    Each is centred on that name's usual vector in training, so a missing one can count as 0.
    `present` is a view's place among the names, counted from 1, and 0 where there is no view.
    """

    usual: Tensor

    def __init__(self, members: int, names: int, width: int) -> None:
        super().__init__()
        self.register_buffer("usual", torch.zeros(members, 1, names, width))

    def forward(self, views: Tensor, present: Tensor) -> Tensor:
        names = torch.arange(1, self.usual.shape[2] + 1, device=views.device)
        chosen = (present[:, :, None] == names[:, None]).to(views.dtype)
        counts = chosen.sum(-1, keepdim=True)
        means, found = chosen @ views / counts.clamp(min=1), counts > 0
        centred = (means - self.usual) * found
        if self.training and views.requires_grad:  # A fine-tuned encoder's vectors keep moving.
            subjects = found.sum(1, keepdim=True).clamp(min=1)
            self.usual += _MOMENTUM * centred.detach().sum(1, keepdim=True) / subjects
        return centred.flatten(2)


FUSIONS: dict[str, Callable[[Sequence[Seed], int], nn.Module]] = {
    "mean": lambda seeds, width: Mean(),
    "max": lambda seeds, width: Max(),
    "lstm": Lstm,
    "attention": Attention,
    "first": lambda seeds, width: Mean(),  # The feed gives it one view.
}
