"""CEM (Espinosa Zarlenga et al. 2022): each concept mixes a present and an absent embedding."""

from torch import Tensor
from torch.nn import functional

from cbmtune.cbm.heads import HeadSpec, Lower, Outputs, TargetHead

_SIZE = 16


class ConceptEmbeddings(Lower):
    """Two embeddings for each concept, as the side channel, and a logit from each pair."""

    def __init__(self, plan: HeadSpec) -> None:
        super().__init__(plan)
        self.embeddings = plan.linear("embeddings", self.width, plan.concepts * 2 * _SIZE)
        self.scorer = plan.linear("scorer", 2 * _SIZE, 1)

    def read(self, shared: Tensor) -> Outputs:
        pairs = functional.leaky_relu(self.embeddings(shared))
        logits = self.scorer(pairs.view(len(pairs), -1, 2 * _SIZE))
        return Outputs(logits.view(*pairs.shape[:2], -1), side=pairs)


class MixtureTarget(TargetHead):
    """Reads each concept's two embeddings, mixed by its probability."""

    def __init__(self, plan: HeadSpec) -> None:
        super().__init__(plan, plan.concepts * _SIZE)

    def scores(self, values: Tensor, side: Tensor | None) -> Tensor:
        pairs, variables = self.split(side)
        present, absent = pairs.unflatten(-1, (-1, 2, _SIZE)).unbind(-2)
        return super().scores(absent.lerp(present, values[..., None]).flatten(2), variables)
