"""Making a model that can be saved: by training on all of a data set, or from trained members."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import torch

from cbmtune import __version__
from cbmtune.cbm.config import Config, Stage
from cbmtune.cbm.devices import default_device
from cbmtune.cbm.encoders.pretrained import Pretrained
from cbmtune.cbm.interventions.bottleneck import Bottleneck, Ensemble, Scale
from cbmtune.cbm.interventions.effects import list_effects
from cbmtune.cbm.interventions.explanations import effects, evenly_spaced
from cbmtune.cbm.precision import Precision, native_precision
from cbmtune.cbm.saved import outlines
from cbmtune.cbm.saved.card import Card, TrainingData
from cbmtune.cbm.saved.embedding_range import EmbeddingRange
from cbmtune.cbm.saved.model import Model, Weights, frozen_state, short_hashes
from cbmtune.cbm.saved.rescaling import LogitMoments, after_shift, rescaling
from cbmtune.cbm.saved.subject_views import stored_views
from cbmtune.cbm.stages import restore, start_stage, target_inputs
from cbmtune.cbm.training.batches import Member
from cbmtune.cbm.training.features import FeatureCache, OnProgress
from cbmtune.cbm.training.stack import Stack
from cbmtune.cluster.errors import UserError
from cbmtune.datasets.copies import signatures
from cbmtune.datasets.dataset import Dataset


def stage_epochs(config: Config, stage: Stage) -> int:
    return config.concept_epochs if stage == "concepts" else config.epochs


def require_finite(stack: Stack) -> float:
    """The loss in a lone member's last epoch."""
    if not np.isfinite(loss := stack.losses()[0]):
        raise UserError(f"Training diverged in epoch {stack.epoch}. Lower the learning rate.")
    return loss


def _train(stack: Stack, epochs: int) -> None:
    for epoch in range(1, epochs + 1):
        stack.train(epoch)
        require_finite(stack)


def refit(
    config: Config,
    dataset: Dataset,
    pretrained: Pretrained,
    seed: int,
    train: Callable[[Stack, int], None] = _train,
    precision: Precision | None = None,
    on_progress: OnProgress = lambda *_: None,
    folds: Sequence[LogitMoments] = (),
) -> Model:
    """Train on every subject, in `precision` or else in the one that is quickest here.

    `train` takes a stage's stack to a number of epochs. The model's logits are rescaled to those
    of the `folds`, if any are given.
    """
    device = default_device()
    inputs = FeatureCache(dataset, precision or native_precision(device.type == "cuda"), device)
    inputs.on_progress = on_progress
    member, trained = Member(config, np.arange(len(dataset)), (seed,)), list[Stack]()
    # Training seeds torch's global generators, which are the caller's.
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        for stage in config.stages:
            trained.append(
                start_stage([member], stage, inputs, pretrained, lambda: target_inputs(trained[0]))
            )
            train(trained[-1], stage_epochs(config, stage))
        stages = [stack.weights(0) for stack in trained]
        model, moments = from_weights(member, inputs, pretrained, stages)
    # The closed form has set its own scale, on held-out predictions.
    folds = () if config.model == "ridge" else folds
    card = model.card.model_copy(update={"rescaling": rescaling(moments, folds)})
    return replace(model, card=card)


def from_weights(
    member: Member, inputs: FeatureCache, pretrained: Pretrained, stages: Sequence[Weights]
) -> tuple[Model, LogitMoments]:
    """The model of a member that has learnt from every subject, from its stages' weights."""
    whole = restore(member, "joint", inputs, pretrained, stages)
    [logits] = whole.predict([member.subjects])
    scale = Bottleneck.of(whole, 0, logits, member.subjects[:0]).scale
    model = assemble(member.config, inputs, pretrained, [(whole.weights(0), scale)])
    return model, LogitMoments.of(logits.classes)


def with_effects(model: Model, dataset: Dataset, folds: Sequence[Bottleneck]) -> Model:
    """The model with each concept's effect on its card, and that in the `folds` of its run.

    The same subjects show how far float32 shifts its logits from those of the precision in which
    its calibration was fitted. That shift is taken back.
    """
    card, chosen = model.card, evenly_spaced(len(dataset))

    def encode(own: Model) -> Ensemble:
        subjects = stored_views(card, dataset, chosen)
        return own.encode_subjects(subjects, variables=dataset.variables[chosen])

    exact = encode(model)
    if card.decision.calibration and card.precision != "float32":
        pairs = zip(encode(model.in_training_precision()).members, exact.members, strict=True)
        shift = np.mean([a.logits.classes - b.logits.classes for a, b in pairs], (0, 1), float)
        card = card.model_copy(update={"rescaling": after_shift(card.rescaling, shift)})
    if card.config.kind.has_concepts:
        own = effects(replace(exact, decision=card.calibrator))
        each = [effects(Ensemble([fold], card.decision)) for fold in folds]
        card = card.model_copy(update={"effects": tuple(list_effects(card.meaning, own, each))})
    return replace(model, card=card)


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
        embeddings=EmbeddingRange.of(dataset.embeddings())
        if dataset.preparation.embedding
        else None,
        scales=tuple(scale for _, scale in members),
    )
    if card.needs_masks:
        masks = chain.from_iterable(dataset.subject_masks(outlines.SIZE))
        learnt = outlines.Outlines.of(masks, config.silhouette)
        card = card.model_copy(update={"outlines": learnt})
    seen = np.unique(short_hashes(dataset.view_hashes))
    model = Model.of(card, frozen_state(encoder), [weights for weights, _ in members], seen)
    return replace(model, signatures=signatures(dataset))
