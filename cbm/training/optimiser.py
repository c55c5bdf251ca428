"""Adam or SGD for a stack whose members differ in rate, weight decay and number of steps.

What changes between epochs is held in tensors on the device, so a step can be a CUDA graph.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from cbmtune.cbm.devices import send

_MOMENTUM, _BETA2, _EPSILON = 0.9, 0.999, 1e-8
_ADAM: dict[str, Any] = {"beta1": _MOMENTUM, "beta2": _BETA2, "eps": _EPSILON, "amsgrad": False}
_SGD: dict[str, Any] = {"momentum": _MOMENTUM, "dampening": 0.0, "nesterov": False}


@dataclass(frozen=True)
class ParamGroup:
    """How a member is updated during one epoch."""

    rate: float
    weight_decay: float
    steps_done: int
    """In earlier epochs."""
    steps: int
    """In this epoch."""


class Optimiser(ABC):
    """For parameters [M, ...]; with one member, for parameters of any shape."""

    def __init__(self, parameters: Sequence[Tensor], members: int, kind: str) -> None:
        self.parameters, self.device = list(parameters), parameters[0].device
        self.means = [torch.zeros_like(p) for p in self.parameters]
        self.squares = [torch.zeros_like(p) for p in self.parameters if kind == "adam"]
        self.table = torch.zeros(4, members, device=self.device)
        self.rates, self.decays, self.done, self.until = self.table

    def begin(self, groups: Sequence[ParamGroup], step: int) -> None:
        """Take each member's settings for an epoch that continues at `step`."""
        rate, decay, done, steps = np.array([astuple(group) for group in groups], np.float32).T
        self.table.copy_(send(np.stack([rate, decay, done + step, done + steps]), self.device))

    @torch.no_grad()
    def step(self, step: int) -> None:
        """Apply and clear the gradients, for the members whose epoch has this step."""
        self._apply(
            [torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters], step
        )
        for parameter in self.parameters:
            parameter.grad = None

    @abstractmethod
    def _apply(self, gradients: list[Tensor], step: int) -> None: ...


def create_optimiser(parameters: Sequence[Tensor], members: int, kind: str = "adam") -> Optimiser:
    """A CPU is bound by passes over memory, and a GPU by the number of kernels."""
    fused = members == 1 or parameters[0].device.type == "cpu"
    return (FusedOptimiser if fused else BroadcastOptimiser)(parameters, members, kind)


class FusedOptimiser(Optimiser):
    """One call of torch's fused kernel for each run of neighbours with equal settings."""

    def __init__(self, parameters: Sequence[Tensor], members: int, kind: str) -> None:
        super().__init__(parameters, members, kind)
        self.counts = torch.zeros(members, len(self.squares), device=self.device)
        self.runs: list[tuple[ParamGroup, slice, dict[str, Any]]] = []

    def begin(self, groups: Sequence[ParamGroup], step: int) -> None:
        super().begin(groups, step)
        self.counts.copy_(self.done[:, None])
        self.runs, start = [], 0
        for group, members in groupby(groups):
            stop = start + len(list(members))
            rows = slice(start, stop) if len(groups) > 1 else slice(None)
            parameters, means, squares = (
                [_as_stored(tensor.detach())[rows] for tensor in tensors]
                for tensors in (self.parameters, self.means, self.squares)
            )
            arguments: dict[str, Any] = {"params": parameters, "weight_decay": group.weight_decay}
            arguments["lr"] = self.rates[start] if self.device.type == "cuda" else group.rate
            if squares:
                arguments |= {"exp_avgs": means, "exp_avg_sqs": squares, "max_exp_avg_sqs": []}
                arguments |= {"state_steps": list(self.counts[start]), **_ADAM}
            else:
                arguments |= {"momentum_buffer_list": means, **_SGD}
            self.runs.append((group, rows, arguments))
            start = stop

    def _apply(self, gradients: list[Tensor], step: int) -> None:
        whole = list(map(_as_stored, gradients))
        for group, rows, arguments in self.runs:
            if step < group.steps:
                own = whole if len(self.runs) == 1 else [each[rows] for each in whole]
                if self.squares:
                    adam(grads=own, fused=True, maximize=False, **arguments)
                else:
                    sgd(d_p_list=own, fused=True, maximize=False, **arguments)


class BroadcastOptimiser(Optimiser):
    """The same update for all members at once, in a number of kernels that does not grow."""

    def _apply(self, gradients: list[Tensor], step: int) -> None:
        active = (self.done < self.until).float()
        self.done += active
        size, count = -self.rates * active, self.done.clamp(min=1)
        if self.squares:
            size = size / (1 - _MOMENTUM**count)
        factors = [self.decays, size, active, (1 - _MOMENTUM) * active, (1 - _BETA2) * active]
        table = torch.stack([*factors, (1 - _BETA2**count).rsqrt()])
        for number, (parameter, mean) in enumerate(zip(self.parameters, self.means, strict=True)):
            shape = (*table.shape, *[1] * (parameter.ndim - 1))
            decay, size, active, to_mean, to_square, unbias = table.view(shape)
            gradient = gradients[number].addcmul_(parameter, decay)
            if self.squares:
                mean.lerp_(gradient, to_mean)
                square = self.squares[number].lerp_(gradient.square_(), to_square)
                parameter.addcdiv_(mean * size, square.sqrt().mul_(unbias).add_(_EPSILON))
            else:
                mean.addcmul_(mean, to_mean, value=-1).addcmul_(gradient, active)
                parameter.addcmul_(mean, size)


def _as_stored(tensor: Tensor) -> Tensor:
    """A dense tensor as it lies in memory. The fused kernel would copy any other."""
    return tensor if tensor.is_contiguous() else tensor.as_strided((tensor.numel(),), (1,))
