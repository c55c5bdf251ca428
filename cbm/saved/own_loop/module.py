"""One model as an ordinary torch module, and its loss. Both run the parts that a stack runs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from cbmtune.cbm.config import Config, Stage
from cbmtune.cbm.encoders.encoder import Encoders
from cbmtune.cbm.heads import Outputs
from cbmtune.cbm.parts import Heads
from cbmtune.cbm.saved.own_loop.subjects import Batch
from cbmtune.cbm.training.losses import Loss
from cbmtune.cbm.training.targets import Targets, Truth


@dataclass(frozen=True)
class Output:
    """The module's answers for B subjects."""

    classes: Tensor
    """[B, C] log-probabilities, which are not calibrated."""
    concepts: Tensor
    """[B, K] logits. A continuous concept has its value, standardised on the training subjects."""
    shared: Tensor | None
    """[B, D] the shared layers' output, if the model passes it on."""
    stacked: Outputs
    """All that the loss reads, with a leading dimension of one."""


class ConceptModel(nn.Module):
    """The encoder and the heads of a configuration. It reads pixels or cached features."""

    def __init__(self, config: Config, encoder: Encoders, heads: Heads, truth: Truth) -> None:
        super().__init__()
        self.config, self.encoder, self.heads, self._truth = config, encoder, heads, truth
        self.stage: Stage = "joint"

    def train_stage(self, stage: Stage) -> Self:
        """Enter training mode for a stage. The target stage leaves the concept model as it is."""
        self.stage = stage
        return self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for part in (self.encoder, self.heads.lower):
            assert part is not None
            part.train(mode and self.stage != "target")
        return self

    def forward(self, batch: Batch) -> Output:
        """Only teacher forcing in training, and the true-concept model, read `batch.concepts`."""
        fixed = self.training and self.stage == "target"
        with torch.set_grad_enabled(torch.is_grad_enabled() and not fixed):
            out = self._concepts(batch, learning=self.training and not fixed)
        upper, shared = self.heads.upper, out.shared
        assert upper is not None
        out = upper(upper.with_variables(out, batch.variables[None]), self._known(batch))
        return Output(out.classes[0], out.concepts[0], None if shared is None else shared[0], out)

    def _concepts(self, batch: Batch, learning: bool) -> Outputs:
        rows, counts, device = batch.views, batch.counts, batch.views.device
        generator = torch.default_generator if learning else None
        if rows.dtype == torch.uint8:
            rows = self.encoder.each[0].frozen(rows, generator)
            if self.heads.readout is not None:  # Cached features have been through it already.
                rows = self.heads.readout(rows[None])[0]
        present = torch.arange(int(counts.max()), device=device) < counts[:, None]
        places, subjects = present.T.nonzero(as_tuple=True)  # The encoders want them by place.
        order = (counts.cumsum(0) - counts)[subjects] + places
        if self.config.fuses_by_name:
            present = present.long().index_put((subjects, places), 1 + batch.names[order])
        vectors = self.encoder(rows[order], places.cpu().numpy(), generator)
        views = vectors.new_zeros(*present.shape, *vectors.shape[1:])
        views, dropout = views.index_put((subjects, places), vectors), None
        if learning and self.config.dropout:
            assert self.heads.lower is not None
            whole = torch.ones(1, len(counts), self.heads.lower.width, device=device)
            dropout = nn.functional.dropout(whole, self.config.dropout)
        return self.heads.concepts(views[None], present[None], dropout)

    def _known(self, batch: Batch) -> Tensor | None:
        share = self.config.teacher_forcing(self.stage) * (self.training or self.config.kind.oracle)
        if not share:
            return None
        values = _targets(self._truth, batch).concepts
        taught = (torch.rand_like(values) < share) & ~batch.concepts.isnan()
        return torch.where(taught, values, torch.nan)


def stage_loss(config: Config, stage: Stage, truth: Truth) -> Callable[[Output, Batch], Tensor]:
    """The scalar loss of a stage, with the class weights of the training subjects."""

    def loss(output: Output, batch: Batch) -> Tensor:
        out = output.stacked
        if stage == "concepts":
            out = replace(out, classes=None)
        elif stage == "target":
            out = Outputs(out.concepts, classes=out.classes)
        terms = Loss([config], stage, truth.continuous.to(batch.labels.device))
        return terms(out, _targets(truth, batch))[0]

    return loss


def _targets(truth: Truth, batch: Batch) -> Targets:
    """`truth` is on the CPU, so that the module may move between devices."""
    own = (each.cpu()[None, None] for each in (batch.labels, batch.concepts, batch.noise))
    targets = vars(truth.of_values(*own)).values()
    return Targets(*(each[0].to(batch.labels.device) for each in targets))
