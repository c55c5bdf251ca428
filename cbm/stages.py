"""How a configuration's stages connect, for a sweep's fits, its fold models and a refit alike."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
from torch import Tensor

from cbmtune.cbm.config import Stage
from cbmtune.cbm.encoders.pretrained import Pretrained
from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.training.batches import Member
from cbmtune.cbm.training.features import FeatureCache
from cbmtune.cbm.training.stack import Stack


def start_stage(
    members: Sequence[Member],
    stage: Stage,
    inputs: FeatureCache,
    pretrained: Pretrained,
    concepts: Callable[[], Sequence[Array]],
) -> Stack:
    """An untrained stack. Only a target stage calls `concepts`, for its `target_inputs`."""
    if stage == "target":
        return Stack.on_concepts(members, inputs, concepts())
    return Stack.on_views(members, stage, inputs, pretrained)


def target_inputs(stack: Stack) -> list[Array]:
    """Each member's [subjects, concept columns + side values], from its trained concept stage."""
    everyone = [np.arange(len(stack.dataset))] * len(stack.members)
    return [np.hstack([each.concepts, each.side]) for each in stack.predict(everyone)]


def restore(
    member: Member,
    stage: Stage,
    inputs: FeatureCache,
    pretrained: Pretrained,
    weights: Iterable[Mapping[str, Tensor]],
) -> Stack:
    """A trained member, from each of its stages' weights. As "joint" it is the whole model."""
    stack = Stack.on_views([member], stage, inputs, pretrained)
    for own in weights:
        stack.load(0, own)
    return stack
