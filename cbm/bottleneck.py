"""Subjects as a target head sees them. Correcting a concept reruns that head and nothing else."""

from dataclasses import dataclass

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor

from cbmtune.cbm.heads import Outputs, TargetHead
from cbmtune.cbm.inference import Logits
from cbmtune.cbm.metrics import Array
from cbmtune.cbm.scoring import Prediction, continuous_columns
from cbmtune.cbm.targets import Balance
from cbmtune.datasets.schema import Schema

_CERTAIN = 3.0
"""The logit of a concept value that no training subject has."""
_AT_ONCE = 512


class Scale(BaseModel):
    """From a concept's true value to what the target head reads, with a number per column."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    centre: list[float]
    spread: list[float]
    absent: list[float]
    present: list[float]

    @classmethod
    def of(cls, balance: Balance, form: str, logits: Array, truth: Array) -> "Scale":
        """From training subjects. As a logit, a value stands as the median of those who have it."""

        def stand_ins(value: int) -> list[float]:
            if form != "logits":
                return [float(value)] * truth.shape[1]
            medians = np.ma.median(np.ma.masked_array(logits, truth != value), 0)
            return [float(median) for median in medians.filled((2 * value - 1) * _CERTAIN)]

        centre, spread = balance.centre.tolist(), balance.spread.tolist()
        return cls(centre=centre, spread=spread, absent=stand_ins(0), present=stand_ins(1))


def as_prediction(logits: Logits, schema: Schema, scale: Scale | Balance) -> Prediction:
    """Probabilities from logits, and continuous concepts in their own units."""
    concepts = torch.from_numpy(logits.concepts).sigmoid().numpy()
    numbers = (logits.concepts * scale.spread + scale.centre).astype(np.float32)
    return Prediction(
        torch.from_numpy(logits.classes).softmax(-1).numpy(),
        np.where(continuous_columns(schema), numbers, concepts),
    )


@dataclass(frozen=True)
class Bottleneck:
    """`head` is a stack of one, on the CPU, in evaluation mode."""

    head: TargetHead
    logits: Logits
    schema: Schema
    scale: Scale

    @torch.no_grad()
    def decide(self, known: Array | None = None) -> Prediction:
        """The prediction when `known` [K] or [n, K] replaces the concepts where it is not NaN."""
        logits, scale = self.logits, self.scale
        known = np.broadcast_to(np.nan if known is None else known, logits.concepts.shape)
        unknown = np.isnan(known)
        if not unknown.all():
            values = np.where(known == 1, scale.present, scale.absent)
            numbers = (known - scale.centre) / scale.spread
            values = np.where(continuous_columns(self.schema) | unknown, numbers, values)
            parts = [slice(start, start + _AT_ONCE) for start in range(0, len(known), _AT_ONCE)]
            outs = [self.head(_outputs(logits.of(part)), _tensor(values[part])) for part in parts]
            concepts = torch.cat([out.concepts[0] for out in outs]).numpy()
            classes = torch.cat([out.classes[0] for out in outs]).numpy()
            logits = Logits(concepts, logits.side, classes, logits.dropped)
        own = as_prediction(logits, self.schema, scale)
        return Prediction(own.classes, np.where(unknown, own.concepts, known).astype(np.float32))

    def weights(self) -> Array:
        """[n, K] each concept's |weight|, summed over the classes; for a deep head, |gradient|."""
        out = _outputs(self.logits)
        with torch.enable_grad():
            values = self.head.bottleneck(out.concepts).requires_grad_()
            totals = self.head.scores(values, out.side).sum((0, 1))
            each = (torch.autograd.grad(total, values, retain_graph=True)[0] for total in totals)
            return np.asarray(sum(gradient[0].abs() for gradient in each))


def _tensor(values: Array) -> Tensor:
    return torch.tensor(values, dtype=torch.float32)[None]


def _outputs(logits: Logits) -> Outputs:
    return Outputs(_tensor(logits.concepts), _tensor(logits.side) if logits.side.size else None)
