"""Hyperparameter search for concept bottleneck models.

Each command of `cbm-tune` is a function here. Its module is imported on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cbmtune.cbm.saved.model import Model
    from cbmtune.cbm.saved.own_loop.module import ConceptModel, Output
    from cbmtune.cbm.saved.own_loop.subjects import Batch, Subjects
    from cbmtune.cbm.saved.own_loop.torch_parts import TorchParts, TrainingStage
    from cbmtune.cluster.errors import UserError
    from cbmtune.datasets.api import import_data, inspect
    from cbmtune.tuning.api.best import best
    from cbmtune.tuning.api.compare import compare
    from cbmtune.tuning.api.copy import copy
    from cbmtune.tuning.api.evaluate import evaluate
    from cbmtune.tuning.api.export import export
    from cbmtune.tuning.api.interventions import interventions
    from cbmtune.tuning.api.predict import predict
    from cbmtune.tuning.api.predict_many import predict_data, predict_files
    from cbmtune.tuning.api.sweep import sweep
    from cbmtune.tuning.api.torch_parts import torch_parts
    from cbmtune.tuning.api.train import train
    from cbmtune.tuning.outputs.dataframes import frames
    from cbmtune.tuning.report import report
    from cbmtune.tuning.serve.server import serve
    from cbmtune.tuning.state.summary import status

__version__ = "0.1.0"
__all__ = [
    "Batch",
    "ConceptModel",
    "Model",
    "Output",
    "Subjects",
    "TorchParts",
    "TrainingStage",
    "UserError",
    "best",
    "compare",
    "copy",
    "evaluate",
    "export",
    "frames",
    "import_data",
    "inspect",
    "interventions",
    "predict",
    "predict_data",
    "predict_files",
    "report",
    "serve",
    "status",
    "sweep",
    "torch_parts",
    "train",
]

_MODULES = {
    "cbm.saved.own_loop.module": ("ConceptModel", "Output"),
    "cbm.saved.own_loop.subjects": ("Batch", "Subjects"),
    "cbm.saved.own_loop.torch_parts": ("TorchParts", "TrainingStage"),
    "cbm.saved.model": ("Model",),
    "cluster.errors": ("UserError",),
    "datasets.api": ("import_data", "inspect"),
    "tuning.api.interventions": ("interventions",),
    "tuning.api.compare": ("compare",),
    "tuning.api.copy": ("copy",),
    "tuning.api.sweep": ("sweep",),
    "tuning.api.evaluate": ("evaluate",),
    "tuning.api.export": ("export",),
    "tuning.outputs.dataframes": ("frames",),
    "tuning.api.predict": ("predict",),
    "tuning.api.predict_many": ("predict_data", "predict_files"),
    "tuning.report": ("report",),
    "tuning.serve.server": ("serve",),
    "tuning.state.summary": ("status",),
    "tuning.api.best": ("best",),
    "tuning.api.torch_parts": ("torch_parts",),
    "tuning.api.train": ("train",),
}


def __getattr__(name: str) -> object:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"cbmtune.{module}"), name)
    raise AttributeError(f"module 'cbmtune' has no attribute '{name}'")
