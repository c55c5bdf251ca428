"""All that a user's own PyTorch loop needs of a configuration, and the way back to a model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from cbmtune.cbm.config import Config, Stage
from cbmtune.cbm.devices import CPU
from cbmtune.cbm.encoders.pretrained import Pretrained
from cbmtune.cbm.saved.model import Model
from cbmtune.cbm.saved.own_loop.module import ConceptModel, Output, stage_loss
from cbmtune.cbm.saved.own_loop.subjects import Batch, Subjects
from cbmtune.cbm.saved.place import model_store
from cbmtune.cbm.saved.refit import from_weights, stage_epochs, with_effects
from cbmtune.cbm.training.batches import Member
from cbmtune.cbm.training.features import FeatureCache
from cbmtune.cbm.training.loader import FeatureLoader
from cbmtune.cbm.training.stack import Stack
from cbmtune.cbm.training.targets import Truth
from cbmtune.cluster.errors import UserError
from cbmtune.datasets.dataset import open_dataset


@dataclass(frozen=True)
class TrainingStage:
    """A stage as `train` runs it. Any part of it may be replaced by one's own."""

    name: Stage
    epochs: int
    """It is 0 for a model that a solver fits, whose module starts from the solved weights."""
    loss: Callable[[Output, Batch], Tensor]
    optimiser: torch.optim.Optimizer
    scheduler: LRScheduler
    """To be stepped after each epoch."""


class TorchParts:
    """A configuration's `module` at its starting weights, its `stages`, and its data."""

    def __init__(
        self, config: Config, inputs: FeatureCache, pretrained: Pretrained, seed: int
    ) -> None:
        self.config, self.schema, self.device = config, inputs.dataset.schema, inputs.device
        self._inputs, self._pretrained = inputs, pretrained
        self._member = Member(config, np.arange(len(inputs.dataset)), (seed,))
        stack = Stack.on_views([self._member], "joint", inputs, pretrained)
        if config.kind.solver:
            stack.train(1)
            # A solver reads neither setting, and the values that stand for that would spoil a step.
            usual = {"lr": Config().lr, "alpha": float(config.kind.has_concepts)}
            config = config.model_copy(update=usual)
        truth = Truth(inputs.dataset, [stack.balance(0)], bool(config.gamma), CPU)
        encoder = stack.encoder or inputs.encoder(config, pretrained)
        self.module = ConceptModel(config, encoder, stack.heads, truth).train()
        self.stages = tuple(self._stage(config, stage, truth) for stage in config.stages)

    def dataset(self, split: str = "development", *, pixels: bool = False) -> Subjects:
        """The subjects that `train` learns from, or those of a named split without augmentation.

        Their views are the cached output of the encoder's frozen part, unless `pixels` is true.
        """
        config, inputs = self.config, self._inputs
        if split != "development":
            config = config.model_copy(update={"augment": "none", "concept_noise": 0.0})
            other = open_dataset(inputs.dataset.uri, split)
            inputs = FeatureCache(other, inputs.precision, inputs.device)
        if pixels:
            feed = FeatureLoader(inputs.pixels(config), inputs.dataset.offsets, CPU)
        elif (readout := self.module.heads.readout) is not None:
            fitted = {name: own.cpu() for name, own in readout.state_dict().items()}
            feed = inputs.read_feed(inputs.readings(config, self._pretrained), [fitted])
        else:
            feed = inputs.feed(config, self._pretrained)
        feed = feed.for_fusion(config, inputs.dataset.view_names)
        return Subjects(inputs.dataset, feed, config.concept_noise)

    def save(self, out: str | Path, overwrite: bool = False) -> Model:
        """Save the module as a model, which every command takes. It has no calibration."""
        store, module = model_store(out, overwrite), self.module
        weights = module.heads.state_dict() | module.encoder.trained_state()
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise UserError("The module's weights are not all finite. Lower the learning rate.")
        self._require_frozen_part_unchanged()
        model, _ = from_weights(self._member, self._inputs, self._pretrained, [weights])
        card = model.card.model_copy(update={"untested": "it was trained in a loop of your own"})
        model = with_effects(replace(model, card=card), self._inputs.dataset, [])
        model.save(store)
        return model

    def _require_frozen_part_unchanged(self) -> None:
        """A saved model is built anew from its configuration, so any such change would be lost."""
        start = self._inputs.encoder(self.config, self._pretrained)
        before, trained = start.state_dict(), start.trained_state()
        for name, tensor in self.module.encoder.state_dict().items():
            kept = name in before and (name in trained or before[name].cpu().equal(tensor.cpu()))
            if not kept:
                raise UserError(
                    f"The encoder's {name} has changed, but finetune is {self.config.finetune}. "
                    "Set finetune to train that part, or save the module with torch.save."
                )

    def _stage(self, config: Config, stage: Stage, truth: Truth) -> TrainingStage:
        heads, rate = self.module.heads, config.rate(stage, 0)
        encoder = self.module.encoder if stage != "target" else None
        parts = {"joint": heads, "concepts": heads.lower, "target": heads.upper}[stage], encoder
        groups = [
            {"params": own, "lr": rate * scale}
            for part, scale in zip(parts, (1, config.encoder_lr_scale), strict=True)
            if part is not None and (own := [p for p in part.parameters() if p.requires_grad])
        ]
        optimiser = (
            torch.optim.Adam(groups, weight_decay=config.weight_decay)
            if config.optimiser == "adam"
            else torch.optim.SGD(groups, momentum=0.9, weight_decay=config.weight_decay)
        )
        scheduler = LambdaLR(optimiser, lambda epoch: config.rate(stage, epoch) / rate)
        epochs = 0 if config.kind.solver else stage_epochs(config, stage)
        return TrainingStage(stage, epochs, stage_loss(config, stage, truth), optimiser, scheduler)
