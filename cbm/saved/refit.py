"""Making a model that can be saved: by training on all of a data set, or from trained members."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import torch

from cbmtune import __version__
from cbmtune.cbm.config import Config
from cbmtune.cbm.devices import default_device
from cbmtune.cbm.encoders.pretrained import Pretrained
from cbmtune.cbm.interventions.bottleneck import Bottleneck, Ensemble, Scale
from cbmtune.cbm.interventions.effects import list_effects
from cbmtune.cbm.interventions.explanations import effects, evenly_spaced
from cbmtune.cbm.precision import Precision, native_precision
from cbmtune.cbm.saved import outlines
from cbmtune.cbm.saved.card import Card, TrainingData
from cbmtune.cbm.saved.model import Model, Weights, frozen_state, short_hashes
from cbmtune.cbm.saved.rescaling import LogitMoments, rescaling
from cbmtune.cbm.stages import restore, start_stage, target_inputs
from cbmtune.cbm.training.batches import Member
from cbmtune.cbm.training.features import FeatureCache, OnProgress
from cbmtune.cbm.training.stack import Stack
from cbmtune.cluster.errors import UserError
from cbmtune.datasets.copies import signatures
from cbmtune.datasets.dataset import Dataset


def refit(
    config: Config,
    dataset: Dataset,
    pretrained: Pretrained,
    seed: int,
    on_epoch: Callable[[], object] = lambda: None,
    precision: Precision | None = None,
    on_progress: OnProgress = lambda *_: None,
    folds: Sequence[LogitMoments] = (),
) -> Model:
    """Train on every subject, in `precision` or else in the one that is quickest here.

    The model's logits are rescaled to those of the `folds`, if any are given.
    """
    device = default_device()
    inputs = FeatureCache(dataset, precision or native_precision(device.type == "cuda"), device)
    inputs.on_progress = on_progress
    # Training seeds torch's global generators, which are the caller's.
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        weights, scale, moments = _fit(config, inputs, pretrained, seed, on_epoch)
        model = assemble(config, inputs, pretrained, [(weights, scale)])
    card = model.card.model_copy(update={"rescaling": rescaling(moments, folds)})
    return replace(model, card=card)


def _fit(
    config: Config,
    inputs: FeatureCache,
    pretrained: Pretrained,
    seed: int,
    on_epoch: Callable[[], object],
) -> tuple[Weights, Scale, LogitMoments]:
    everyone = np.arange(len(inputs.dataset))
    member, trained = Member(config, everyone, (seed,)), list[Stack]()
    for stage in config.stages:
        stack = start_stage([member], stage, inputs, pretrained, lambda: target_inputs(trained[0]))
        epochs = config.concept_epochs if stage == "concepts" else config.epochs
        for epoch in range(1, epochs + 1):
            stack.train(epoch)
            if not np.isfinite(stack.losses()[0]):
                raise UserError(f"Training diverged in epoch {epoch}. Lower the learning rate.")
            on_epoch()
        trained.append(stack)
    whole = restore(member, "joint", inputs, pretrained, (stack.weights(0) for stack in trained))
    [logits] = whole.predict([everyone])
    scale = Bottleneck.of(whole, 0, logits, everyone[:0]).scale
    return whole.weights(0), scale, LogitMoments.of(logits.classes)


def with_effects(model: Model, dataset: Dataset, folds: Sequence[Bottleneck]) -> Model:
    """The model with each concept's effect on its card, and that in the `folds` of its run."""
    card, chosen = model.card, evenly_spaced(len(dataset))
    if not card.config.kind.has_concepts:
        return model
    decode, offsets = dataset.decoder(*card.config.framing), dataset.offsets.tolist()
    own = effects(model.encode_subjects(decode(offsets[at], offsets[at + 1]) for at in chosen))
    each = [effects(Ensemble([fold], card.decision)) for fold in folds]
    listed = tuple(list_effects(card.meaning, own, each))
    return replace(model, card=card.model_copy(update={"effects": listed}))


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
        masks = chain.from_iterable(dataset.subject_masks(outlines.SIZE))
        learnt = outlines.Outlines.of(masks, config.silhouette)
        card = card.model_copy(update={"outlines": learnt})
    seen = np.unique(short_hashes(dataset.view_hashes))
    model = Model.of(card, frozen_state(encoder), [weights for weights, _ in members], seen)
    return replace(model, signatures=signatures(dataset))
