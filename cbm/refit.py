"""Training one configuration on all of a data set, into a model that can be saved."""

from collections.abc import Callable

import numpy as np

from cbmtune import __version__
from cbmtune.cbm.batches import Member
from cbmtune.cbm.bottleneck import Scale
from cbmtune.cbm.config import Config
from cbmtune.cbm.feed import Inputs
from cbmtune.cbm.hardware import native_precision
from cbmtune.cbm.model import Card, Model, short_hashes
from cbmtune.cbm.pretrained import Pretrained
from cbmtune.cbm.stack import Stack, default_device
from cbmtune.cluster.errors import UserError
from cbmtune.datasets.dataset import Dataset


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
    [logits] = lower.predict([everyone])
    if stage == "concepts":
        upper = Stack.on_concepts(members, inputs, [np.hstack([logits.concepts, logits.side])])
        lower.heads.upper = train(upper, config.epochs).heads.upper

    encoder = inputs.encoder(config, pretrained) if lower.encoder is None else lower.encoder
    for each in encoder.each:
        each.precision = "float32"
    card = Card(
        version=__version__,
        config=config,
        architecture=pretrained.architecture,
        positions=encoder.positions,
        meaning=dataset.schema,
        preparation=dataset.preparation,
        scale=Scale.of(lower.balance(0), config.bottleneck, logits.concepts, dataset.concepts),
        data=dataset.fingerprint,
    )
    return Model(card, encoder, lower.heads, np.unique(short_hashes(dataset.view_hashes)))
