"""A data set's subjects as a torch data set, and their batches."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cbmtune.cbm.training.loader import FeatureLoader
from cbmtune.cbm.training.targets import label_noise
from cbmtune.datasets.dataset import Dataset


class Batch(NamedTuple):
    """B subjects with V views between them. An item of `Subjects` is a batch of one."""

    views: Tensor
    """[V, ...] each subject's views in turn: uint8 pixels [V, S, S, 3 or 4], or cached features."""
    counts: Tensor
    """[B] how many of `views` each subject has."""
    names: Tensor
    """[V] each view's place in the schema's `views`, or 0 if the model does not fuse by name."""
    labels: Tensor
    """[B] the number of each subject's class."""
    concepts: Tensor
    """[B, K] 0 or 1, a continuous concept's value in its own unit, or NaN where it is missing."""
    variables: Tensor
    """[B, T] any clinical variables as the data holds them, or NaN where they are missing."""
    noise: Tensor
    """[B, K] what the setting `concept_noise` adds to the concepts in the loss."""

    def to(self, device: torch.device | str) -> "Batch":
        return Batch(*(tensor.to(device) for tensor in self))


class Subjects(torch.utils.data.Dataset[Batch]):
    """Item i is the subject `ids[i]`. Give `collate` to a `DataLoader` as its `collate_fn`.

    Where the feed has augmented copies, each read draws one with torch's global generator.
    """

    def __init__(self, dataset: Dataset, feed: FeatureLoader, noise: float) -> None:
        self.ids: list[str] = dataset.ids.tolist()
        self.groups: list[str] = dataset.groups.tolist()
        self.labels, self.concepts = torch.tensor(dataset.labels), torch.tensor(dataset.concepts)
        self.variables = torch.tensor(dataset.variables)
        self._noise = torch.from_numpy(label_noise(dataset, noise))
        self._rows, self._offsets = feed.rows, feed.offsets
        names = np.zeros(feed.offsets[-1], np.int64) if feed.names is None else feed.names
        self._names = torch.tensor(names)
        self._counts, self._draws = torch.tensor(feed.counts), feed.draws

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> Batch:
        index = range(len(self))[index]
        copy = 1 + int(torch.randint(self._draws, ())) if self._draws else 0
        first = self._offsets[index] + copy * self._offsets[-1]
        views = np.array(self._rows[first : first + int(self._counts[index])])
        each = self._counts, self.labels, self.concepts, self.variables, self._noise
        counts, *rest = (own[index, None].clone() for own in each)
        names = self._names[self._offsets[index] :][: len(views)].clone()
        return Batch(torch.from_numpy(views), counts, names, *rest)

    @staticmethod
    def collate(subjects: Sequence[Batch]) -> Batch:
        return Batch(*(torch.cat(each) for each in zip(*subjects, strict=True)))
