"""The one training loop. It trains a stack of models; a large model is a stack of one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from cbmtune.cbm.config import Stage
from cbmtune.cbm.encoders.encoder import Encoders
from cbmtune.cbm.encoders.patches import Layout
from cbmtune.cbm.encoders.pretrained import Pretrained
from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.fusion import ByName
from cbmtune.cbm.heads import HeadSpec
from cbmtune.cbm.layers import Seed, stream
from cbmtune.cbm.parts import Heads
from cbmtune.cbm.plugins import is_import_path
from cbmtune.cbm.training.batches import Batch, Batches, Member
from cbmtune.cbm.training.closed_form import solve_ridge
from cbmtune.cbm.training.cuda_graphs import GraphedSteps, graphs_wanted
from cbmtune.cbm.training.early_stopping import EarlyStopping, inner_split
from cbmtune.cbm.training.ema import WeightEma
from cbmtune.cbm.training.features import FeatureCache
from cbmtune.cbm.training.inference import Logits, infer
from cbmtune.cbm.training.linear import Affine
from cbmtune.cbm.training.loader import FeatureLoader, Views
from cbmtune.cbm.training.losses import Loss
from cbmtune.cbm.training.named_views import usual_views
from cbmtune.cbm.training.optimiser import ParamGroup, create_optimiser
from cbmtune.cbm.training.problem import Problem, Weights
from cbmtune.cbm.training.readings import Fitted
from cbmtune.cbm.training.targets import TrainStats
from cbmtune.cbm.training.true_concepts import true_concept_head
from cbmtune.datasets.dataset import Dataset

_PREDICTION_VALUES = 2**22
"""Heads predict for as many subjects at once as make their widest activation about this large."""


class Stack:
    """Members that share a `Config.stack_key`, with their optimiser and their place in training.

    `encoder` is the part that is trained; where it is None, the feed holds finished vectors.
    """

    def __init__(
        self,
        members: Sequence[Member],
        stage: Stage,
        dataset: Dataset,
        feed: FeatureLoader,
        encoder: Encoders | None = None,
        layout: Layout | None = None,
    ) -> None:
        assert encoder is None or len(members) == 1
        self.members, self.stage, self.dataset = list(members), stage, dataset
        self.feed, self.encoder, config = feed, encoder, members[0].config
        width = feed.rows.shape[1] if encoder is None else encoder.width
        self.plan = HeadSpec(config, dataset.schema, [m.seed for m in members], width, layout)
        self.heads = Heads(self.plan, stage).to(feed.device)
        self.heads.takes_rows = False
        self._read: Callable[[Sequence[Fitted]], FeatureLoader] | None = None
        self.scaler = None if self.heads.upper is None else self.heads.upper.scaler
        if self.scaler is not None:
            self.feed = feed = feed.with_variables(dataset.variables)
            for index, member in enumerate(members):
                self.scaler.fit(index, dataset.variables[member.subjects])
        shared = 0 if self.heads.lower is None else self.heads.lower.width
        self.patience, self.watched = (
            EarlyStopping(len(members), config.plateau, config.patience),
            None,
        )
        if config.plateau or config.patience:
            members, inner = zip(*(inner_split(m, dataset.groups) for m in members), strict=True)
            self.watched = Batches(inner, stage, dataset, feed, 0, members)
        self.batches = Batches(members, stage, dataset, feed, shared, members)
        self.lengths = [member.steps for member in members]
        self.loss = Loss([m.config for m in members], stage, self.batches.truth.continuous)
        self.optimisers = [
            create_optimiser(
                [p for p in part.parameters() if p.requires_grad], len(members), config.optimiser
            )
            for part in (self.heads, encoder)
            if part is not None
        ]
        self.ema = None
        if encoder is not None and config.average:
            self.ema = WeightEma(list(self.weights(0).values()))
        self.graphs = None
        if feed.device.type == "cuda":
            # A graph would freeze any branching in a user's own code.
            own_code = any(map(is_import_path, (config.model, config.encoder)))
            self.graphs = GraphedSteps(graphs_wanted() and not own_code)
        self.epoch = self.step = 0
        self.loss_sum = torch.zeros(len(members), device=feed.device)

    @staticmethod
    def on_views(
        members: Sequence[Member], stage: Stage, inputs: FeatureCache, pretrained: Pretrained
    ) -> "Stack":
        """A joint or a concept stage."""
        config = members[0].config
        encoder = None if config.finetune == "none" else inputs.encoder(config, pretrained)
        kind = _Solved if config.kind.solver else Stack
        if config.has_readout:
            stack = kind._on_readings(members, stage, inputs, pretrained)
        else:
            stack = kind(members, stage, inputs.dataset, inputs.feed(config, pretrained), encoder)
        if isinstance(stack, _Solved):
            stack.clip = pretrained.clip
        if (standardiser := stack.heads.standardiser) is not None:
            parts = {member.seed: (member.subjects, member.copy) for member in stack.members}
            moments = {seed: stack.feed.moments(*part) for seed, part in parts.items()}
            for index, member in enumerate(members):
                standardiser.fit(index, *moments[member.seed])
        if config.fuses_by_name and encoder is None:
            stack._fit_usual_views()
        return stack._started()

    def _started(self) -> "Stack":
        """With `warm_start`, its target heads become the true concepts' own."""
        if self.stage != "concepts" and self.plan.config.starts_warm:
            heads: dict[Seed, Affine] = {}
            for index, member in enumerate(self.members):
                if member.seed not in heads:
                    heads[member.seed] = self.true_concept_head(index)
                weights = heads[member.seed].named("upper.classes")
                self.load(index, {name: torch.tensor(own) for name, own in weights.items()})
        return self

    def true_concept_head(self, member: int) -> Affine:
        """Logistic regression on a member's training subjects, with its class weights."""
        subjects, variables = self.members[member].subjects, self.scaled_variables(member)
        return true_concept_head(self.dataset, subjects, self.balance(member), variables)

    def _fit_usual_views(self) -> None:
        """Tell the fusion each name's mean vector among a member's training subjects."""
        parts = {member.seed: member for member in self.members}
        means = {seed: usual_views(own, self.dataset, self.feed) for seed, own in parts.items()}
        usual = torch.stack([means[member.seed] for member in self.members]).to(self.feed.device)
        usual = usual if self.heads.standardiser is None else self.heads.standardiser(usual)
        for fusion in self.heads.modules():
            if isinstance(fusion, ByName):
                fusion.usual.copy_(usual)

    @classmethod
    def _on_readings(
        cls, members: Sequence[Member], stage: Stage, inputs: FeatureCache, pretrained: Pretrained
    ) -> "Stack":
        """Each training part has its own readout, and so its own copy of the feed."""
        readings = inputs.readings(members[0].config, pretrained)
        parts = {member.seed: member.subjects for member in members}
        fitted = {seed: readings.fit(subjects) for seed, subjects in parts.items()}
        seeds = list(parts) if fitted[members[0].seed] else []
        feed = inputs.read_feed(readings, [fitted[seed] for seed in seeds] or [{}])
        copies = {seed: number * (1 + feed.draws) for number, seed in enumerate(seeds)}
        members = [replace(member, copy=copies.get(member.seed, 0)) for member in members]
        stack = cls(members, stage, inputs.dataset, feed, None, readings.layout)
        for index, member in enumerate(members):
            stack.load(index, {f"readout.{n}": own for n, own in fitted[member.seed].items()})
        stack._read = partial(inputs.read_feed, readings)
        return stack

    @staticmethod
    def on_concepts(
        members: Sequence[Member], inputs: FeatureCache, below: Sequence[Array]
    ) -> "Stack":
        """A target stage, given each member's concept logits and side values, joined [N, ...]."""
        feed = FeatureLoader(
            np.concatenate(below), np.arange(len(inputs.dataset) + 1), inputs.device
        )
        members = [replace(member, copy=copy) for copy, member in enumerate(members)]
        return Stack(members, "target", inputs.dataset, feed)._started()

    def steps(self) -> Iterator[None]:
        """Train to the end of the current epoch, pausing after each step but the last.

        Between epochs, a model whose weights are averaged holds the average.
        """
        if any(self.patience.factors()):
            if self.step == 0:
                self.loss_sum.zero_()
                if self.ema and self.epoch:  # The first step begins the average.
                    self.ema.swap()
            self._begin()
            for batch in islice(self.batches.epoch(self.epoch), self.step, None):
                self._seed_step()
                if self.graphs is None:
                    self._train_step(batch)
                else:
                    self.graphs.run(self._train_step, batch)
                self.step += 1
                if self.ema:
                    self.ema.note(self.epoch * self.lengths[0] + self.step)
                if self.step < max(self.lengths):
                    yield
            if self.ema:
                self.ema.swap()
            self._watch()
        self.epoch, self.step = self.epoch + 1, 0

    def train(self, epochs: int) -> None:
        """Train until `epochs` are done."""
        while self.epoch < epochs:
            for _ in self.steps():
                pass

    def losses(self) -> list[float]:
        """Each member's mean loss in the last epoch that ran."""
        return [a / b for a, b in zip(self.loss_sum.tolist(), self.lengths, strict=True)]

    def balance(self, member: int) -> TrainStats:
        return self.batches.balances[int(self.batches.part_of[member])]

    def scaled_variables(self, member: int) -> Array:
        """[n, T] the clinical variables of a member's training subjects, as its head reads them."""
        own = self.dataset.variables[self.members[member].subjects]
        if self.scaler is None:
            return own
        return np.asarray(self.scaler(torch.tensor(own, device=self.feed.device))[member].cpu())

    def predict(self, subjects: Sequence[Array], mc_dropout: bool = False) -> list[Logits]:
        """Each member's answers for its own list of subjects."""
        if self.encoder is None:
            samples = getattr(self.heads.upper, "samples", 1)
            widest = max(self.plan.width * self.feed.counts.mean(), self.plan.concepts * samples)
            at_once = int(np.clip(_PREDICTION_VALUES // (len(self.members) * widest), 1, 1024))
        else:
            at_once = max(32, self.batches.batch)
            self.encoder.eval()
        copies = self.batches.copies
        return infer(self.heads, self._encode, self.feed, subjects, copies, at_once, mc_dropout)

    def weights(self, member: int) -> dict[str, Tensor]:
        """What training has changed in one member, as a stack of one."""
        heads = {name: value[member, None] for name, value in self.heads.state_dict().items()}
        return heads | ({} if self.encoder is None else self.encoder.trained_state())

    def load(self, member: int, weights: Mapping[str, Tensor]) -> None:
        """Set some of a member's `weights`."""
        own = self.weights(member)
        for name, value in weights.items():
            own[name].copy_(value)
        self._follow_readout(weights)

    def state(self) -> dict[str, Tensor]:
        """All that is needed to continue. The tensors are the stack's own, not copies."""
        state = dict(self.heads.state_dict())
        state |= {"loss_sum": self.loss_sum, "patience": self.patience.state}
        if self.encoder is not None:
            state |= self.encoder.trained_state()
        for group, optimiser in enumerate(self.optimisers):
            for number, moment in enumerate(optimiser.means + optimiser.squares):
                state[f"moment.{group}.{number}"] = moment
        if self.ema:
            state |= {f"average.{n}": other for n, other in enumerate(self.ema.others)}
        return state

    def restore(self, state: Mapping[str, Tensor], epoch: int, step: int) -> None:
        for name, tensor in self.state().items():
            tensor.copy_(state[name])
        self.epoch, self.step = epoch, step
        self._follow_readout(state)

    def only(self, kept: Sequence[int]) -> "Stack":
        """A stack of some of the members, where they stand."""
        if len(kept) == len(self.members):
            return self
        members = [self.members[i] for i in kept]
        smaller = Stack(members, self.stage, self.dataset, self.feed, None, self.plan.layout)
        state = {name: tensor[list(kept)] for name, tensor in self.state().items()}
        smaller.restore(state, self.epoch, self.step)
        return smaller

    def _follow_readout(self, loaded: Mapping[str, Tensor]) -> None:
        """Feed the heads from a readout that was loaded.

        One fitted on another machine's features may have other axes than one fitted here.
        """
        if self._read and self.heads.readout and any(n.startswith("readout.") for n in loaded):
            buffers = self.heads.readout.state_dict().items()
            parts = {member.copy: index for index, member in enumerate(self.members)}.values()
            feed = self._read([{name: own[at, None] for name, own in buffers} for at in parts])
            self.feed.rows, self.feed.resident = feed.rows, feed.resident

    def _begin(self) -> None:
        groups = []
        for member, steps, factor in zip(
            self.members, self.lengths, self.patience.factors(), strict=True
        ):
            rate = factor * member.config.rate(self.stage, self.epoch)
            groups.append(ParamGroup(rate, member.config.weight_decay, self.epoch * steps, steps))
        self.heads.train()
        self.optimisers[0].begin(groups, self.step)
        if self.encoder is not None:
            self.encoder.train()
            rate = groups[0].rate * self.members[0].config.encoder_lr_scale
            self.optimisers[1].begin([replace(groups[0], rate=rate)], self.step)

    @torch.no_grad()
    def _watch(self) -> None:
        if self.watched is not None:
            if self.encoder is not None:
                self.encoder.eval()
            losses = [self._loss(batch) for batch in self.watched.epoch(0)]
            self.patience.note(torch.stack(losses).sum(0).cpu())

    def _seed_step(self) -> None:
        """Seed the step's augmentation, and any dropout within a trained encoder."""
        if self.encoder is not None:
            seed = stream(self.members[0].seed, "encoder", self.epoch, self.step).integers(2**62)
            self._generator.manual_seed(int(seed))

    @property
    def _generator(self) -> torch.Generator:
        """The device's default one, since an encoder's dropout can use no other."""
        if self.feed.device.type == "cuda":
            return torch.cuda.default_generators[self.feed.device.index or 0]
        return torch.default_generator

    def _train_step(self, batch: Batch) -> None:
        loss = self._loss(batch, self._generator)
        loss.sum().backward()
        for optimiser in self.optimisers:
            optimiser.step(self.step)
        self.loss_sum += loss.detach()

    def _encode(self, views: Views, generator: torch.Generator | None = None) -> Tensor:
        if self.encoder is None:
            return views.rows
        vectors: Tensor = self.encoder(views.rows, views.positions, generator)
        return vectors

    def _loss(self, batch: Batch, generator: torch.Generator | None = None) -> Tensor:
        vectors = self._encode(batch.views, generator)
        out = batch.views.through(self.heads, vectors, batch.dropout, batch.known)
        return self.loss(out, batch.targets)


class _Solved(Stack):
    """Models that a solver fits, one by one, in what counts as their only epoch."""

    clip: Pretrained | None = None

    def steps(self) -> Iterator[None]:
        device, matches, shared = self.feed.device, None, dict[object, object]()
        if self.clip:
            from cbmtune.cbm.training.clip_similarity import similarities

            matches = similarities(self.dataset, self.clip, device)
        for index, member in enumerate(self.members):
            stats, scaled = self.balance(index), self.scaled_variables(index)
            problem = Problem(member, self.dataset, self.feed, stats, matches, scaled, shared)
            self.load(index, {name: torch.tensor(w) for name, w in self._solve(problem).items()})
            yield
        self.epoch += 1

    @staticmethod
    def _solve(problem: Problem) -> Weights:
        if problem.member.config.kind.solver == "ridge":
            return solve_ridge(problem)
        from cbmtune.cbm.training.solvers import solve  # It imports scikit-learn, which is slow.

        return solve(problem)
