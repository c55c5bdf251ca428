"""Reference models: black boxes, and the model that reads the true concepts."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from cbmtune.cbm.heads import HeadSpec, Lower, Outputs, TargetHead

TREES, LEAVES = 100, 128


class BlackBox(Lower):
    """Predicts the class directly, as its side channel. Its concept logits are all zero."""

    def __init__(self, plan: HeadSpec) -> None:
        super().__init__(plan)
        self.columns = plan.concepts
        self.classes = plan.linear("classes", self.width, plan.classes)

    def read(self, shared: Tensor) -> Outputs:
        blank = shared.new_zeros(*shared.shape[:2], self.columns)
        return Outputs(blank, side=self.answer(shared))

    def answer(self, shared: Tensor) -> Tensor:
        return torch.log_softmax(self.classes(shared), -1)


class LateFusion(BlackBox):
    """Trains on each view's own loss, and predicts the mean of their probabilities."""

    def forward(self, views: Tensor, present: Tensor, dropout: Tensor | None) -> Outputs:
        each = self.answer(self.shared(views.flatten(1, 2))).unflatten(1, views.shape[1:3])
        if self.training:
            mean = self.fusion(each, present)
        else:
            mean = self.fusion(each.exp(), present).clamp(min=1e-30).log()
        return Outputs(views.new_zeros(*views.shape[:2], self.columns), side=mean)


class Forest(LateFusion):
    """A random forest as arrays [M, trees, nodes], to avoid pickle. A leaf is its own child."""

    features: Tensor
    thresholds: Tensor
    left: Tensor
    right: Tensor
    shares: Tensor

    def __init__(self, plan: HeadSpec) -> None:
        super().__init__(plan)
        shape = (len(plan.seeds), TREES, 2 * LEAVES - 1)
        for name in ("features", "left", "right"):
            self.register_buffer(name, torch.zeros(shape, dtype=torch.int64))
        self.register_buffer("thresholds", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("shares", torch.zeros(*shape, plan.classes))

    def answer(self, shared: Tensor) -> Tensor:
        nodes = self.left.new_zeros(len(shared), TREES, shared.shape[1])
        while True:
            values = shared.mT.gather(1, self.features.gather(2, nodes))
            goes_left = values <= self.thresholds.gather(2, nodes)
            below = torch.where(goes_left, self.left.gather(2, nodes), self.right.gather(2, nodes))
            if below.equal(nodes):
                return self.shares.take_along_dim(nodes[..., None], 2).mean(1).log()
            nodes = below


class RandomGuess(BlackBox):
    """Pseudo-random probabilities. The same subject always gets the same ones."""

    def answer(self, shared: Tensor) -> Tensor:
        return torch.log_softmax((300 * self.classes(shared)).sin(), -1)


class ConceptPrior(Lower):
    """For the model that reads true concepts: a learnt constant stands in for a missing one."""

    def __init__(self, plan: HeadSpec) -> None:
        super().__init__(plan)
        self.concepts = plan.linear("concepts", 1, plan.concepts)

    def read(self, shared: Tensor) -> Outputs:
        return Outputs(self.concepts(torch.zeros_like(shared[..., :1])))


class NoTarget(TargetHead):
    """Passes on a black box's class log-probabilities, plus a linear term in any variables."""

    def __init__(self, plan: HeadSpec) -> None:
        super().__init__(plan)
        del self.hidden, self.classes
        if plan.variables:
            self.weight = nn.Parameter(torch.zeros(len(plan.seeds), plan.variables, plan.classes))

    def forward(self, out: Outputs, known: Tensor | None) -> Outputs:
        classes, variables = self.split(out.side)
        if variables is not None:
            classes = classes.baddbmm(variables, self.weight).log_softmax(-1)
        return replace(out, classes=classes)
