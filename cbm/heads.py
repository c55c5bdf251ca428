"""The plain heads: from view vectors to concepts, and from concepts to classes.

Other models replace one or both (`parts.py`). All tensors start with [M, B]: the members of a
stack, and the subjects of a batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from cbmtune.cbm.config import Config, widths
from cbmtune.cbm.encoders.patches import Layout
from cbmtune.cbm.evaluation.scoring import continuous_columns
from cbmtune.cbm.fusion import FUSIONS, ByName, Max
from cbmtune.cbm.layers import Linear, Seed, perceptron
from cbmtune.cbm.variables import VariableScaler
from cbmtune.datasets.schema import Schema


@dataclass(frozen=True)
class HeadSpec:
    """What a stack's heads are built from. The stack has one member for each seed."""

    config: Config
    schema: Schema
    seeds: Sequence[Seed]
    width: int
    """The length of a view's feature vector."""
    layout: Layout | None = None
    """That of the encoder's rows, from which a `Readout` makes the feature vectors."""

    @property
    def concepts(self) -> int:
        return len(self.schema.columns)

    @property
    def variables(self) -> int:
        return len(self.schema.of_variables.columns)

    @property
    def classes(self) -> int:
        return len(self.schema.classes)

    def linear(self, name: str, inputs: int, outputs: int) -> Linear:
        return Linear(self.seeds, name, inputs, outputs)


@dataclass(frozen=True)
class Outputs:
    """What the heads have computed so far. The target head adds `classes`."""

    concepts: Tensor
    """Concept logits. A continuous concept has its value, standardised on the training subjects."""
    side: Tensor | None = None
    """Whatever the target head reads besides the concepts: any side channel of the lower head, and
    after it any clinical variables, scaled."""
    shared: Tensor | None = None
    """The shared layers' output, on which the concept orthogonal loss (COL) is computed."""
    auxiliary: Tensor | None = None
    """Class log-probabilities from an auxiliary head, which is used only in training."""
    penalty: Tensor | None = None
    """[M, B] a further loss for each subject, which is added to the others."""
    classes: Tensor | None = None
    """Class log-probabilities."""


class Lower(nn.Module):
    """The head below the bottleneck: view fusion, then the shared layers, then `read`."""

    def __init__(self, plan: HeadSpec, name: str = "") -> None:
        super().__init__()
        names = len(plan.schema.views) if plan.config.fuses_by_name else 0
        shared = (plan.width * max(names, 1), *widths(plan.config.concept_layers))
        self.width = shared[-1]
        self.fusion = (
            ByName(len(plan.seeds), names, plan.width)
            if names
            else FUSIONS[plan.config.fusion](plan.seeds, plan.width)
        )
        self.shared = perceptron(plan.seeds, f"{name}shared", shared)

    def forward(self, views: Tensor, present: Tensor, dropout: Tensor | None) -> Outputs:
        """`views` [M, B, T, D] are real where `present` [M, B, T]. `dropout` is a scaled mask."""
        if isinstance(self.fusion, Max):  # Each view must first be searched for the findings.
            each = self.shared(views.flatten(1, 2)).unflatten(1, views.shape[1:3])
            shared = self.fusion(each, present)
        else:
            shared = self.shared(self.fusion(views, present))
        return replace(self.read(shared if dropout is None else shared * dropout), shared=shared)

    def read(self, shared: Tensor) -> Outputs:
        """The concepts, and any side channel, from the shared layers' output."""
        return Outputs(shared)


class ConceptHead(Lower):
    """A linear layer to the concept logits, and for coop-CBM an auxiliary one to the classes."""

    def __init__(self, plan: HeadSpec) -> None:
        super().__init__(plan)
        self.concepts = plan.linear("concepts", self.width, plan.concepts)
        self.auxiliary = None
        if "beta" in plan.config.kind.reads:
            self.auxiliary = plan.linear("auxiliary", self.width, plan.classes)

    def read(self, shared: Tensor) -> Outputs:
        auxiliary = None if self.auxiliary is None else self.auxiliary(shared).log_softmax(-1)
        return Outputs(self.concepts(shared), auxiliary=auxiliary)


class TargetHead(nn.Module):
    """An MLP from the concepts and any clinical variables to the classes.

    With more `inputs` than there are concepts, it reads a side channel too.
    """

    continuous: Tensor | None

    def __init__(self, plan: HeadSpec, inputs: int | None = None) -> None:
        super().__init__()
        inputs = inputs or plan.concepts
        hidden = (inputs + plan.variables, *widths(plan.config.target_layers))
        self.form = plan.config.bottleneck
        self.hidden = perceptron(plan.seeds, "target", hidden)
        self.classes = plan.linear("classes", hidden[-1], plan.classes)
        self.variables = plan.variables
        self.scaler = VariableScaler(len(plan.seeds), plan.schema) if plan.variables else None
        # A variable has no effect but the one that training gives it.
        next(self.parameters()).data[:, inputs:] = 0
        continuous = torch.from_numpy(continuous_columns(plan.schema))
        self.register_buffer("continuous", continuous if continuous.any() else None, False)

    def forward(self, out: Outputs, known: Tensor | None) -> Outputs:
        """`known` holds true concept values to use in place of the predicted ones, or NaN."""
        scores = self.scores(self.bottleneck(out.concepts, known), out.side)
        return replace(out, classes=scores.log_softmax(-1))

    def with_variables(self, out: Outputs, variables: Tensor | None) -> Outputs:
        """Adds clinical variables [M, B, T], as the data holds them, to the end of `out.side`."""
        if self.scaler is None:
            return out
        if variables is None:
            raise TypeError("This model reads clinical variables. Pass them, with NaN if missing.")
        return replace(out, side=joined(out.side, self.scaler(variables)))

    def split(self, side: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The lower head's own side channel, and the clinical variables if there are any."""
        assert side is not None
        if not self.variables:
            return side, None
        return side[..., : -self.variables], side[..., -self.variables :]

    def bottleneck(self, logits: Tensor, known: Tensor | None = None) -> Tensor:
        """The concepts in the form that this head reads."""
        values = logits if self.form == "logits" else logits.sigmoid()
        if self.form == "hard":  # The straight-through estimator
            values = (logits > 0) + (values - values.detach())
        if self.continuous is not None:
            values = torch.where(self.continuous, logits, values)
        return values if known is None else torch.where(known.isnan(), values, known)

    def scores(self, values: Tensor, side: Tensor | None) -> Tensor:
        """Class logits from the bottleneck's values."""
        scores: Tensor = self.classes(self.hidden(joined(values, side)))
        return scores


def joined(*parts: Tensor | None) -> Tensor:
    """Those of `parts` that exist, side by side."""
    found = [part for part in parts if part is not None]
    return found[0] if len(found) == 1 else torch.cat(found, -1)
