"""The loss terms, each giving one value per member [M], and their weighted sum."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from cbmtune.cbm.config import Config, Stage
from cbmtune.cbm.heads import Outputs
from cbmtune.cbm.training.targets import Targets


def label_loss(log_probabilities: Tensor, targets: Targets) -> Tensor:
    return -(targets.labels * log_probabilities).sum((1, 2))


def concept_loss(logits: Tensor, targets: Targets, continuous: Tensor | None) -> Tensor:
    errors = functional.binary_cross_entropy_with_logits(logits, targets.noisy, reduction="none")
    if continuous is not None:
        errors = torch.where(continuous, (logits - targets.noisy).square(), errors)
    return (errors * targets.concept_weights).sum((1, 2))


def orthogonal_loss(shared: Tensor, pairs: Tensor, lambda_: Tensor) -> Tensor:
    """COL, (1 − d1) + λ |d2|, of `shared` [M, B, D]. A term with no pairs is 0."""
    unit = shared * (shared.square().sum(-1, keepdim=True) + 1e-12).rsqrt()
    cosines = torch.bmm(unit, unit.mT).flatten(1)[:, None]
    alike, unlike = (pairs * cosines).sum(-1).unbind(1)
    return pairs[:, 0].sum(-1) - alike + lambda_ * unlike.abs()


class Loss:
    """L_y + α L_c + β L_y' + γ L_COL, of which a stage takes the terms that it has heads for."""

    def __init__(self, configs: Sequence[Config], stage: Stage, continuous: Tensor) -> None:
        def each(name: str) -> Tensor:
            return torch.tensor([getattr(c, name) for c in configs], device=continuous.device)

        self.stage = stage
        self.alpha = each("alpha") if stage == "joint" else 1.0
        self.beta, self.gamma, self.lambda_ = each("beta"), each("gamma"), each("lambda_")
        self.continuous = continuous if continuous.any() else None

    def __call__(self, out: Outputs, targets: Targets) -> Tensor:
        terms = []
        if out.classes is not None:
            terms.append(label_loss(out.classes, targets))
        if out.auxiliary is not None:
            terms.append(self.beta * label_loss(out.auxiliary, targets))
        if out.penalty is not None:
            terms.append((out.penalty * targets.labels.sum(-1)).sum(1))
        if self.stage != "target":
            terms.append(self.alpha * concept_loss(out.concepts, targets, self.continuous))
        if out.shared is not None and targets.pairs.numel():
            terms.append(self.gamma * orthogonal_loss(out.shared, targets.pairs, self.lambda_))
        return sum(terms[1:], terms[0])
