"""A configuration: every setting, which models read it, and what the papers set it to.

Nothing here needs torch, so a spec is checked before any heavy import.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from cbmtune.cluster.errors import nearest

ENGINE = 1
"""Part of every key. It goes up when the same settings would train to another result."""

Stage = Literal["joint", "concepts", "target"]
Value = bool | int | float | str
Settings = Mapping[str, Value]


@dataclass(frozen=True)
class Recipe:
    """A model: the settings that only it reads, and its paper's values."""

    reads: frozenset[str]
    paper: Settings


MODELS = {
    "mvcbm": Recipe(frozenset({"training"}), {}),
    "coop": Recipe(
        frozenset({"beta"}),
        {
            "alpha": 0.01,
            "gamma": 0.01,
            "lr": 1e-3,
            "target_layers": "none",
            "bottleneck": "logits",
            "dropout": 0.5,
            "class_weights": False,
        },
    ),
}


def _known_model(name: str) -> str:
    if name not in MODELS:
        raise ValueError(f"there is no such model. {nearest(name, MODELS)}")
    return name


def _layers(value: object) -> str:
    text = "none" if value in (None, 0) else str(value)
    if not re.fullmatch(r"none|[1-9]\d{0,3}(-[1-9]\d{0,3}){0,7}", text):
        raise ValueError("give up to 8 widths below 10000 joined by '-', such as 256-64, or none")
    return text


Layers = Annotated[str, BeforeValidator(_layers)]
Weight = Annotated[float, Field(ge=0)]
Rate = Annotated[float, Field(gt=0)]
Epochs = Annotated[int, Field(ge=1, le=100_000)]


class Config(BaseModel):
    """One configuration. docs/spec.md explains the fields; a sampler chooses them in this order."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    model: Annotated[str, AfterValidator(_known_model)] = "mvcbm"
    training: Literal["sequential", "joint"] = "joint"
    fusion: Literal["mean", "lstm"] = "mean"
    encoder: str = "resnet18.tv_in1k"
    finetune: Literal["none", "last", "all"] = "none"
    batchnorm: Literal["train", "frozen"] = "train"
    encoder_lr_scale: Rate = 1.0
    size: int = Field(224, ge=4, le=2048)
    augment: Literal["none", "paper", "flips"] = "none"
    concept_layers: Layers = "256-64"
    dropout: float = Field(0.0, ge=0, lt=1)
    class_weights: bool = True
    batch: int = Field(16, ge=1, le=8192)
    alpha: Weight = 1.0
    beta: Weight = 0.01
    gamma: Weight = 0.0
    lambda_: Weight = Field(0.05, alias="lambda")
    weight_decay: Weight = 0.0
    halve_every: int = Field(0, ge=0)
    concept_lr: Rate = 1e-4
    concept_epochs: Epochs = 20
    bottleneck: Literal["probabilities", "logits", "hard"] = "probabilities"
    target_layers: Layers = "6"
    lr: Rate = 1e-4
    epochs: Epochs = 40

    @property
    def stages(self) -> tuple[Stage, ...]:
        sequential = self.settings().get("training") == "sequential"
        return ("concepts", "target") if sequential else ("joint",)

    @property
    def variant(self) -> str:
        settings = self.settings()
        return "-".join(str(settings[name]) for name in VARIANT if name in settings)

    def settings(self) -> dict[str, Value]:
        """The settings that this model reads, under their spec names."""
        values = self.model_dump(by_alias=True)
        return {name: value for name, value in values.items() if is_read(name, values)}

    def stage_settings(self, stage: Stage) -> dict[str, Value]:
        """What a stage's result depends on. Its own epoch count is not among it."""
        left_out = ABOVE_CONCEPTS if stage == "concepts" else {"epochs"}
        return {name: value for name, value in self.settings().items() if name not in left_out}

    def stack_key(self, stage: Stage) -> str:
        """Equal for configurations whose stage can train in one stack."""
        settings = self.stage_settings(stage)
        names = _TARGET_SHAPE if stage == "target" else settings.keys() - _PER_MEMBER
        return digest([stage, {name: settings[name] for name in names}])

    def rate(self, stage: Stage, epoch: int) -> float:
        """The learning rate in an epoch, counted from 0."""
        start = self.concept_lr if stage == "concepts" else self.lr
        return start * 0.5 ** (epoch // self.halve_every) if self.halve_every else start


SETTINGS = tuple(field.alias or name for name, field in Config.model_fields.items())
VARIANT = ("model", "training", "fusion")
ABOVE_CONCEPTS = frozenset({"concept_epochs", "bottleneck", "target_layers", "lr", "epochs"})
_TARGET_SHAPE = ("bottleneck", "target_layers", "batch", "class_weights")
_PER_MEMBER = {
    *("alpha", "beta", "gamma", "lambda", "dropout"),
    *("lr", "concept_lr", "weight_decay", "halve_every"),
}
_OPTIONAL = frozenset().union(*(recipe.reads for recipe in MODELS.values()))


def is_read(name: str, earlier: Settings) -> bool:
    """Whether a setting matters, given the settings that come before it."""
    if name in _OPTIONAL:
        return name in MODELS[str(earlier["model"])].reads
    if name in ("alpha", "concept_lr", "concept_epochs"):
        sequential = is_read("training", earlier) and earlier["training"] == "sequential"
        return sequential != (name == "alpha")
    if name in ("batchnorm", "encoder_lr_scale"):
        return earlier["finetune"] != "none"
    return name != "lambda" or earlier["gamma"] != 0


_DEFAULTS: dict[str, Value] = Config().model_dump(by_alias=True)


def paper_value(name: str, earlier: Settings, classes: int) -> Value:
    """The value that a setting has in the paper of the model chosen so far."""
    paper = MODELS[str(earlier.get("model", _DEFAULTS["model"]))].paper
    if name in paper:
        return paper[name]
    if name == "lr" and earlier.get("training") == "sequential":
        return 1e-2
    if name == "target_layers" and classes > 2:
        return "100"
    return _DEFAULTS[name]


def complete(given: Settings, classes: int) -> Config:
    """The configuration with these settings, and its paper's values for the others."""
    chosen: dict[str, Value] = {}
    for name in SETTINGS:
        if is_read(name, chosen):
            chosen[name] = given[name] if name in given else paper_value(name, chosen, classes)
    return Config.model_validate(chosen)


def widths(layers: str) -> tuple[int, ...]:
    return () if layers == "none" else tuple(map(int, layers.split("-")))


def digest(content: Any) -> str:
    """A short name for JSON content, the same in every process."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:20]
