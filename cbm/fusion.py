"""Fusions: a subject's view vectors [M, B, T, D] become one vector [M, B, D].

`present` [M, B, T] marks the real views, which come first.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from cbmtune.cbm.layers import Linear, Seed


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


FUSIONS: dict[str, Callable[[Sequence[Seed], int], nn.Module]] = {
    "mean": lambda seeds, width: Mean(),
    "lstm": Lstm,
    "attention": Attention,
    "first": lambda seeds, width: Mean(),  # The feed gives it one view.
}
