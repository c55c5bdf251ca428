"""The space that is searched where a spec is silent. It follows the data and the hardware."""

from typing import Any

import numpy as np

from cbmtune.cbm.pretrained import TINY
from cbmtune.datasets.dataset import Dataset

_TINY_SIDE = 16
"""Images no larger than this have nothing to gain from an ImageNet encoder."""
_VIEWS_PER_CPU = 5000
"""Beyond this many, CPUs encode at 128 px, which is three times as quick."""


def default_space(dataset: Dataset, grid: bool, cpus: int, gpus: int) -> dict[str, Any]:
    """A grid runs exactly the user's points, so it takes only the fixed settings from here."""
    views, side = int(dataset.offsets[-1]), dataset.preparation.size
    fixed: dict[str, Any] = {
        "encoder": "resnet18.tv_in1k",
        "size": 224 if gpus or views <= _VIEWS_PER_CPU * max(cpus, 1) else 128,
        "batch": 16 if len(dataset) < 2000 else 64 if len(dataset) < 20_000 else 256,
        "epochs": {"range": [5, 40]},
    }
    if side <= _TINY_SIDE:
        fixed |= {"encoder": TINY, "size": side}
    if grid:
        return fixed
    return fixed | {
        "model": ["mvcbm", "coop"],
        "training": ["sequential", "joint"],
        "fusion": ["mean", "lstm"] if np.diff(dataset.offsets).max() > 1 else "mean",
        "alpha": {"log": [0.01, 10]},
        "beta": {"log": [0.01, 1]},
        "gamma": {"log": [1e-3, 10]},
        "lambda": {"log": [0.05, 10]},
        "lr": {"log": [1e-4, 1e-2]},
        "concept_lr": {"log": [1e-4, 1e-2]},
        "concept_epochs": [10, 20],
    }
