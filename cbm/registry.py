"""The models: which parts each is made of, which settings it reads, and its paper's values."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

Value = bool | int | float | str
Settings = Mapping[str, Value]


@dataclass(frozen=True)
class ModelKind:
    """What a value of the `model` setting stands for."""

    parts: str = "plain"
    """Its heads: a key of `PARTS` in `parts.py`, or an import path."""
    reads: frozenset[str] = frozenset()
    """Its own settings. A setting that any model lists here is read only by those that do."""
    fixed: Settings = field(default_factory=dict)
    """Settings that define it. They are neither sampled nor shown."""
    paper: Settings = field(default_factory=dict)
    """Its paper's values, where they differ from the defaults of `Config`."""
    search: Mapping[str, Any] = field(default_factory=dict)
    """Its default search space, where that differs from the common one."""
    solver: str = ""
    """A key of `SOLVERS` in `solvers.py`, for a model that is not trained by gradient steps."""
    teacher_forcing: float = 0.0
    """The probability that training feeds the target head a concept's true value."""
    per_view: bool = False
    """Whether it classifies each view and averages the probabilities (late fusion)."""
    has_concepts: bool = True
    oracle: bool = False
    """Whether it reads the true concepts instead of the images."""

    @property
    def competes(self) -> bool:
        """Whether it can win a sweep. Black boxes and the true-concept model are references."""
        return self.has_concepts and not self.oracle


SET_LOGIT = 24.0
"""What the `gated` target head reads of a concept that is set: this if present, or its negative."""

_COOP_PAPER: dict[str, Value] = {"alpha": 0.01, "lr": 1e-3, "dropout": 0.5, "class_weights": False}
_LINEAR: dict[str, Value] = {"target_layers": "none", "bottleneck": "logits"}
_NO_CONCEPT_LOSS: dict[str, Value] = {"alpha": 0.0, "concept_noise": 0.0}
_NO_BOTTLENECK = _NO_CONCEPT_LOSS | _LINEAR
_FROZEN: dict[str, Value] = {
    "finetune": "none",
    "augment": "none",
    "fusion": "mean",
    "concept_layers": "none",
    "encoders": "shared",
}
_NO_SHARED: dict[str, Value] = _FROZEN | {"gamma": 0.0, "dropout": 0.0, "standardise": False}
_NO_SHARED |= {"projection": 0}
_PLAIN_VIEWS: dict[str, Value] = {"zoom": 1.0, "silhouette": False, "mirror": False, "depths": 0}
_NO_IMAGE: dict[str, Value] = _NO_SHARED | _PLAIN_VIEWS | {"encoder": "tiny", "size": 8}
_NO_IMAGE |= {"by_name": False}
EMBEDDINGS = "embeddings"
"""The `encoder` of data whose views are precomputed embeddings."""
NO_PIXELS: dict[str, Value] = _PLAIN_VIEWS | {"finetune": "none", "augment": "none", "size": 8}
"""What that encoder fixes."""
_SOLVED: dict[str, Value] = (
    _NO_SHARED | _NO_BOTTLENECK | {"lr": 1.0, "epochs": 1, "batch": 64, "optimiser": "adam"}
)
_SOLVED |= {"weight_decay": 0.0, "halve_every": 0, "plateau": 0, "patience": 0}
_POST_HOC = {"svm_c": {"log": [1e-3, 1]}, "sparsity": {"log": [1e-4, 1e-1]}}
_CORRECTED = frozenset({"random_interventions", "warm_start"})
_TRAINING = _CORRECTED | {"training"}

INPUTS_ONLY = "inputs-only"
"""The reference that reads the clinical variables and no image."""

MODELS = {
    "mvcbm": ModelKind(reads=_TRAINING),
    "coop": ModelKind(reads=_CORRECTED | {"beta"}, paper=_COOP_PAPER | _LINEAR | {"gamma": 0.01}),
    "ridge": ModelKind(
        "gated",
        frozenset({"cross_fit"}),
        {name: value for name, value in _SOLVED.items() if name != "target_layers"},
        {"class_weights": False, "target_layers": "none"},
        {"target_layers": ["none", "32"], "cross_fit": [0.0, 0.1]},
        solver="ridge",
    ),
    "cbm": ModelKind(
        reads=_TRAINING,
        paper=_COOP_PAPER | _LINEAR | {"concept_lr": 1e-3},
        search={"training": ["independent", "sequential", "joint"]},
    ),
    "single-cbm": ModelKind(reads=_TRAINING, fixed={"fusion": "first", "encoders": "shared"}),
    "cem": ModelKind(
        "embedding",
        fixed={"bottleneck": "probabilities"},
        paper=_COOP_PAPER | {"target_layers": "none"},
        teacher_forcing=0.25,
    ),
    "cbm-ar": ModelKind(
        "autoregressive",
        fixed={"bottleneck": "hard", "alpha": 1.0},
        paper=_COOP_PAPER | {"target_layers": "none"},
        teacher_forcing=1.0,
    ),
    "pcbm": ModelKind(reads=frozenset(_POST_HOC), fixed=_SOLVED, search=_POST_HOC, solver="pcbm"),
    "pcbm-h": ModelKind(
        "residual", frozenset(_POST_HOC), _SOLVED, search=_POST_HOC, solver="pcbm-h"
    ),
    "label-free": ModelKind(
        reads=frozenset({"sparsity"}), fixed=_SOLVED, search=_POST_HOC, solver="label-free"
    ),
    "ssmvcbm": ModelKind(
        "semi-supervised",
        frozenset({"side", "adversary"}),
        {"training": "sequential", "beta": 1.0},
        search={"side": [5, 10, 20], "adversary": {"log": [1e-3, 1]}},
    ),
    "mvbm": ModelKind(fixed=_NO_CONCEPT_LOSS, has_concepts=False),
    "standard": ModelKind("direct", fixed=_NO_BOTTLENECK, paper=_COOP_PAPER, has_concepts=False),
    "late-fusion": ModelKind(
        "late",
        fixed=_NO_BOTTLENECK | {"fusion": "mean", "by_name": False, "gamma": 0.0, "dropout": 0.0},
        paper={"concept_layers": "none", "lr": 1e-3},
        per_view=True,
        has_concepts=False,
    ),
    "radiomics": ModelKind(
        "forest",
        fixed=_SOLVED | _PLAIN_VIEWS | {"encoder": "radiomics", "by_name": False},
        solver="forest",
        per_view=True,
        has_concepts=False,
    ),
    "true-concepts": ModelKind(
        "prior",
        frozenset({"warm_start"}),
        fixed=_NO_IMAGE | {"alpha": 1.0, "bottleneck": "probabilities", "concept_noise": 0.0},
        paper={"lr": 1e-2},
        teacher_forcing=1.0,
        oracle=True,
    ),
    INPUTS_ONLY: ModelKind(
        "prior", fixed=_SOLVED | _NO_IMAGE, solver="variables", has_concepts=False
    ),
    "random": ModelKind(
        "random",
        fixed=_SOLVED | _NO_IMAGE | {"class_weights": False},
        solver="none",
        has_concepts=False,
    ),
}


def model_kind(model: str) -> ModelKind:
    """A name that is not in `MODELS` is the import path of a user's model, which trains jointly."""
    return MODELS.get(model) or ModelKind(parts=model)
