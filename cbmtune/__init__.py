"""Hyperparameter search for concept bottleneck models.

Each command of `cbm-tune` is a function here. Its module is imported on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cbmtune.cbm.model import Model
    from cbmtune.cluster.errors import UserError
    from cbmtune.datasets.api import import_data, inspect
    from cbmtune.tuning.curves import interventions
    from cbmtune.tuning.driver import sweep
    from cbmtune.tuning.evaluating import evaluate
    from cbmtune.tuning.frames import frames
    from cbmtune.tuning.predicting import predict, predict_data
    from cbmtune.tuning.report import report
    from cbmtune.tuning.summary import best, status
    from cbmtune.tuning.training import train

__version__ = "0.1.0"
__all__ = [
    "Model",
    "UserError",
    "best",
    "evaluate",
    "frames",
    "import_data",
    "inspect",
    "interventions",
    "predict",
    "predict_data",
    "report",
    "status",
    "sweep",
    "train",
]

_MODULES = {
    "cbm.model": ("Model",),
    "cluster.errors": ("UserError",),
    "datasets.api": ("import_data", "inspect"),
    "tuning.curves": ("interventions",),
    "tuning.driver": ("sweep",),
    "tuning.evaluating": ("evaluate",),
    "tuning.frames": ("frames",),
    "tuning.predicting": ("predict", "predict_data"),
    "tuning.report": ("report",),
    "tuning.summary": ("best", "status"),
    "tuning.training": ("train",),
}


def __getattr__(name: str) -> object:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"cbmtune.{module}"), name)
    raise AttributeError(f"module 'cbmtune' has no attribute '{name}'")
