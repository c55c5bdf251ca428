"""The one training loop. It trains a stack of models; a large model is a stack of one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from cbmtune.cbm.batches import Batches, Member
from cbmtune.cbm.config import Stage
from cbmtune.cbm.encoders import Encoder
from cbmtune.cbm.feed import Feed, Inputs, Views
from cbmtune.cbm.heads import Heads, Outputs
from cbmtune.cbm.layers import stream
from cbmtune.cbm.losses import Loss
from cbmtune.cbm.metrics import Array
from cbmtune.cbm.optimiser import Adam, Pace
from cbmtune.cbm.pretrained import Pretrained
from cbmtune.cbm.targets import Balance
from cbmtune.datasets.dataset import Dataset


@dataclass(frozen=True)
class Logits:
    """One member's raw answers for n subjects."""

    concepts: Array
    """[n, K]"""
    classes: Array
    """[n, C], or [n, 0] from a concept stage."""


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Stack:
    """Members that share a `Config.stack_key`, with their optimiser and their place in training.

    `encoder` is the part that is trained; where it is None, the feed holds finished vectors.
    """

    def __init__(
        self,
        members: Sequence[Member],
        stage: Stage,
        dataset: Dataset,
        feed: Feed,
        encoder: Encoder | None = None,
    ) -> None:
        assert encoder is None or len(members) == 1
        self.members, self.stage, self.dataset = list(members), stage, dataset
        self.feed, self.encoder = feed, encoder
        width = feed.rows.shape[1] if encoder is None else encoder.width
        seeds, configs = [m.seed for m in members], [m.config for m in members]
        self.heads = Heads(configs[0], stage, dataset.schema, seeds, width).to(feed.device)
        shared = 0 if self.heads.lower is None else self.heads.lower.width
        self.batches = Batches(members, stage, dataset, feed, shared)
        self.loss = Loss(configs, stage, self.batches.truth.continuous)
        self.optimisers = [Adam(list(self.heads.parameters()))]
        if encoder is not None:
            self.optimisers.append(Adam([p for p in encoder.parameters() if p.requires_grad]))
        self.epoch = self.step = 0
        self.loss_sum = torch.zeros(len(members), device=feed.device)

    @classmethod
    def on_views(
        cls, members: Sequence[Member], stage: Stage, inputs: Inputs, pretrained: Pretrained
    ) -> "Stack":
        """A joint or a concept stage."""
        config = members[0].config
        encoder = None if config.finetune == "none" else inputs.encoder(config, pretrained)
        return cls(members, stage, inputs.dataset, inputs.feed(config, pretrained), encoder)

    @classmethod
    def on_concepts(
        cls, members: Sequence[Member], inputs: Inputs, concepts: Sequence[Array]
    ) -> "Stack":
        """A target stage, given each member's concept logits [N, K]."""
        feed = Feed(np.concatenate(concepts), np.arange(len(inputs.dataset) + 1), inputs.device)
        members = [replace(member, copy=copy) for copy, member in enumerate(members)]
        return cls(members, "target", inputs.dataset, feed)

    def steps(self) -> Iterator[None]:
        """Train to the end of the current epoch, pausing after each step but the last."""
        if self.step == 0:
            self.loss_sum.zero_()
        self._set_paces()
        if self.encoder is not None:
            self.encoder.train()
        last = max(member.steps for member in self.members)
        for batch in self.feed.ahead(islice(self.batches.epoch(self.epoch), self.step, None)):
            out = self._forward(batch.views, batch.dropout, self._generator())
            loss = self.loss(out, batch.targets)
            loss.sum().backward()  # type: ignore[no-untyped-call]
            for optimiser in self.optimisers:
                optimiser.step(self.step)
            self.loss_sum += loss.detach()
            self.step += 1
            if self.step < last:
                yield
        self.epoch, self.step = self.epoch + 1, 0

    def train(self, epochs: int) -> None:
        """Train until `epochs` are done."""
        while self.epoch < epochs:
            for _ in self.steps():
                pass

    def losses(self) -> list[float]:
        """Each member's mean loss in the epoch that has just ended."""
        totals = self.loss_sum.tolist()
        return [total / member.steps for total, member in zip(totals, self.members, strict=True)]

    def balance(self, member: int) -> Balance:
        return self.batches.balances[int(self.batches.part_of[member])]

    @torch.no_grad()
    def predict(self, subjects: Sequence[Array]) -> list[Logits]:
        """Each member's answers for its own list of subjects."""
        table = np.full((len(subjects), max(map(len, subjects))), -1)
        for row, own in zip(table, subjects, strict=True):
            row[: len(own)] = own
        at_once = 512
        if self.encoder is not None:
            self.encoder.eval()
            at_once = max(32, self.batches.batch)
        parts = (table[:, start : start + at_once] for start in range(0, table.shape[1], at_once))
        feeding = self.feed.ahead(self.feed.gather(part, self.batches.copies) for part in parts)
        outs = [self._forward(views) for views in feeding]
        concepts = torch.cat([out.concepts for out in outs], 1).cpu().numpy()
        classes = concepts[..., :0]
        if self.heads.upper is not None:
            classes = torch.cat([o.classes for o in outs if o.classes is not None], 1).cpu().numpy()
        return [Logits(concepts[i, : len(s)], classes[i, : len(s)]) for i, s in enumerate(subjects)]

    def weights(self, member: int) -> dict[str, Tensor]:
        """What training has changed in one member, as a stack of one."""
        heads = {name: value[member, None] for name, value in self.heads.state_dict().items()}
        return heads | ({} if self.encoder is None else self.encoder.trained_state())

    def state(self) -> dict[str, Tensor]:
        """All that is needed to continue. The tensors are the stack's own, not copies."""
        state = dict(self.heads.state_dict()) | {"loss_sum": self.loss_sum}
        if self.encoder is not None:
            state |= self.encoder.trained_state()
        for group, optimiser in enumerate(self.optimisers):
            for number, moment in enumerate(optimiser.means + optimiser.squares):
                state[f"adam.{group}.{number}"] = moment
        return state

    def restore(self, state: Mapping[str, Tensor], epoch: int, step: int) -> None:
        for name, tensor in self.state().items():
            tensor.copy_(state[name])
        self.epoch, self.step = epoch, step

    def only(self, kept: Sequence[int]) -> "Stack":
        """A stack of some of the members, where they stand."""
        if len(kept) == len(self.members):
            return self
        smaller = Stack([self.members[i] for i in kept], self.stage, self.dataset, self.feed)
        state = {name: tensor[list(kept)] for name, tensor in self.state().items()}
        smaller.restore(state, self.epoch, self.step)
        return smaller

    def _set_paces(self) -> None:
        paces = [
            Pace(
                m.config.rate(self.stage, self.epoch),
                m.config.weight_decay,
                self.epoch * m.steps,
                m.steps,
            )
            for m in self.members
        ]
        self.optimisers[0].begin(paces, self.step)
        if self.encoder is not None:
            rate = paces[0].rate * self.members[0].config.encoder_lr_scale
            self.optimisers[1].begin([replace(paces[0], rate=rate)], self.step)

    def _generator(self) -> torch.Generator | None:
        """Seeds the step's augmentation, and any dropout within a trained encoder."""
        if self.encoder is None:
            return None
        device = self.feed.device
        generator = torch.default_generator
        if device.type == "cuda":
            generator = torch.cuda.default_generators[device.index or 0]
        seed = stream(self.members[0].seed, "encoder", self.epoch, self.step).integers(2**62)
        return generator.manual_seed(int(seed))

    def _forward(
        self, views: Views, dropout: Tensor | None = None, generator: torch.Generator | None = None
    ) -> Outputs:
        vectors = views.rows if self.encoder is None else self.encoder(views.rows, generator)
        out: Outputs = self.heads(views.arrange(vectors), views.present, dropout)
        return out
