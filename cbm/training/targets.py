"""What the losses compare with: labels, concepts and their weights, learnt from training parts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor

from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.evaluation.scoring import continuous_columns
from cbmtune.cbm.layers import stream
from cbmtune.datasets.dataset import Dataset


@dataclass(frozen=True)
class Targets:
    """A batch's ground truth. Weights include the mean's divisor, and are 0 where it has none."""

    labels: Tensor
    """[..., B, C] one-hot, times the subject's weight."""
    concepts: Tensor
    """[..., B, K]"""
    noisy: Tensor
    """[..., B, K] what the concept loss aims at."""
    concept_weights: Tensor
    """[..., B, K]"""
    signs: Tensor
    """[..., B, K] 1 for a present binary concept, -1 for an absent one, and 0 for any other."""
    pair_weights: Tensor
    """[..., 2] from the function of that name. Both of these are empty where COL is off."""

    def steps(self, part_of_member: Tensor) -> Iterator["Targets"]:
        """From [steps, parts, ...] to one [M, ...] per step."""
        tensors = [getattr(self, field.name) for field in fields(self)]
        if len(part_of_member) > self.labels.shape[1]:  # Otherwise each member has its own part.
            tensors = [tensor.index_select(1, part_of_member) for tensor in tensors]
        return (Targets(*step) for step in zip(*tensors, strict=True))


def pair_weights(signs: Tensor) -> Tensor:
    """COL's weight on an ordered pair of subjects with equal, and with differing, concept values.

    Each is one over the number of such pairs, or 0 if there are none.
    """
    known, net = signs.abs().sum(-2), signs.sum(-2)
    differing = (known.square() - net.square()) / 2
    pairs = torch.stack([known * (known - 1) - differing, differing], -1).sum(-2)
    return pairs.sign() / pairs.clamp(min=1)


@dataclass(frozen=True)
class TrainStats:
    """Everything that is learnt from a training part besides the weights of the network."""

    classes: Array
    """[C] each class's weight."""
    values: Array
    """[2, K] the weight of an absent and of a present concept."""
    centre: Array
    """[K] the mean of a continuous concept; 0 for the others."""
    spread: Array
    """[K] the standard deviation of a continuous concept; 1 for the others."""

    @classmethod
    def of(cls, dataset: Dataset, subjects: Array, weighted: bool) -> "TrainStats":
        concepts, continuous = dataset.concepts[subjects], continuous_columns(dataset.schema)
        members = np.bincount(dataset.labels[subjects], minlength=len(dataset.schema.classes))
        classes = len(subjects) / (len(members) * np.maximum(members, 1))
        counts = np.stack([(concepts == value).sum(0) for value in (0, 1)])
        varied = weighted & counts.all(0) & ~continuous
        numbers = np.ma.masked_invalid(concepts.astype(float))
        spread = numbers.std(0).filled(0)
        return cls(
            classes if weighted else np.ones_like(classes),
            np.where(varied, counts.sum(0) / (2 * np.maximum(counts, 1)), 1),
            np.where(continuous, numbers.mean(0).filled(0), 0),
            np.where(continuous & (spread > 0), spread, 1),
        )


def label_noise(dataset: Dataset, largest: float) -> Array:
    """[N, K] Gaussian noise. Up to ten groups of classes have evenly spaced σ, to `largest`."""
    classes = len(dataset.schema.classes)
    groups = min(classes, 10)
    spread = largest * (dataset.labels * groups // classes + 1) / groups
    noise = stream((), "label noise").standard_normal(dataset.concepts.shape)
    return np.asarray(noise * spread[:, None], np.float32)


class Truth:
    """Builds the targets of many batches at once, for each of a stack's training parts."""

    def __init__(
        self,
        dataset: Dataset,
        balances: Sequence[TrainStats],
        col: bool,
        device: torch.device,
        noise: float = 0.0,
    ) -> None:
        def table(name: str) -> Tensor:
            stacked = np.stack([getattr(balance, name) for balance in balances])
            return torch.tensor(stacked, dtype=torch.float32, device=device)

        self.col = col
        self.noise = torch.tensor(label_noise(dataset, noise), device=device) if noise else None
        self.labels = torch.tensor(dataset.labels, device=device)
        continuous = continuous_columns(dataset.schema)
        signs = (dataset.concepts == 1).astype(np.int8) - (dataset.concepts == 0)
        self.signs = torch.tensor(signs * ~continuous, device=device)
        self.continuous = torch.tensor(continuous, device=device)
        self.numbers = torch.tensor(dataset.concepts, device=device) if continuous.any() else None
        self.classes = torch.diag_embed(table("classes"))
        self.absent, self.present = table("values")[:, :, None].unbind(1)
        self.centre, self.spread = table("centre")[:, None], table("spread")[:, None]
        self.parts = torch.arange(len(balances), device=device)[:, None]

    def __call__(self, subjects: Tensor, real: Tensor) -> Targets:
        """The targets of `subjects` [steps, parts, B], of which `real` are not padding."""
        signs = self.signs.index_select(0, subjects.flatten()).view(*subjects.shape, -1)
        numbers, noise = (None if x is None else x[subjects] for x in (self.numbers, self.noise))
        return self._targets(self.labels[subjects], signs, numbers, noise, real)

    def of_values(self, labels: Tensor, concepts: Tensor, noise: Tensor) -> Targets:
        """The targets of any subjects, from `labels` [steps, parts, B] and values [..., B, K]."""
        signs = ((concepts == 1).float() - (concepts == 0).float()) * ~self.continuous
        noisy = noise if noise.any() else None
        return self._targets(
            labels, signs, concepts, noisy, torch.ones_like(labels, dtype=torch.bool)
        )

    def _targets(
        self,
        classes: Tensor,
        signs: Tensor,
        numbers: Tensor | None,
        noise: Tensor | None,
        real: Tensor,
    ) -> Targets:
        real = real[..., None]
        labels = self.classes[self.parts, classes] * real
        signs = signs.float().mul_(real.float())
        values, known = signs.relu(), signs.abs()
        weights = (values * self.present).addcmul_(known - values, self.absent)
        weights *= labels.sum(-1, keepdim=True)
        if numbers is not None:
            numbers = (numbers - self.centre) / self.spread
            measured = self.continuous & real & ~numbers.isnan()
            values = torch.where(measured, numbers, values)
            known, weights = known + measured, weights + measured
        noisy = values
        if noise is not None:
            noisy = values + noise
            noisy = torch.where(self.continuous, noisy, noisy.clamp(0, 1))
        nothing = labels[:, :, :0]
        return Targets(
            labels / real.sum(-2, keepdim=True).clamp(min=1),
            values,
            noisy,
            weights.div_(known.sum(-2, keepdim=True).clamp(min=1)),
            signs if self.col else nothing,
            pair_weights(signs) if self.col else nothing,
        )
