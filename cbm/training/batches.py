"""An epoch's batches for a stack. Each is a function of a member's seed and the epoch alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cbmtune.cbm.config import Config, Stage
from cbmtune.cbm.devices import send
from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.layers import Seed, stream
from cbmtune.cbm.training.loader import FeatureLoader, Views
from cbmtune.cbm.training.targets import Targets, TrainStats, Truth
from cbmtune.datasets.dataset import Dataset

_BLOCK_VALUES = 2**19
"""Targets are built for as many steps at once as hold about this many numbers."""


@dataclass(frozen=True, eq=False)
class Member:
    """One model of a stack. Members of one seed have the same training subjects."""

    config: Config
    subjects: Array
    seed: Seed
    copy: int = 0
    """The copy of the feed that it reads."""

    @property
    def steps(self) -> int:
        return -(-len(self.subjects) // self.config.batch)


@dataclass(frozen=True)
class Batch:
    views: Views
    targets: Targets
    dropout: Tensor | None
    known: Tensor | None
    """[M, B, K] the true concept values for teacher forcing, and NaN elsewhere."""


def epoch_order(member: Member, epoch: int, view_counts: Array) -> Array:
    """[steps, batch] subjects, -1 where empty.

    Subjects are dealt like cards, so batches differ in size by one at most. They are dealt in order
    of their number of views, so batches also hold nearly equal numbers of views, and come in the
    same few shapes in every epoch.
    """
    shuffled = stream(member.seed, "order", epoch).permutation(member.subjects)
    counts = view_counts[shuffled]
    order = np.full(member.steps * member.config.batch, -1)
    order[: len(shuffled)] = shuffled[np.argsort(-counts, kind="stable")]
    batches = order.reshape(-1, member.steps).T
    if counts.min() == counts.max():
        return batches
    # All seeds shuffle their batches alike, so that a stack meets its long subjects in one step.
    return batches[np.argsort(stream((), "steps", epoch).random(member.steps))]


class Batches:
    """Members of one seed see the same batches, which makes comparisons between them paired.

    Weights and scales are those of the `trained` members, who differ only for an inner split.
    """

    def __init__(
        self,
        members: Sequence[Member],
        stage: Stage,
        dataset: Dataset,
        feed: FeatureLoader,
        shared: int,
        trained: Sequence[Member],
    ) -> None:
        by_seed = {member.seed: member for member in members}
        self.parts, self.feed, device = list(by_seed.values()), feed, feed.device
        self.part_of = np.array([list(by_seed).index(member.seed) for member in members])
        self.copies = np.array([member.copy for member in members])[:, None]
        self.balances = [
            TrainStats.of(dataset, p.subjects, p.config.class_weights)
            for p in {member.seed: member for member in trained}.values()
        ]
        config = members[0].config
        lower = [member.config for member in members if stage != "target"]
        self.truth = Truth(
            dataset, self.balances, any(c.gamma for c in lower), device, config.concept_noise
        )
        self.teacher_forcing = config.teacher_forcing(stage)
        self.shared = shared if any(config.dropout for config in lower) else 0
        self.rates = torch.tensor([config.dropout for config in lower], device=device)
        self.batch = members[0].config.batch
        columns = len(dataset.schema.columns) + len(dataset.schema.classes)
        per_step = len(members) * self.batch * (2 * self.batch + 2 * columns + self.shared)
        self.block = max(1, _BLOCK_VALUES // per_step)

    def epoch(self, epoch: int) -> Iterator[Batch]:
        orders = [epoch_order(part, epoch, self.feed.counts) for part in self.parts]
        order = np.full((max(map(len, orders)), len(orders), self.batch), -1)
        for part, own in enumerate(orders):
            order[: len(own), part] = own
        order = order[..., : (order >= 0).sum(-1).max()]
        streams = [stream(part.seed, "dropout", epoch) for part in self.parts]
        coins = [stream(part.seed, "taught", epoch) for part in self.parts if self.teacher_forcing]
        subjects, device = np.maximum(order, 0), self.feed.device
        copies, part_of = self._copies(epoch, subjects), send(self.part_of, device)
        for start in range(0, len(order), self.block):
            block = slice(start, start + self.block)
            real = order[block] >= 0
            targets = self.truth(send(subjects[block], device), send(real, device)).steps(part_of)
            masks = self._dropout(streams, len(real), real.shape[2], part_of)
            for step, (truth, mask) in enumerate(zip(targets, masks, strict=True), start):
                own = order[step, self.part_of]
                known = self._known(coins, truth, part_of) if coins else None
                yield Batch(self.feed.gather(own, copies[step]), truth, mask, known)

    def _known(self, streams: list[np.random.Generator], truth: Targets, part_of: Tensor) -> Tensor:
        _, width, columns = truth.concepts.shape
        coins = np.stack([own.random((self.batch, columns))[:width] for own in streams])
        teacher_forcing = send(coins < self.teacher_forcing, self.feed.device).index_select(
            0, part_of
        )
        return torch.where(teacher_forcing & (truth.concept_weights > 0), truth.concepts, torch.nan)

    def _copies(self, epoch: int, subjects: Array) -> Array:
        """[steps, M, B or 1] the copy of the feed that each subject is read from."""
        if not self.feed.draws:
            return np.broadcast_to(self.copies, (len(subjects), *self.copies.shape))
        shape = len(self.feed.counts)
        drawn = [
            stream(p.seed, "draws", epoch).integers(self.feed.draws, size=shape) for p in self.parts
        ]
        own = np.stack(drawn)[self.part_of[:, None], subjects[:, self.part_of]]
        return np.asarray(self.copies + 1 + own)

    def _dropout(
        self, streams: list[np.random.Generator], steps: int, width: int, part_of: Tensor
    ) -> Sequence[Tensor | None]:
        if not self.shared:
            return [None] * steps
        shape = (steps, self.batch, self.shared)
        noise = np.stack([own.random(shape, np.float32)[:, :width] for own in streams], 1)
        rates = self.rates[:, None, None]
        kept = send(noise, self.feed.device).index_select(1, part_of) >= rates
        return (kept / (1 - rates)).unbind()
