"""CBM-AR (Havasi et al. 2022): each concept is predicted from a code and the concepts before it."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from cbmtune.cbm.heads import HeadSpec, Lower, Outputs, TargetHead, joined
from cbmtune.cbm.layers import perceptron, stream

_CODE, _SAMPLES = 50, 200


class LatentCode(Lower):
    """The part of each concept's logit that comes from the images, through a latent code."""

    def __init__(self, plan: HeadSpec) -> None:
        super().__init__(plan)
        self.code = perceptron(plan.seeds, "code", (self.width, _CODE))
        self.concepts = plan.linear("concepts", _CODE, plan.concepts)

    def read(self, shared: Tensor) -> Outputs:
        """The logits are the side channel too, so that an intervention leaves them at hand."""
        logits = self.concepts(self.code(shared))
        return Outputs(logits, side=logits)


class ChainTarget(TargetHead):
    """Adds the earlier concepts' part of each logit, and then predicts the class.

    Training uses teacher forcing. Prediction uses ancestral sampling.
    """

    draws: Tensor
    samples = _SAMPLES
    """How many concept vectors a prediction holds for each subject."""

    def __init__(self, plan: HeadSpec) -> None:
        super().__init__(plan)
        self.chain = plan.linear("chain", plan.concepts, plan.concepts)
        # All subjects use the same random draws, so that no answer depends on its batch.
        even = (np.arange(_SAMPLES) + 0.5) / _SAMPLES
        draws = stream((), "chain").permuted(np.tile(even, (plan.concepts, 1)), axis=1)
        self.register_buffer("draws", torch.tensor(draws).logit().float(), False)
        flags = self.continuous
        self.numbers = [False] * plan.concepts if flags is None else flags.tolist()

    def scores(self, values: Tensor, side: Tensor | None) -> Tensor:
        return super().scores(values, self.split(side)[1] if self.variables else None)

    def forward(self, out: Outputs, known: Tensor | None) -> Outputs:
        own, variables = self.split(out.side)
        base, earlier = own + self.chain.bias, self.chain.weight.triu(1)
        if not self.training:
            return self._sample(base, earlier, known, variables)
        values = self.bottleneck(base, known).detach()
        classes = self.scores(values, variables).log_softmax(-1)
        return replace(out, concepts=base.baddbmm(values, earlier), classes=classes)

    def _sample(
        self, base: Tensor, earlier: Tensor, known: Tensor | None, variables: Tensor | None
    ) -> Outputs:
        """Likelihood weighting: average samples by how likely they make the known concepts."""
        members, subjects, count = base.shape
        known = torch.full_like(base, torch.nan) if known is None else known
        values = base.new_zeros(members, count, subjects, _SAMPLES)
        means, log_weights = torch.empty_like(values), torch.zeros_like(values[:, 0])
        for k, is_number in enumerate(self.numbers):
            inherited = earlier[:, None, :k, k] @ values[:, :k].flatten(2)
            logits = base[..., k, None] + inherited.view_as(log_weights)
            given = known[..., k, None]
            drawn = logits if is_number else (logits > self.draws[k]).float()
            values[:, k] = torch.where(given.isnan(), drawn, given)
            means[:, k] = logits if is_number else logits.sigmoid()
            if not is_number:
                log_weights += torch.nn.functional.logsigmoid(logits * (2 * given - 1)).nan_to_num()
        weights = log_weights.softmax(-1)
        repeated = None if variables is None else variables.repeat_interleave(_SAMPLES, 1)
        each = self.scores(values.flatten(2).mT, repeated).softmax(-1).unflatten(1, (subjects, -1))
        mean = (means * weights[:, None]).sum(-1).mT
        concepts = mean.logit(1e-7)
        if self.continuous is not None:
            concepts = torch.where(self.continuous, mean, concepts)
        classes = (each * weights[..., None]).sum(2).clamp(min=1e-30).log()
        return Outputs(concepts, side=joined(base - self.chain.bias, variables), classes=classes)
