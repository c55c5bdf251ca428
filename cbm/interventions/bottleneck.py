"""Cached concept logits, with the target head that reads them.

An intervention runs that head again, and nothing else.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict
from scipy.special import expit, softmax
from torch import Tensor, nn

from cbmtune.cbm.config import Config
from cbmtune.cbm.evaluation.calibration import FLOOR, Calibrator
from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.evaluation.scoring import Prediction, continuous_columns
from cbmtune.cbm.heads import Outputs, TargetHead
from cbmtune.cbm.parts import Heads
from cbmtune.cbm.registry import SET_LOGIT
from cbmtune.cbm.training.inference import Logits
from cbmtune.cbm.training.stack import Stack
from cbmtune.cbm.training.targets import TrainStats
from cbmtune.cbm.variants.autoregressive import ChainTarget
from cbmtune.datasets.schema import Schema

_CERTAIN = 3.0
"""The logit of a concept value that no training subject has."""
_MOST_GAIN = 20.0
_AT_ONCE = 512


class Scale(BaseModel):
    """What the target head reads when a concept is set by hand. Each list has one item a column.

    A continuous concept is standardised by `centre` and `spread`. Any other becomes `absent` or
    `present`.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    centre: list[float]
    spread: list[float]
    absent: list[float]
    present: list[float]
    mean: list[float] | None = None
    """What the head reads of the average training subject. Models of version 0.1 lack it."""
    error: list[float] | None = None
    """A continuous concept's root mean square error in training, in standard deviations."""

    @property
    def errors(self) -> Array:
        """`error` in each concept's own unit."""
        return np.multiply(self.spread, self.error or 1)

    def inputs(self, known: Tensor, schema: Schema) -> Tensor:
        """Concept values [..., K] as the head reads them, and NaN where they are NaN."""
        tensor = known.new_tensor
        values = torch.where(known == 1, tensor(self.present), tensor(self.absent))
        numbers = (known - tensor(self.centre)) / tensor(self.spread)
        return torch.where(_continuous(schema) | known.isnan(), numbers, values)

    def values(self, logits: Tensor, known: Tensor, schema: Schema) -> Tensor:
        """[..., K] probabilities, or numbers in their own units. What is `known` stands instead."""
        numbers = logits * logits.new_tensor(self.spread) + logits.new_tensor(self.centre)
        predicted = torch.where(_continuous(schema), numbers, logits.sigmoid())
        return torch.where(known.isnan(), predicted, known)

    @classmethod
    def of(cls, stats: TrainStats, config: Config, logits: Array, truth: Array) -> "Scale":
        """From training subjects' predicted logits and true values [n, K]."""
        if config.kind.parts == "gated":
            values = np.repeat([[-SET_LOGIT], [SET_LOGIT]], truth.shape[1], 1)
        elif config.bottleneck == "logits":
            values = _intervention_values(logits, truth)
        elif config.bottleneck == "hard" or config.teacher_forcing(config.stages[-1]):
            values = np.repeat([[0], [1]], truth.shape[1], 1)
        else:  # Its head may never have seen a probability near 0 or 1.
            values = _intervention_values(expit(logits), truth).clip(0, 1)
        absent, present = values.tolist()
        centre, spread = stats.centre.tolist(), stats.spread.tolist()
        continuous = (stats.centre != 0) | (stats.spread != 1)
        read = {"logits": logits, "hard": logits > 0}.get(config.bottleneck, expit(logits))
        misses = np.ma.masked_invalid((truth - stats.centre) / stats.spread - logits)
        return cls(
            centre=centre,
            spread=spread,
            absent=absent,
            present=present,
            mean=np.where(continuous, logits, read).mean(0, float).tolist(),
            error=(np.sqrt((misses**2).mean(0).filled(1)) * continuous).tolist(),
        )


def _intervention_values(logits: Array, truth: Array) -> Array:
    """[2, K] the logits, or probabilities, that stand for an absent and for a present concept.

    The mean logits of those who have each value rank subjects well. But they lie the closer
    together the harder concepts are to predict, so that a corrected subject would look like an
    average one, and get the commonest class. One gain for all concepts therefore moves them apart,
    until corrected logits vary as much as predicted ones, in the directions in which those vary.
    """
    has = np.stack([truth == 0, truth == 1])
    known, counts = has.any(0), has.sum(1)
    known &= (known | np.isnan(truth)).all(0)  # A continuous concept has no part in it.
    centre = np.sum(logits * known, 0, float) / np.maximum(known.sum(0), 1)
    predicted = (logits - centre) * known
    offsets = (has * predicted).sum(1) / np.maximum(counts, 1)
    corrected = (has * offsets[:, None]).sum(0)
    directions = predicted.T @ predicted
    wanted, reached = (directions**2).sum(), (directions * (corrected.T @ corrected)).sum()
    gain = min(np.sqrt(wanted / reached), _MOST_GAIN) if reached > 0 else 1
    return np.where(counts > 0, centre + gain * offsets, [[-_CERTAIN], [_CERTAIN]])


def as_prediction(logits: Logits, schema: Schema, scale: Scale | TrainStats) -> Prediction:
    """Probabilities from logits, and continuous concepts in their own units."""
    concepts = expit(logits.concepts)
    numbers = (logits.concepts * scale.spread + scale.centre).astype(np.float32)
    return Prediction(
        softmax(logits.classes, -1),
        np.where(continuous_columns(schema), numbers, concepts),
    )


@dataclass(frozen=True)
class Bottleneck:
    """One model's logits for n subjects. `head` is a stack of one, on the CPU, in eval mode."""

    head: TargetHead
    logits: Logits
    schema: Schema
    scale: Scale

    @classmethod
    def of(cls, stack: Stack, member: int, everyone: Logits, subjects: Array) -> "Bottleneck":
        """Some subjects before a member's target head, from its answers for all subjects."""
        train = stack.members[member].subjects
        return cls.scaled_on(stack, member, train, everyone.concepts[train], everyone.of(subjects))

    @classmethod
    def scaled_on(
        cls, stack: Stack, member: int, train: Array, train_logits: Array, logits: Logits
    ) -> "Bottleneck":
        """`logits` before a member's target head, with the `Scale` of these training subjects."""
        own = stack.members[member]
        heads = Heads(replace(stack.plan, seeds=[own.seed]), "target").eval()
        heads.load_state_dict(
            {n: w.cpu() for n, w in stack.weights(member).items() if n.startswith("upper.")}
        )
        truth = stack.dataset.concepts[train]
        scale = Scale.of(stack.balance(member), own.config, train_logits, truth)
        assert heads.upper is not None
        return cls(heads.upper, logits, stack.dataset.schema, scale)

    @property
    def dropped(self) -> Array:
        return self.logits.dropped

    def predict(self, known: Array | None = None) -> Prediction:
        """This member's own prediction, with no calibration."""
        return Ensemble([self], Calibrator()).predict(known)

    def as_inputs(self, known: Array) -> Tensor:
        return self.scale.inputs(_double(known), self.schema).float()

    def inputs(self, known: Array | None) -> Tensor:
        """[n, K] what the head reads. For CBM-AR, which reads samples, it is their mean."""
        given = None if known is None else self.as_inputs(known)
        if isinstance(self.head, ChainTarget):
            p = self.predict(known).concepts
            return torch.where(
                torch.from_numpy(continuous_columns(self.schema)), self.as_inputs(p), _tensor(p)[0]
            )
        return self.head.bottleneck(_tensor(self.logits.concepts)[0], given)

    def mean_inputs(self) -> Tensor:
        """[K] those of the average training subject, or else midway between absent and present."""
        scale = self.scale
        midway = np.mean([scale.absent, scale.present], 0) * ~continuous_columns(self.schema)
        return _tensor(np.asarray(scale.mean or midway))[0]

    @property
    def variables(self) -> Tensor:
        """[n, T] the clinical variables as the head reads them, where 0 is the training mean."""
        side = _tensor(self.logits.side)[0]
        return side[:, side.shape[1] - self.head.variables :]

    def class_logits(self, inputs: Tensor) -> Tensor:
        """[n, C] from `inputs` [n, K], or [n, K + T] to replace the clinical variables too.

        A lone subject's side channel goes with every row.
        """
        values, variables = inputs[None].tensor_split([len(self.schema.columns)], -1)
        side = _outputs(self.logits).side
        if side is not None:
            kept = side[..., : side.shape[-1] - variables.shape[-1]]
            side = torch.cat([kept.expand(1, len(inputs), -1), variables], -1)
        return self.head.scores(values, side)[0]

    def predict_hard(self) -> Prediction:
        """The prediction when the head reads each concept rounded to 0 or 1.

        A head that reads logits has no 0 or 1, and gets what a correction would give it.
        """
        soft, count = self.predict().concepts, len(self.schema.columns)
        rounded = np.where(continuous_columns(self.schema), np.nan, soft > 0.5)
        ends = {"absent": [0.0] * count, "present": [1.0] * count}
        scale = self.scale if self.head.form == "logits" else self.scale.model_copy(update=ends)
        return Prediction(replace(self, scale=scale).predict(rounded).classes, soft)

    def weights(self) -> Array:
        """[n, K] each concept's |weight|, summed over the classes; for a deep head, |gradient|."""
        out = _outputs(self.logits)
        with torch.enable_grad():
            values = self.head.bottleneck(out.concepts).requires_grad_()
            totals = self.head.scores(values, out.side).sum((0, 1))
            each = (torch.autograd.grad(total, values, retain_graph=True)[0] for total in totals)
            return np.asarray(sum(gradient[0].abs() for gradient in each))


class TargetHeads(nn.Module):
    """What lies above the bottleneck: corrections, target heads, calibration and the mean."""

    def __init__(
        self,
        heads: Sequence[TargetHead],
        scales: Sequence[Scale],
        schema: Schema,
        calibrator: Calibrator,
    ) -> None:
        super().__init__()
        self.heads, self.registered = heads, nn.ModuleList(heads)
        self.scales, self.schema, self.calibrator = scales, schema, calibrator

    def forward(self, outs: Sequence[Outputs], known: Tensor) -> tuple[Tensor, Tensor]:
        """Class probabilities and concept values [1, n, ...], in the type of `known` [1, n, K].

        `outs` are each member's outputs without corrections.
        """
        is_corrected = torch.compiler.is_exporting() or not known.isnan().all()
        classes, concepts = [], []
        for head, scale, out in zip(self.heads, self.scales, outs, strict=True):
            if is_corrected:
                out = head(out, scale.inputs(known, self.schema).float())
            assert out.classes is not None
            classes.append(out.classes.to(known.dtype).softmax(-1))
            concepts.append(scale.values(out.concepts.to(known.dtype), known, self.schema))
        answer = calibrated_mean(torch.stack(classes), self.calibrator, known)
        return answer, torch.stack(concepts).mean(0)


@dataclass(frozen=True)
class Ensemble:
    """The members' bottlenecks for the same subjects. Answers are calibrated, then averaged."""

    members: Sequence[Bottleneck]
    decision: Calibrator

    @property
    def schema(self) -> Schema:
        return self.members[0].schema

    @property
    def dropped(self) -> Array:
        return _mean([member.dropped for member in self.members])

    def of(self, subjects: Array) -> "Ensemble":
        members = [replace(own, logits=own.logits.of(subjects)) for own in self.members]
        return replace(self, members=members)

    @torch.no_grad()
    def predict(self, known: Array | None = None) -> Prediction:
        """The prediction when `known` [K] or [n, K] replaces the concepts where it is not NaN."""
        members = self.members
        heads, scales = [own.head for own in members], [own.scale for own in members]
        targets = TargetHeads(heads, scales, self.schema, self.decision)
        known = np.broadcast_to(
            np.nan if known is None else known, members[0].logits.concepts.shape
        )
        parts = [slice(start, start + _AT_ONCE) for start in range(0, len(known) or 1, _AT_ONCE)]
        each = (
            targets([_outputs(own.logits.of(part)) for own in members], _double(known[None, part]))
            for part in parts
        )
        classes, concepts = (torch.cat(own, 1)[0] for own in zip(*each, strict=True))
        return Prediction(self._rounded(classes), concepts.float().numpy())

    def predict_hard(self) -> Prediction:
        each = [member.predict_hard() for member in self.members]
        classes = calibrated_mean(_double([own.classes for own in each]), self.decision, None)
        return Prediction(self._rounded(classes), _mean([own.concepts for own in each]))

    def _rounded(self, classes: Tensor) -> Array:
        """Only calibrated probabilities, which meet a threshold, stay in float64."""
        return (classes if self.decision.calibration else classes.float()).numpy()

    def weights(self) -> Array:
        return _mean([member.weights() for member in self.members])


def calibrated_mean(probabilities: Tensor, decision: Calibrator, known: Tensor | None) -> Tensor:
    """From the members' probabilities [M, ..., C] to the model's, given what is set [..., K]."""
    if decision.calibration:
        probabilities = calibrated(probabilities.clamp(min=FLOOR).log(), decision, known)
    return probabilities.mean(0)


def calibrated(logs: Tensor, decision: Calibrator, known: Tensor | None) -> Tensor:
    """Probabilities from log-probabilities."""
    if (own := decision.calibration) is None:
        return logs.softmax(-1)
    changed = own.slope * logs + logs.new_tensor(own.offsets)
    if decision.fades and known is not None:
        changed = logs + (changed - logs) * known.isnan().to(logs.dtype).mean(-1, keepdim=True)
    return changed.softmax(-1)


def _continuous(schema: Schema) -> Tensor:
    return torch.tensor(continuous_columns(schema))


def _double(values: Array | list[Array]) -> Tensor:
    return torch.from_numpy(np.array(values, float))


def _mean(arrays: Sequence[Array]) -> Array:
    """The mean, summed in float64 so that the mean of equal values is exactly that value."""
    return np.asarray(np.mean(arrays, 0, float), arrays[0].dtype)


def _tensor(values: Array) -> Tensor:
    return torch.tensor(values, dtype=torch.float32)[None]


def _outputs(logits: Logits) -> Outputs:
    side = _tensor(logits.side) if logits.side.shape[1] else None
    return Outputs(_tensor(logits.concepts), side, classes=_tensor(logits.classes))
