"""The baseline's models and training loop: ordinary float32 PyTorch with default Adam.

It has the product's architecture, losses and batch sizes, and imports nothing of the product. Views
are packed, concept predictions are cached for the target stage, and COL is in matrix form.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_sequence

MEAN = torch.tensor([0.485, 0.456, 0.406])[:, None, None]
STD = torch.tensor([0.229, 0.224, 0.225])[:, None, None]


def normalise(pixels: Tensor) -> Tensor:
    views = pixels.permute(0, 3, 1, 2).contiguous() / 255
    return (views - MEAN.to(views.device)) / STD.to(views.device)


def perceptron(widths: list[int]) -> nn.Sequential:
    pairs = [(nn.Linear(a, b), nn.ReLU()) for a, b in pairwise(widths)]
    return nn.Sequential(*(layer for pair in pairs for layer in pair))


class Cbm(nn.Module):
    """With no encoder, `rows` are cached features."""

    def __init__(self, config: dict[str, Any], encoder: Any, width: int, k: int, c: int) -> None:
        super().__init__()
        shared = [width, *map(int, config["concept_layers"].split("-"))]
        hidden = int(config["target_layers"])
        self.encoder, self.logits = encoder, config["bottleneck"] == "logits"
        self.lstm = nn.LSTM(width, width) if config["fusion"] == "lstm" else None
        self.shared = perceptron(shared)
        self.dropout = nn.Dropout(0.5 if config["model"] == "coop" else 0)
        self.concepts, self.auxiliary = nn.Linear(shared[-1], k), nn.Linear(shared[-1], c)
        self.target = nn.Sequential(perceptron([k, hidden]), nn.Linear(hidden, c))

    def fuse(self, rows: Tensor, counts: list[int]) -> Tensor:
        vectors = rows if self.encoder is None else self.encoder(normalise(rows))
        if self.lstm is not None:
            return self.lstm(pack_sequence(vectors.split(counts), enforce_sorted=False))[1][0][0]
        if len(vectors) == len(counts):
            return vectors
        lengths = torch.tensor(counts, device=vectors.device)
        return torch.segment_reduce(vectors, "mean", lengths=lengths)

    def bottleneck(self, concepts: Tensor) -> Tensor:
        return concepts if self.logits else concepts.sigmoid()


def col(shared: Tensor, present: Tensor, absent: Tensor, weight: float) -> Tensor:
    unit = functional.normalize(shared, dim=1)
    cosines = unit @ unit.T
    same = (present @ present.T + absent @ absent.T).fill_diagonal_(0)
    mixed = present @ absent.T
    differ = mixed + mixed.T
    alike = (cosines * same).sum() / same.sum().clamp(min=1)
    return 1 - alike + weight * ((cosines * differ).sum() / differ.sum().clamp(min=1)).abs()


class Fold:
    """One model, its data, and its training subjects."""

    def __init__(self, config: dict[str, Any], model: Cbm, data: dict[str, Any], train: Tensor):
        self.config, self.model, self.train = config, model, train
        self.rows, self.labels, offsets = data["rows"], data["labels"], data["offsets"].tolist()
        self.views = [list(range(a, b)) for a, b in pairwise(offsets)]
        self.present, self.absent = ((data["concepts"] == value).float() for value in (1, 0))
        self.known = self.weights = self.present + self.absent
        self.subject_weights = torch.ones_like(self.labels, dtype=torch.float32)
        if config["model"] == "mvcbm":
            members = self.labels[train].bincount()
            self.subject_weights = (len(train) / (len(members) * members))[self.labels]
            ones, zeros = self.present[train].sum(0), self.absent[train].sum(0)
            balanced = (ones + zeros) / 2 * (self.present / ones + self.absent / zeros)
            self.weights = torch.where(ones * zeros > 0, balanced, self.known)
            self.weights *= self.subject_weights[:, None]

    def shared(self, batch: Tensor) -> Tensor:
        views = [self.views[subject] for subject in batch.tolist()]
        rows = self.rows[[row for own in views for row in own]]
        return self.model.shared(self.model.fuse(rows, list(map(len, views))))

    def label_loss(self, logits: Tensor, batch: Tensor) -> Tensor:
        if self.config["model"] == "coop":
            return functional.cross_entropy(logits, self.labels[batch])
        each = functional.cross_entropy(logits, self.labels[batch], reduction="none")
        return (each * self.subject_weights[batch]).mean()

    def concept_loss(self, logits: Tensor, batch: Tensor) -> Tensor:
        weights = self.weights[batch] / self.known[batch].sum(0).clamp(min=1)
        return functional.binary_cross_entropy_with_logits(
            logits, self.present[batch], weights, reduction="sum"
        )

    def coop_loss(self, batch: Tensor) -> Tensor:
        model, config, shared = self.model, self.config, self.shared(batch)
        dropped = model.dropout(shared)
        concepts = model.concepts(dropped)
        return (
            self.label_loss(model.target(model.bottleneck(concepts)), batch)
            + config["alpha"] * self.concept_loss(concepts, batch)
            + config["beta"] * self.label_loss(model.auxiliary(dropped), batch)
            + config["gamma"]
            * col(shared, self.present[batch], self.absent[batch], config["lambda"])
        )

    def fit(
        self, part: nn.Module, loss: Callable[[Tensor], Tensor], lr: float, epochs: int
    ) -> None:
        optimiser = torch.optim.Adam(part.parameters(), lr)
        steps = -(-len(self.train) // self.config["batch"])
        self.model.train()
        for _ in range(epochs):
            for batch in self.train[torch.randperm(len(self.train))].tensor_split(steps):
                optimiser.zero_grad()
                loss(batch).backward()
                optimiser.step()

    @torch.no_grad()
    def predict_concepts(self, subjects: Tensor) -> Tensor:
        self.model.eval()
        logits = torch.cat([self.model.concepts(self.shared(part)) for part in subjects.split(64)])
        return self.model.bottleneck(logits)

    def run(self, validation: Tensor) -> Tensor:
        """Train, and give the validation subjects' class probabilities."""
        model, config = self.model, self.config
        if config["model"] == "coop":
            self.fit(model, self.coop_loss, config["lr"], config["epochs"])
            return model.target(self.predict_concepts(validation)).softmax(1).detach()
        self.fit(
            model,
            lambda batch: self.concept_loss(model.concepts(self.shared(batch)), batch),
            config["concept_lr"],
            config["concept_epochs"],
        )
        cached = self.predict_concepts(torch.arange(len(self.labels)))
        self.fit(
            model.target,
            lambda batch: self.label_loss(model.target(cached[batch]), batch),
            config["lr"],
            config["epochs"],
        )
        return model.target(cached[validation]).softmax(1).detach()
