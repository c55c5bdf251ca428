"""Everything above the encoder: fusion, shared layers, concept head and target head."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cbmtune.cbm.config import Config, Stage, widths
from cbmtune.cbm.fusion import FUSIONS
from cbmtune.cbm.layers import Linear, Seed, perceptron
from cbmtune.cbm.scoring import continuous_columns
from cbmtune.datasets.schema import Schema


@dataclass(frozen=True)
class Outputs:
    """Each [M, B, ...], or None where the stage has no such part."""

    concepts: Tensor
    """Logits; a continuous concept is in standard deviations of the training part."""
    shared: Tensor | None = None
    auxiliary: Tensor | None = None
    classes: Tensor | None = None


class ConceptHead(nn.Module):
    def __init__(self, config: Config, schema: Schema, seeds: Sequence[Seed], width: int) -> None:
        super().__init__()
        shared = (width, *widths(config.concept_layers))
        self.width = shared[-1]
        self.fusion = FUSIONS[config.fusion](seeds, width)
        self.shared = perceptron(seeds, "shared", shared)
        self.concepts = Linear(seeds, "concepts", self.width, len(schema.columns))
        self.auxiliary = None
        if "beta" in config.settings():
            self.auxiliary = Linear(seeds, "auxiliary", self.width, len(schema.classes))

    def forward(self, views: Tensor, present: Tensor, dropout: Tensor | None) -> Outputs:
        shared = self.shared(self.fusion(views, present))
        dropped = shared if dropout is None else shared * dropout
        auxiliary = None if self.auxiliary is None else self.auxiliary(dropped)
        return Outputs(self.concepts(dropped), shared, auxiliary)


class TargetHead(nn.Module):
    continuous: Tensor | None

    def __init__(self, config: Config, schema: Schema, seeds: Sequence[Seed]) -> None:
        super().__init__()
        hidden = (len(schema.columns), *widths(config.target_layers))
        self.form = config.bottleneck
        self.hidden = perceptron(seeds, "target", hidden)
        self.classes = Linear(seeds, "classes", hidden[-1], len(schema.classes))
        continuous = torch.from_numpy(continuous_columns(schema))
        self.register_buffer("continuous", continuous if continuous.any() else None, False)

    def bottleneck(self, logits: Tensor) -> Tensor:
        """The concepts in the form that this head reads."""
        if self.form == "logits":
            return logits
        values = logits.sigmoid()
        if self.form == "hard":  # 0 or 1, with the probability's gradient
            values = (logits > 0) + (values - values.detach())
        return values if self.continuous is None else torch.where(self.continuous, logits, values)

    def forward(self, bottleneck: Tensor) -> Tensor:
        classes: Tensor = self.classes(self.hidden(bottleneck))
        return classes


class Heads(nn.Module):
    """The heads that a stage trains, for a stack with one member per seed.

    The target stage has no concept head: each subject's one "view" is its concept logits.
    """

    def __init__(
        self, config: Config, stage: Stage, schema: Schema, seeds: Sequence[Seed], width: int
    ) -> None:
        super().__init__()
        self.lower = None if stage == "target" else ConceptHead(config, schema, seeds, width)
        self.upper = None if stage == "concepts" else TargetHead(config, schema, seeds)

    def forward(self, views: Tensor, present: Tensor, dropout: Tensor | None = None) -> Outputs:
        out = Outputs(views[:, :, 0]) if self.lower is None else self.lower(views, present, dropout)
        if self.upper is None:
            return out
        classes = self.upper(self.upper.bottleneck(out.concepts))
        return Outputs(out.concepts, out.shared, out.auxiliary, classes)
