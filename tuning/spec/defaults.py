"""The default search space, finalists and references, by the amount of data and the hardware."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from cbmtune.cbm.encoders.pretrained import RADIOMICS, TINY
from cbmtune.cbm.plugins import is_import_path
from cbmtune.cbm.precision import Precision
from cbmtune.cbm.registry import EMBEDDINGS, INPUTS_ONLY, Value, model_kind
from cbmtune.cluster.errors import UserError
from cbmtune.datasets.dataset import Dataset
from cbmtune.tuning.spec.space import Space
from cbmtune.tuning.spec.sweep_spec import Spec

_STRONG, _QUICK = "vit_small_patch14_dinov2.lvd142m", "resnet18.tv_in1k"
_TINY_SIDE = 16
"""Images no larger than this have nothing to gain from a pretrained encoder."""
_VIEWS_PER_CPU = 5000
"""With more views than this for each core, CPUs encode at 128 px, which is three times as quick."""
_STRONG_VIEWS = (1000, 4000)
"""The views of 224 px that the strong encoder may be given for each core: with the shortest limit
in `hours`, and with none."""
_STRONG_VIEWS_AN_HOUR: dict[Precision, int] = {"bfloat16": 54_000, "float32": 21_000}
"""What one core encodes, as measured on AMD EPYCs with and without AVX-512 BF16."""
_GRID_BYTES, _PATCH_BYTES = 10**10, 3072
"""The most cache that a focus may take, and what a patch of the strong encoder takes."""
_FEATURE_SETTINGS = {"encoder", "size", "zoom", "mirror", "silhouette", "by_name"}
_FEATURE_SETTINGS |= {"depths", "pooling", "focus_grid"}
_SUBJECT_EPOCHS = 800_000
"""Heads train for fewer epochs on large data, so that they see about this many subjects."""
_FINETUNES_FROM = 1000
"""With fewer subjects than this, fine-tuning is seldom worth its time."""
_BALANCED_METRICS = ("balanced_accuracy", "macro_f1")
"""Metrics of the predicted class that class weights can improve."""

CORRECTABLE: dict[str, Value] = {"random_interventions": 0.25, "warm_start": True}
"""What trained heads need in order to answer well from corrected concepts."""

_REFERENCES: list[dict[str, Value]] = [
    {"model": "standard", "gamma": 0.0},
    {
        "model": "true-concepts",
        "target_layers": "none",
        "warm_start": True,
        "lr": 1e-3,
        "weight_decay": 0.0,
    },
]
_MOST_FINALISTS = 16
_FINALIST: dict[str, Value] = {"finetune": "all", "average": True, "batch": 32}
_FINALIST |= {"lr": 1e-3, "dropout": 0.0, "epochs": 20}
_CORRECTABLE_FINALIST: dict[str, Value] = {"random_interventions": 1.0, "alpha": 10.0, "gamma": 0.0}
"""A finalist that answered badly from corrected concepts could not win, for all its cost. So its
target head trains on their true values alone, and its encoder mostly on the concept loss."""
_FINALISTS: list[dict[str, Value]] = [
    {"augment": "flips", "mirror": True, "encoder_lr_scale": 0.3},
    {"augment": "paper", "encoder_lr_scale": 0.1},  # For images whose orientation matters.
]


@dataclass(frozen=True)
class Defaults:
    """A finalist or a reference is given as changes to one of the best configurations."""

    space: dict[str, Any]
    finalists: list[dict[str, Value]]
    references: list[dict[str, Value]]


def defaults_for(
    spec: Spec, dataset: Dataset, cpus: int, gpus: int, precision: Precision, folds: int = 1
) -> Defaults:
    """The defaults of a sweep. A grid gets only an encoder, a size, a batch and epoch counts."""
    views, side = int(dataset.offsets[-1]), dataset.preparation.size
    tiny, cpus = side <= _TINY_SIDE, max(cpus, 1)
    space: dict[str, Any] = {
        "encoder": TINY if tiny else _QUICK,
        "size": side if tiny else 224 if gpus or views <= _VIEWS_PER_CPU * cpus else 128,
        "batch": 16 if len(dataset) < 2000 else 64 if len(dataset) < 20_000 else 256,
        "epochs": {"range": [5, 40]},
    }
    if embeddings := bool(dataset.preparation.embedding):
        space["encoder"] = EMBEDDINGS
        del space["size"]
    if spec.sampler == "grid":
        return Defaults(space, [], [])
    space |= _heads(spec, np.diff(dataset.offsets).max() > 1, tiny, len(dataset))
    if spec.space.keys() <= _FEATURE_SETTINGS:  # The closed form would ignore any other setting.
        space |= CORRECTABLE | {"model": ["ridge", *space["model"]]}
    if len(dataset.schema.views) > 1:
        space["by_name"] = [True, False]
    if embeddings:
        if spec.finalists:
            raise UserError(
                f"finalists are fine-tuned, but {dataset.uri} holds embeddings. Leave it out."
            )
        space |= {} if "standardise" in spec.space else _projection(space, dataset)
        return Defaults(space, [], _references(spec, dataset))
    chooses_features = not (tiny or spec.space.keys() & {"encoder", "size", "finetune"})
    if chooses_features:
        affordable = math.inf if gpus else cpus * _affordable_views(spec.hours, precision)
        space |= _features(views, dataset.preparation.cut, affordable)
    if not spec.space.keys() & {"finetune", "standardise"}:
        space |= _pooling(spec, space, dataset)
    count = spec.finalists
    if count is None:
        worthwhile = len(dataset) >= _FINETUNES_FROM and (gpus or spec.hours)
        count = _finalist_count(gpus, folds) if chooses_features and worthwhile else 0
    size = 224 if gpus else 128 if precision == "bfloat16" else 96
    trained = {**_FINALIST, "encoder": _QUICK, "size": size} if chooses_features else _FINALIST
    if CORRECTABLE.keys() <= space.keys():
        trained = trained | _CORRECTABLE_FINALIST
    finalists = [
        {name: value for name, value in (trained | own).items() if name not in spec.space}
        for own in (_FINALISTS * count)[:count]
    ]
    return Defaults(space, finalists, _references(spec, dataset))


def _references(spec: Spec, dataset: Dataset) -> list[dict[str, Value]]:
    """Those that are not among the user's own models. They need a concept model to follow."""
    models = Space(spec.space, {}, len(dataset.schema.classes)).listed("model")
    if not (spec.references and any(model_kind(model).competes for model in models)):
        return []
    rows = list(_REFERENCES)
    if dataset.schema.variables:
        rows.append({"model": INPUTS_ONLY})
    return [changes for changes in rows if changes["model"] not in models]


def _finalist_count(gpus: int, folds: int) -> int:
    """Two, and as many more as fit on the GPUs that the last of their folds would leave idle."""
    turns = math.ceil(len(_FINALISTS) * folds / max(gpus, 1))
    return min(turns * max(gpus, 1) // folds, _MOST_FINALISTS)


def _heads(spec: Spec, several_views: bool, tiny: bool, subjects: int) -> dict[str, Any]:
    epochs = int(np.clip(_SUBJECT_EPOCHS / subjects, 8, 40))
    return {
        "model": ["mvcbm", "coop"],
        "training": ["sequential", "joint"],
        "fusion": ["mean", "max"] if several_views else "mean",
        "standardise": True,
        "concept_layers": "256-64" if tiny else ["none", "128"],
        "dropout": {"range": [0.0, 0.7]},
        "class_weights": [True, False] if spec.metric in _BALANCED_METRICS else False,
        "alpha": {"log": [0.03, 10]},
        "beta": {"log": [0.01, 1]},
        "gamma": {"log": [1e-3, 10]},
        "lambda": {"log": [0.05, 10]},
        "concept_lr": {"log": [3e-4, 1e-2]},
        "concept_epochs": [epochs // 4, epochs // 2],
        "bottleneck": "probabilities",
        "target_layers": ["none", "32"],
        "lr": {"log": [3e-4, 1e-2]},
        "epochs": {"range": [epochs // 8, epochs]},
    }


def _affordable_views(hours: float | None, precision: Precision) -> float:
    """For one core. Features get a third of a time limit, so that the search has the rest."""
    in_time = _STRONG_VIEWS_AN_HOUR[precision] * (hours or math.inf) / 3
    return float(np.clip(in_time, *_STRONG_VIEWS))


def _features(views: int, masks: bool, affordable: float) -> dict[str, Any]:
    """The best features that cost no more than so many views of 224 px."""
    for size in (224, 168, 112):
        if views * (1 + masks) * size**2 <= affordable * 224**2:
            return {"encoder": _STRONG, "size": size, "silhouette": masks}
    return {"encoder": _QUICK, "size": 96, "silhouette": masks}


def _pooling(spec: Spec, defaults: dict[str, Any], dataset: Dataset) -> dict[str, Any]:
    """The readings of one pass through a timm encoder, with the likeliest to win first."""
    space = Space(spec.space, defaults, len(dataset.schema.classes))
    if any(name in (TINY, RADIOMICS) or is_import_path(name) for name in space.listed("encoder")):
        return {}
    poolings = ["centre", "even", "own"]
    if space.listed("silhouette") == (True,):
        poolings = ["mask", "centre"]
    elif dataset.has_masks and not dataset.preparation.cut:
        poolings = ["focus", "centre"]
    chosen = space.listed("pooling") if "pooling" in spec.space else poolings
    side = math.isqrt(_GRID_BYTES // (_PATCH_BYTES * int(dataset.offsets[-1])))
    return {
        "depths": 4,
        "pooling": poolings,
        "focus_grid": int(np.clip(side, 4, 16)) * ("focus" in chosen),
        **_projection(defaults, dataset),
    }


def _projection(defaults: dict[str, Any], dataset: Dataset) -> dict[str, Any]:
    """The principal components that trained heads read. Short embeddings are read whole."""
    count, embedding = 64 if len(dataset) < 1000 else 128, dataset.preparation.embedding
    if embedding and embedding.width <= count:
        return {}
    # Heads on a projection take few steps to learn.
    return {"projection": count, "batch": max(32, defaults["batch"])}
