"""Training one configuration on all of a data set, into a model that can be saved."""

from collections.abc import Callable

import numpy as np

from cbmtune import __version__
from cbmtune.cbm.batches import Member
from cbmtune.cbm.config import Config
from cbmtune.cbm.feed import Inputs
from cbmtune.cbm.hardware import native_precision
from cbmtune.cbm.metrics import Array
from cbmtune.cbm.model import Card, Model, short_hashes
from cbmtune.cbm.pretrained import Pretrained
from cbmtune.cbm.stack import Stack, default_device
from cbmtune.cluster.errors import UserError
from cbmtune.datasets.dataset import Dataset

_CERTAIN = 3.0
"""The logit of a concept value that no training subject has."""


def refit(
    config: Config,
    dataset: Dataset,
    pretrained: Pretrained,
    seed: int,
    on_epoch: Callable[[], object] = lambda: None,
) -> Model:
    device = default_device()
    inputs = Inputs(dataset, native_precision(device.type == "cuda"), device)
    everyone = np.arange(len(dataset))
    members = [Member(config, everyone, (seed,))]

    def train(stack: Stack, epochs: int) -> Stack:
        for epoch in range(1, epochs + 1):
            stack.train(epoch)
            if not np.isfinite(stack.losses()[0]):
                raise UserError(f"Training diverged in epoch {epoch}. Lower the learning rate.")
            on_epoch()
        return stack

    stage = config.stages[0]
    lower = Stack.on_views(members, stage, inputs, pretrained)
    train(lower, config.epochs if stage == "joint" else config.concept_epochs)
    logits = lower.predict([everyone])[0].concepts
    if stage == "concepts":
        upper = train(Stack.on_concepts(members, inputs, [logits]), config.epochs)
        lower.heads.upper = upper.heads.upper

    absent, present = (_stand_ins(config, logits, dataset.concepts, value) for value in (0, 1))
    card = Card(
        version=__version__,
        config=config,
        architecture=pretrained.architecture,
        meaning=dataset.schema,
        preparation=dataset.preparation,
        centre=lower.balance(0).centre.tolist(),
        spread=lower.balance(0).spread.tolist(),
        absent=absent,
        present=present,
        data=dataset.fingerprint,
    )
    encoder = inputs.encoder(config, pretrained) if lower.encoder is None else lower.encoder
    encoder.precision = "float32"
    return Model(card, encoder, lower.heads, np.unique(short_hashes(dataset.view_hashes)))


def _stand_ins(config: Config, logits: Array, truth: Array, value: int) -> list[float]:
    """What stands for a known value: itself, or the median logit of the subjects who have it."""
    if config.bottleneck != "logits":
        return [float(value)] * truth.shape[1]
    medians = np.ma.median(np.ma.masked_array(logits, truth != value), 0)
    return [float(median) for median in medians.filled((2 * value - 1) * _CERTAIN)]
