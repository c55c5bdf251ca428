"""The papers' tables as specs. Each is a grid with a named row for each line of its table."""

from typing import Any

Rows = dict[str, dict[str, Any]]


def _table(rows: Rows, space: dict[str, Any], **spec: Any) -> dict[str, Any]:
    return {"sampler": "grid", "prune": False, "rows": rows, "space": space, **spec}


def _variants(name: str, model: str, fusions: dict[str, str], **stages: dict[str, Any]) -> Rows:
    return {
        f"{name}-{short}{label}": {"model": model, "fusion": fusion, **stages[short]}
        for short in stages
        for label, fusion in fusions.items()
    }


_FUSIONS = {"-avg": "mean", "-LSTM": "lstm"}
_MVCBM_ENCODER = {"encoder": "resnet18.tv_in1k", "finetune": "all", "size": 224}
_SEQUENTIAL = {"training": "sequential", "concept_epochs": 20, "concept_lr": 1e-4}
_JOINT = {"training": "joint", "alpha": 1, "lr": 1e-4}

_MVAWA: Rows = {
    "Random": {"model": "random"},
    **_variants(
        *("Single-CBM", "single-cbm", {"": "first"}),
        seq=_SEQUENTIAL | {"epochs": 20, "lr": 1e-3},
        joint=_JOINT | {"epochs": 50},
    ),
    **{f"MVBM{n}": {"model": "mvbm", "fusion": f, "epochs": 50} for n, f in _FUSIONS.items()},
    **_variants(
        *("MVCBM", "mvcbm", _FUSIONS),
        seq=_SEQUENTIAL | {"epochs": 10, "lr": 1e-3},
        joint=_JOINT | {"epochs": 50},
    ),
}

_APPENDICITIS: Rows = {
    "Random": {"model": "random"},
    "Radiomics-RF": {"model": "radiomics"},
    "ResNet-18": {"model": "late-fusion", "epochs": 30, "lr": 1e-3, "halve_every": 10},
    "MVBM-avg": {"model": "mvbm", "epochs": 100, "halve_every": 50},
    "MVBM-LSTM": {"model": "mvbm", "fusion": "lstm", "epochs": 50, "halve_every": 100},
    "US-MLP": {"model": "true-concepts", "epochs": 20, "lr": 1e-2, "halve_every": 10},
    **_variants(
        "MVCBM", "mvcbm", _FUSIONS, seq=_SEQUENTIAL | {"epochs": 20, "lr": 1e-2, "halve_every": 10}
    ),
    "MVCBM-joint-avg": _JOINT | {"epochs": 70, "halve_every": 50},
    "MVCBM-joint-LSTM": _JOINT | {"fusion": "lstm", "epochs": 40, "lr": 1e-3, "halve_every": 100},
}

# The coop-CBM paper's settings for TIL, its medical data set.
_COOP = {"encoder": "inception_v3.tv_in1k", "finetune": "all", "size": 299, "batch": 64}
_COOP |= {"concept_layers": "none", "optimiser": "sgd", "lr": 1e-2, "concept_lr": 1e-2}
_COOP |= {
    "weight_decay": 5e-5,
    "plateau": 15,
    "patience": 200,
    "epochs": 500,
    "concept_epochs": 500,
}
_CONCEPT_MODELS: Rows = {
    **{
        f"{t.capitalize()} CBM": {"model": "cbm", "training": t}
        for t in ("independent", "sequential", "joint")
    },
    "CEM": {"model": "cem"},
    "CBM-AR": {"model": "cbm-ar"},
    "Coop-CBM": {"model": "coop", "gamma": 0},
}
_WITH_COL: Rows = {f"{name} + COL": row | {"gamma": 0.01} for name, row in _CONCEPT_MODELS.items()}
_STANDARD: Rows = {"Standard": {"model": "standard"}}
_WEIGHTS = [(0.01, 0.01, 0.01), (1, 1, 1), (0.1, 0.1, 0.01), (0.01, 0.01, 0.1), (0.1, 0.1, 0.1)]
_WEIGHTS += [(0.1, 0.01, 0.01), (0.01, 0.1, 0.01)]


def _coop_table(rows: Rows) -> dict[str, Any]:
    return _table(rows, _COOP, metric="accuracy")


PRESETS = {
    "mvcbm-table1": _table(
        _MVAWA,
        _MVCBM_ENCODER | {"batch": 64, "halve_every": 30},
        metric="balanced_accuracy",
        holdout=0.2,
    ),
    "mvcbm-table2": _table(
        _APPENDICITIS, _MVCBM_ENCODER | {"batch": 4, "augment": "paper"}, interventions=True
    ),
    "coop-table1": _coop_table(
        _STANDARD | _CONCEPT_MODELS | {"Coop-CBM + COL": _WITH_COL["Coop-CBM + COL"]}
    ),
    "coop-table2": _coop_table(_CONCEPT_MODELS | _WITH_COL),
    "coop-tables1-2": _coop_table(_STANDARD | _CONCEPT_MODELS | _WITH_COL),
    "coop-table7": _coop_table(
        {
            f"α={a} β={b} γ={g}": {"model": "coop", "alpha": a, "beta": b, "gamma": g}
            for a, b, g in _WEIGHTS
        }
    ),
    "coop-table10": _coop_table(
        {f"λ={weight}": {"model": "coop", "lambda": weight} for weight in (0.05, 0.1, 0.5, 1, 10)}
    ),
}
