"""Putting a refit's logits on the scale of the fold models, to which its calibration was fitted.

Another seed or more steps shift and stretch a network's logits, even where they rank subjects as
before. A threshold that was learnt out of fold would then give other rates than it was set for.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cbmtune.cbm.evaluation.calibration import Calibration
from cbmtune.cbm.evaluation.metrics import Array

_LEAST_SPREAD = 1e-4
"""Below this, the answers do not depend on the image, as with the true-concept model."""


class LogitMoments(NamedTuple):
    """Of a model's class logits on its own training subjects."""

    mean: Array
    spread: float

    @classmethod
    def of(cls, logits: Array) -> "LogitMoments":
        centred = logits - logits.mean(1, float, keepdims=True)
        return cls(centred.mean(0), float(np.sqrt(centred.var(0).mean())))


def rescaling(own: LogitMoments, folds: Sequence[LogitMoments]) -> Calibration | None:
    """The map that gives `own` the folds' average mean and standard deviation."""
    if not folds or min(each.spread for each in (own, *folds)) < _LEAST_SPREAD:
        return None
    slope = float(np.mean([fold.spread for fold in folds])) / own.spread
    offsets = np.mean([fold.mean for fold in folds], 0) - slope * own.mean
    return Calibration(slope=slope, offsets=tuple(offsets.tolist()))


def after_shift(then: Calibration | None, shift: Array) -> Calibration:
    """The map that adds `shift` [C] to the logits, and then applies any other."""
    slope, offsets = (then.slope, then.offsets) if then else (1.0, 0.0)
    return Calibration(slope=slope, offsets=tuple((slope * shift + offsets).tolist()))
