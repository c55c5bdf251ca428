"""Models whose target head also reads something that is not a concept: PCBM-h and SSMVCBM."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from cbmtune.cbm.heads import ConceptHead, HeadSpec, Lower, Outputs, TargetHead
from cbmtune.cbm.layers import perceptron


class WithResidual(ConceptHead):
    """PCBM-h (Yuksekgonul et al. 2022): a linear correction of the class logits."""

    def __init__(self, plan: HeadSpec) -> None:
        super().__init__(plan)
        self.residual = plan.linear("residual", self.width, plan.classes)

    def read(self, shared: Tensor) -> Outputs:
        return Outputs(self.concepts(shared), side=self.residual(shared))


class ResidualTarget(TargetHead):
    def scores(self, values: Tensor, side: Tensor | None) -> Tensor:
        residual, variables = self.split(side)
        return super().scores(values, variables) + residual


def _network(plan: HeadSpec, name: str, sizes: tuple[int, ...], outputs: int) -> nn.Module:
    return perceptron(plan.seeds, name, sizes).append(plan.linear(name, sizes[-1], outputs))


class TwoBranches(ConceptHead):
    """SSMVCBM (Marcinkevičs et al. 2024): a learnt side channel for what the concepts miss.

    The concept branch learns from the concept loss alone. The side branch learns from a label head,
    and against an adversary that predicts the concepts from it. When fine-tuning, each branch has
    its own encoder, and their features arrive concatenated.
    """

    def __init__(self, plan: HeadSpec) -> None:
        own = replace(plan, width=plan.width // plan.config.branches)
        super().__init__(own)
        free, self.strength, self.inputs = plan.config.side, plan.config.adversary, own.width
        self.branch = Lower(own, "side.")
        self.free = plan.linear("free", self.width, free)
        self.label = _network(plan, "label", (plan.concepts + free, 16), plan.classes)
        self.adversary = _network(plan, "adversary", (free, 8, 12, 8), plan.concepts)

    def forward(self, views: Tensor, present: Tensor, dropout: Tensor | None) -> Outputs:
        out = super().forward(views[..., : self.inputs], present, dropout)
        free = self.free(self.branch(views[..., -self.inputs :], present, None).shared).tanh()
        concepts = out.concepts.detach().sigmoid()
        # Gradient reversal: the same values, with a negated and scaled gradient.
        opposed = free.detach() - self.strength * (free - free.detach())
        return replace(
            out,
            side=free,
            auxiliary=self.label(torch.cat([concepts, free], -1)).log_softmax(-1),
            penalty=(self.adversary(opposed).sigmoid() - concepts).square().mean(-1),
        )


class SideTarget(TargetHead):
    def __init__(self, plan: HeadSpec) -> None:
        super().__init__(plan, plan.concepts + plan.config.side)
