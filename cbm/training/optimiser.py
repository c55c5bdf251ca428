"""Fused Adam or SGD for a stack whose members differ in rate, penalty and number of steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

_ADAM: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False}
_SGD: dict[str, Any] = {"momentum": 0.9, "dampening": 0.0, "nesterov": False}


@dataclass(frozen=True)
class ParamGroup:
    """How a member is updated during one epoch."""

    rate: float
    weight_decay: float
    steps_done: int
    steps: int


@dataclass(frozen=True)
class _Run:
    """Neighbouring members of one pace, which a single kernel call updates."""

    pace: ParamGroup
    rows: slice
    parameters: list[Tensor]
    means: list[Tensor]
    squares: list[Tensor]
    counts: list[Tensor]


class Optimiser:
    """For parameters [M, ...]; given a single pace, for parameters of any shape."""

    def __init__(self, parameters: Sequence[Tensor], kind: str = "adam") -> None:
        self.parameters = list(parameters)
        self.means = [torch.zeros_like(p) for p in self.parameters]
        self.squares = [torch.zeros_like(p) for p in self.parameters if kind == "adam"]
        self.runs: list[_Run] = []

    def begin(self, paces: Sequence[ParamGroup], step: int) -> None:
        """Take each member's pace for an epoch that continues at `step`."""
        self.runs, start = [], 0
        for pace, members in groupby(paces):
            stop = start + len(list(members))
            rows = slice(start, stop) if len(paces) > 1 else slice(None)
            parameters, means, squares = (
                [_as_stored(tensor.detach())[rows] for tensor in tensors]
                for tensors in (self.parameters, self.means, self.squares)
            )
            done = float(pace.steps_done + step)
            counts = [torch.full((), done, device=square.device) for square in squares]
            self.runs.append(_Run(pace, rows, parameters, means, squares, counts))
            start = stop

    def step(self, step: int) -> None:
        """Apply and clear the gradients, for the members whose epoch has this step."""
        whole = [
            _as_stored(torch.zeros_like(p) if p.grad is None else p.grad) for p in self.parameters
        ]
        for run in self.runs:
            if step >= run.pace.steps:
                continue
            gradients = whole if len(self.runs) == 1 else [each[run.rows] for each in whole]
            pace: dict[str, Any] = {"lr": run.pace.rate, "weight_decay": run.pace.weight_decay}
            pace |= {"fused": True, "maximize": False}
            if run.squares:
                adam(
                    run.parameters,
                    gradients,
                    run.means,
                    run.squares,
                    [],
                    run.counts,
                    **pace,
                    **_ADAM,
                )
            else:
                sgd(run.parameters, gradients, list(run.means), **pace, **_SGD)
        for parameter in self.parameters:
            parameter.grad = None


def _as_stored(tensor: Tensor) -> Tensor:
    """A dense tensor as it lies in memory. The fused kernel would copy any other."""
    return tensor if tensor.is_contiguous() else tensor.as_strided((tensor.numel(),), (1,))
