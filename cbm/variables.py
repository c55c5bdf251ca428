"""Scaling and imputing the clinical variables, which a target head reads beside the concepts."""

import numpy as np
import torch
from scipy.linalg import block_diag
from torch import Tensor, nn

from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.datasets.schema import Schema


class VariableScaler(nn.Module):
    """Centres variables [M, B, T] on each member's training subjects, and standardises numbers.

    A missing value becomes 0, which is the training mean, and so does a category that no training
    subject has. A number is held within the training range, so that no head extrapolates.
    """

    centre: Tensor
    gain: Tensor
    low: Tensor
    high: Tensor
    siblings: Tensor
    """[T, T] 1 for two columns of one categorical variable."""

    def __init__(self, members: int, schema: Schema) -> None:
        super().__init__()
        kinds = [own.kind for own in schema.variables for _ in own.columns]
        self.numbers = np.equal(kinds, "continuous")
        for name in ("centre", "gain", "low", "high"):
            self.register_buffer(name, torch.zeros(members, 1, len(kinds)))
        blocks = (np.full([len(v.columns)] * 2, v.kind == "categorical") for v in schema.variables)
        self.register_buffer("siblings", torch.tensor(block_diag(*blocks)).float(), False)

    def fit(self, member: int, variables: Array) -> None:
        """Set a member's statistics from its training subjects' variables [n, T]."""
        known = np.ma.masked_invalid(variables.astype(float))
        spread = np.where(self.numbers, known.std(0).filled(0), 1)
        self.gain[member] = torch.from_numpy(1 / np.where(spread > 0, spread, np.inf))
        found = known.mean(0), known.min(0), known.max(0)
        for buffer, values in zip((self.centre, self.low, self.high), found, strict=True):
            buffer[member] = torch.from_numpy(values.filled(0))

    def forward(self, variables: Tensor) -> Tensor:
        unseen = (variables > self.high).float() @ self.siblings > 0
        scaled = (variables.maximum(self.low).minimum(self.high) - self.centre) * self.gain
        return torch.where(variables.isnan() | unseen, 0.0, scaled)
