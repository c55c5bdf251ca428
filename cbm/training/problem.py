"""What a solver is given."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.training.batches import Member
from cbmtune.cbm.training.loader import FeatureLoader
from cbmtune.cbm.training.named_views import fused_by_name
from cbmtune.cbm.training.targets import TrainStats
from cbmtune.datasets.dataset import Dataset

Weights = dict[str, Array]


@dataclass(frozen=True)
class Problem:
    member: Member
    dataset: Dataset
    feed: FeatureLoader
    balance: TrainStats
    similarities: Array | None
    """[N, K] from CLIP, for the label-free model."""
    variables: Array
    """[n, T] the training subjects' clinical variables, scaled."""
    shared: dict[object, Any]
    """Where a solver keeps what the other members of its stack can use."""

    def target_inputs(self, concepts: Array) -> Array:
        """What a target head reads of the training subjects, given their concepts [n, K]."""
        return np.hstack([concepts, self.variables])

    @property
    def labels(self) -> Array:
        return self.dataset.labels[self.member.subjects]

    @cached_property
    def rows(self) -> Array:
        """Every subject's fused vector. Unless it is by name, the feed has it already."""
        if self.member.config.fuses_by_name:
            return fused_by_name(self.member, self.dataset, self.feed)
        return self.feed.copy(self.member.copy)

    @property
    def features(self) -> Array:
        return self.rows[self.member.subjects].astype(float)
