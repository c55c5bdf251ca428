"""Scoring sparse concepts, which some fold cannot score alone, over the pooled folds.

Folds may train on different machines, so each keeps a small sketch of its predictions, and the
sketches are pooled as they come in.
"""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel, ConfigDict

from cbmtune.cbm.evaluation.auroc_aupr import Ranking
from cbmtune.cbm.evaluation.metrics import Array

_POINTS = 64
"""Up to so many predictions of a value are kept exactly. More are kept as quantiles."""


class Sketch(BaseModel):
    """One fold's predictions of the sparse columns, for its negatives and its positives."""

    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64")

    weights: tuple[float, ...]
    """Each column's weight in the mean over all concepts."""
    counts: tuple[tuple[int, int], ...]
    """Each column's negatives and positives."""
    points: bytes
    """Their predictions in that order, as float32."""

    @classmethod
    def of(cls, truth: Array, scores: Array, weights: Array) -> "Sketch":
        """From true values, which are NaN where unknown, and predictions [S, n]."""
        sides = np.stack([truth == 0, truth == 1], 1)
        ranked, counts = np.sort(np.where(sides, scores[:, None], np.inf)), sides.sum(-1)
        used, each = _layout(counts)
        columns, values, point = used.nonzero()
        points = ranked[columns, values, ((point + 0.5) * each[columns, values, 0]).astype(int)]
        return cls(
            weights=weights.tolist(), counts=counts.tolist(), points=points.astype("<f4").tobytes()
        )


def pool(sketches: Sequence[Sketch]) -> Ranking:
    """The ranking of these folds' subjects together, in each sparse column."""
    used, each = _layout(np.array([sketch.counts for sketch in sketches]))
    scores = np.zeros(used.shape, np.float32)
    scores[used] = np.frombuffer(b"".join(sketch.points for sketch in sketches), "<f4")
    weights = used * each
    present = weights * np.arange(2)[:, None]
    parts = (present, weights - present, scores)
    return Ranking(*(part.swapaxes(0, 1).reshape(used.shape[1], -1) for part in parts))


def _layout(counts: Array) -> tuple[Array, Array]:
    """Which of the points are in use [..., points], and how many subjects each is for [..., 1]."""
    return np.arange(_POINTS) < counts[..., None], np.maximum(1, counts[..., None] / _POINTS)
