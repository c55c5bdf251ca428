"""Which two heads each model has, and the module that joins them."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor, nn

from cbmtune.cbm.config import Stage
from cbmtune.cbm.encoders.patches import Layout
from cbmtune.cbm.heads import ConceptHead, HeadSpec, Lower, Outputs, TargetHead
from cbmtune.cbm.layers import Standardiser
from cbmtune.cbm.plugins import load_plugin
from cbmtune.cbm.readout import Readout
from cbmtune.cbm.variants import autoregressive, embedding, gated, references, side_channels


class Parts(NamedTuple):
    """A model's heads below and above the bottleneck. A user's `model: module:name` names one."""

    lower: Callable[[HeadSpec], Lower] = ConceptHead
    upper: Callable[[HeadSpec], TargetHead] = TargetHead


PARTS = {
    "plain": Parts(),
    "gated": Parts(upper=gated.GatedTarget),
    "embedding": Parts(embedding.ConceptEmbeddings, embedding.MixtureTarget),
    "autoregressive": Parts(autoregressive.LatentCode, autoregressive.ChainTarget),
    "residual": Parts(side_channels.WithResidual, side_channels.ResidualTarget),
    "semi-supervised": Parts(side_channels.TwoBranches, side_channels.SideTarget),
    "direct": Parts(references.BlackBox, references.NoTarget),
    "late": Parts(references.LateFusion, references.NoTarget),
    "forest": Parts(references.Forest, references.NoTarget),
    "random": Parts(references.RandomGuess, references.NoTarget),
    "prior": Parts(references.ConceptPrior),
}


class Heads(nn.Module):
    """The heads that a stage trains.

    The target stage has no lower head. It is fed each subject's stored concept logits and side
    channel, as if they were the features of a single view.
    """

    def __init__(self, plan: HeadSpec, stage: Stage) -> None:
        super().__init__()
        name = plan.config.kind.parts
        parts: Parts = PARTS[name] if name in PARTS else load_plugin(name)
        self.columns = plan.concepts
        self.readout, self.takes_rows = None, True
        """A stack runs the readout beforehand, and feeds the heads its vectors instead of rows."""
        if plan.config.has_readout and stage != "target":
            self.readout = Readout(plan.config, plan.layout or Layout(plan.width), len(plan.seeds))
            plan = replace(plan, width=self.readout.width)
        standardises = plan.config.standardise and stage != "target"
        self.standardiser = Standardiser(len(plan.seeds), plan.width) if standardises else None
        self.lower = None if stage == "target" else parts.lower(plan)
        self.upper = None if stage == "concepts" else parts.upper(plan)

    def forward(
        self,
        views: Tensor,
        present: Tensor,
        dropout: Tensor | None = None,
        known: Tensor | None = None,
        variables: Tensor | None = None,
    ) -> Outputs:
        out = self.concepts(views, present, dropout)
        if self.upper is not None:
            out = self.upper(self.upper.with_variables(out, variables), known)
        return out

    def concepts(self, views: Tensor, present: Tensor, dropout: Tensor | None = None) -> Outputs:
        """Everything below the bottleneck."""
        if self.lower is None:
            logits, side = views[:, :, 0].tensor_split([self.columns], -1)
            return Outputs(logits, side if side.numel() else None)
        if self.readout is not None and self.takes_rows:
            views = self.readout(views.flatten(1, 2)).unflatten(1, views.shape[1:3])
        views = views if self.standardiser is None else self.standardiser(views)
        out: Outputs = self.lower(views, present, dropout)
        return out
