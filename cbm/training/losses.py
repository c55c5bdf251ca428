"""The loss terms, each giving one value per member [M], and their weighted sum."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cbmtune.cbm.config import Config, Stage
from cbmtune.cbm.heads import Outputs
from cbmtune.cbm.training.targets import Targets


def label_loss(log_probabilities: Tensor, targets: Targets) -> Tensor:
    return -(targets.labels * log_probabilities).sum((1, 2))


class _WeightedBce(torch.autograd.Function):
    """Binary cross-entropy with logits, summed over [B, K].

    On a CPU with hundreds of concepts, torch's own takes four times as long.
    """

    @staticmethod
    def forward(context: Any, logits: Tensor, truth: Tensor, weights: Tensor) -> Tensor:
        context.gradient = logits.sigmoid().sub_(truth).mul_(weights)
        errors = (
            logits.relu().sub_(logits.abs().sigmoid_().log_()).addcmul_(logits, truth, value=-1)
        )
        return errors.mul_(weights).sum((1, 2))

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return context.gradient * upstream[:, None, None], None, None


def concept_loss(logits: Tensor, targets: Targets, continuous: Tensor | None) -> Tensor:
    bce: Callable[..., Tensor] = _WeightedBce.apply
    truth, weights = targets.noisy, targets.concept_weights
    if continuous is None:
        return bce(logits, truth, weights)
    squared = ((logits - truth).square() * weights * continuous).sum((1, 2))
    return bce(logits, truth, weights * ~continuous) + squared


def orthogonal_loss(shared: Tensor, signs: Tensor, weights: Tensor, lambda_: Tensor) -> Tensor:
    """COL, (1 − d1) + λ |d2|, of `shared` [M, B, D]. A term with no pairs is 0.

    With unit vectors U and signs S, ‖|S|ᵀ U‖² sums the cosines of all pairs, and ‖Sᵀ U‖² those of
    equal values less those of differing ones.
    """
    unit = shared * (shared.square().sum(-1, keepdim=True) + 1e-12).rsqrt()
    both, (_, batch, concepts) = torch.stack([signs.abs(), signs], 1), signs.shape
    if concepts > batch:  # The same products, in the cheaper order.
        sums = (both @ both.mT) * torch.bmm(unit, unit.mT)[:, None]
    else:
        sums = torch.bmm(both.mT.flatten(1, 2), unit).square()
    every, net = sums.view(len(unit), 2, -1).sum(-1).unbind(1)
    unlike = (every - net) / 2
    alike = every - unlike - (unit.square().sum(-1) * both[:, 0].sum(-1)).sum(1)
    on_alike, on_unlike = weights.unbind(1)
    return on_alike.sign() - on_alike * alike + lambda_ * on_unlike * unlike.abs()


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
        if out.shared is not None and targets.signs.numel():
            pairs = targets.signs, targets.pair_weights
            terms.append(self.gamma * orthogonal_loss(out.shared, *pairs, self.lambda_))
        return sum(terms[1:], terms[0])
