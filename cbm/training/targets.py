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
    """A batch's truth. Weights hold the batch mean's divisor, and are 0 on padding and blanks."""

    labels: Tensor
    """[..., B, C] one-hot, times the subject's weight."""
    concepts: Tensor
    """[..., B, K]"""
    noisy: Tensor
    """[..., B, K] what the concept loss aims at."""
    concept_weights: Tensor
    """[..., B, K]"""
    pairs: Tensor
    """[..., 2, B * B] from `pair_weights`, or empty where COL is off."""

    def steps(self, part_of_member: Tensor) -> Iterator["Targets"]:
        """From [steps, parts, ...] to one [M, ...] per step."""
        tensors = (getattr(self, f.name).index_select(1, part_of_member) for f in fields(self))
        return (Targets(*step) for step in zip(*tensors, strict=True))


def pair_weights(present: Tensor, absent: Tensor) -> Tensor:
    """COL's weights on ordered pairs of subjects, for equal and for differing concept values.

    From two indicators [..., B, K] to [..., 2, B * B]. Each row sums to 1, or to 0 with no pairs.
    """
    mixed = present @ absent.mT
    counts = torch.stack([present @ present.mT + absent @ absent.mT, mixed + mixed.mT], -3)
    counts.diagonal(dim1=-2, dim2=-1).zero_()
    counts = counts.flatten(-2)
    return counts / counts.sum(-1, keepdim=True).clamp_(min=1)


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
        self.concepts = torch.tensor(dataset.concepts, device=device)
        self.continuous = torch.tensor(continuous_columns(dataset.schema), device=device)
        self.classes = torch.diag_embed(table("classes"))
        self.absent, self.present = table("values")[:, :, None].unbind(1)
        self.centre, self.spread = table("centre")[:, None], table("spread")[:, None]
        self.parts = torch.arange(len(balances), device=device)[:, None]

    def __call__(self, subjects: Tensor, real: Tensor) -> Targets:
        """The targets of `subjects` [steps, parts, B], of which `real` are not padding."""
        real = real[..., None]
        labels = self.classes[self.parts, self.labels[subjects]] * real
        concepts = self.concepts[subjects]
        known = real & ~concepts.isnan()
        balanced = labels.sum(-1, keepdim=True) * torch.where(
            concepts == 1, self.present, self.absent
        )
        weights = torch.where(self.continuous, 1.0, balanced) * known
        binary = known & ~self.continuous
        noisy = values = ((concepts - self.centre) / self.spread).nan_to_num()
        if self.noise is not None:
            noisy = values + self.noise[subjects]
            noisy = torch.where(self.continuous, noisy, noisy.clamp(0, 1))
        return Targets(
            labels / real.sum(-2, keepdim=True).clamp(min=1),
            values,
            noisy,
            weights / known.sum(-2, keepdim=True).clamp(min=1),
            pair_weights((binary & (concepts == 1)).float(), (binary & (concepts == 0)).float())
            if self.col
            else labels[:, :, :0],
        )
