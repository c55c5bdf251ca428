"""Making a model that can be saved: by training on all of a data set, or from trained members."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from cbmtune import __version__
from cbmtune.cbm.config import Config
from cbmtune.cbm.encoders.pretrained import Pretrained
from cbmtune.cbm.interventions.bottleneck import Scale
from cbmtune.cbm.precision import Precision, native_precision
from cbmtune.cbm.saved import outlines
from cbmtune.cbm.saved.card import Card, TrainingData
from cbmtune.cbm.saved.model import Model, Weights, frozen_state, short_hashes
from cbmtune.cbm.training.batches import Member
from cbmtune.cbm.training.features import FeatureCache
from cbmtune.cbm.training.stack import Stack, default_device
from cbmtune.cluster.errors import UserError
from cbmtune.datasets.dataset import Dataset


def refit(
    config: Config,
    dataset: Dataset,
    pretrained: Pretrained,
    seed: int,
    on_epoch: Callable[[], object] = lambda: None,
    precision: Precision | None = None,
) -> Model:
    """Train on every subject, in `precision` or else in the one that is quickest here."""
    device = default_device()
    inputs = FeatureCache(dataset, precision or native_precision(device.type == "cuda"), device)
    # Training seeds torch's global generators, which are the caller's.
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        return assemble(
            config, inputs, pretrained, [_fit(config, inputs, pretrained, seed, on_epoch)]
        )


def _fit(
    config: Config,
    inputs: FeatureCache,
    pretrained: Pretrained,
    seed: int,
    on_epoch: Callable[[], object],
) -> tuple[Weights, Scale]:
    dataset = inputs.dataset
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
    weights = lower.weights(0)
    if stage == "concepts":
        upper = Stack.on_concepts(members, inputs, [np.hstack([logits.concepts, logits.side])])
        weights |= train(upper, config.epochs).weights(0)
    return weights, Scale.of(lower.balance(0), config, logits.concepts, dataset.concepts)


def assemble(
    config: Config,
    inputs: FeatureCache,
    pretrained: Pretrained,
    members: Sequence[tuple[Weights, Scale]],
) -> Model:
    """The model of members that were trained on these inputs, from each one's `Stack.weights`."""
    dataset, encoder = inputs.dataset, inputs.encoder(config, pretrained)
    card = Card(
        version=__version__,
        config=config,
        architecture=pretrained.architecture,
        timm_config=pretrained.timm_config,
        precision=inputs.precision,
        positions=encoder.positions,
        meaning=dataset.schema,
        preparation=dataset.preparation,
        data=TrainingData.of(dataset),
        scales=tuple(scale for _, scale in members),
    )
    if card.needs_masks:
        learnt = outlines.Outlines.of(dataset.masks(outlines.SIZE), config.silhouette)
        card = card.model_copy(update={"outlines": learnt})
    seen = np.unique(short_hashes(dataset.view_hashes))
    return Model.of(card, frozen_state(encoder), [weights for weights, _ in members], seen)
