"""The benchmark's data sets and searches. Paths are under the folder in CBM_TUNE_DATA."""

import os
import sys
from pathlib import Path
from typing import Any

DATA: dict[str, dict[str, Any]] = {
    "breast": {
        "table": "breast_usg/BrEaST-Lesions-USG-clinical-data-Dec-15-2023.xlsx",
        "images": "BrEaST-Lesions_USG-images_and_masks/{Image_filename}",
        "id": "CaseID",
        "label": "Classification",
        "classes": ["benign", "malignant"],
        "concepts": [
            *("Shape", "Echogenicity", "Posterior_features"),
            *("Halo", "Calcifications", "Skin_thickening"),
        ],
    },
    "thyroid": {
        "table": "ddti_thyroid/_derived/cases.csv",
        "images": "../{case}_*.jpg",
        "id": "case",
        "crop": [0, 0, 560, 312],
        "label": "tirads",
        "classes": ["benign=2,3", "suspicious=4a,4b,4c,5"],
        "concepts": ["composition", "echogenicity", "margins", "calcifications"],
    },
    "cells": {
        "table": "wbcatt/pbc_attr_v1_val.csv",
        "images": "{path}",
        "label": "label",
        "concepts": [
            *("cell_size", "cell_shape", "nucleus_shape", "nuclear_cytoplasmic_ratio"),
            *("chromatin_density", "cytoplasm_vacuole", "cytoplasm_texture", "cytoplasm_colour"),
            *("granule_type", "granule_colour", "granularity"),
        ],
    },
}
_MASKS = {"mask": "BrEaST-Lesions_USG-images_and_masks/{Mask_tumor_filename}"}
DATA["breast-taught"] = DATA["breast"] | _MASKS | {"cut": False}
DATA["breast-cut"] = DATA["breast"] | _MASKS
DATA["wbcatt"] = DATA["cells"] | {
    "table": {name: f"wbcatt/pbc_attr_v1_{name}.csv" for name in ("train", "val")}
}


def recipe(data: str) -> dict[str, Any]:
    folder = os.environ.get("CBM_TUNE_DATA") or sys.exit("Set CBM_TUNE_DATA to the data's folder.")
    table, root = DATA[data]["table"], Path(folder).resolve()
    if isinstance(table, dict):
        return DATA[data] | {"table": {split: str(root / own) for split, own in table.items()}}
    return DATA[data] | {"table": str(root / table)}


def _search(data: str, sampler: str, trials: int | None = None, **space: Any) -> dict[str, Any]:
    shared = {"encoder": "resnet18.tv_in1k", "fusion": "mean", "concept_layers": "256-64"}
    shared |= {"target_layers": "16", "bottleneck": "probabilities"}
    shared |= {"random_interventions": 0}
    return {
        **{"data": data, "sampler": sampler, "trials": trials, "folds": 5},
        **{
            "concept_weight": 0,
            "prune": False,
            "references": False,
            "space": shared | space,
        },
    }


_WEIGHTS = {name: {"log": [0.01, 1]} for name in ("alpha", "beta", "gamma")}
_HEADS = _WEIGHTS | {"model": "coop", "finetune": "none", "lambda": {"log": [0.05, 10]}}
_HEADS |= {"lr": {"log": [1e-4, 1e-2]}, "standardise": False, "dropout": 0.5}
_FIXED_WEIGHTS = {"model": "coop", "beta": 0.1, "gamma": 0.1, "lambda": 0.5}

WORKLOADS = {
    "heads": _search("breast", "tpe", 128, **_HEADS, size=224, epochs=40, batch=16),
    "sequential": _search(
        *("thyroid", "grid"),
        **{"model": "mvcbm", "training": "sequential", "fusion": "lstm", "finetune": "all"},
        **{"concept_lr": [3e-5, 1e-4], "concept_epochs": [1, 2], "lr": [1e-3, 1e-2]},
        **{"size": 64, "epochs": 20, "batch": 4},
    ),
    "joint": _search(
        *("cells", "grid"),
        **_FIXED_WEIGHTS,
        **{"finetune": "all", "bottleneck": "logits", "alpha": [0.1, 1.0], "lr": [3e-4, 1e-3]},
        **{"size": 64, "epochs": 2, "batch": 32},
    ),
    # Other data, encoder and sizes, on which nothing was tuned.
    "other-heads": _search(
        *("cells", "tpe", 32),
        **_HEADS,
        **{"encoder": "vit_small_patch14_dinov2.lvd142m", "concept_layers": "128"},
        **{"size": 56, "epochs": 24, "batch": 32},
    ),
}
