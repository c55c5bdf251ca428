"""A configuration: every setting, which models read it, and what the papers set it to.

Nothing here needs torch, so a spec is checked before any heavy import.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from cbmtune.cbm.plugins import is_import_path
from cbmtune.cbm.registry import MODELS, ModelKind, Settings, Value, model_kind
from cbmtune.cluster.errors import nearest

ENGINE = 3
"""Part of every key. It goes up when the same settings would train to another result."""

Stage = Literal["joint", "concepts", "target"]


def _known_model(name: str) -> str:
    if name not in MODELS and not is_import_path(name):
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
    """One configuration. A sampler chooses the fields in this order."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    model: Annotated[str, AfterValidator(_known_model)] = "mvcbm"
    """One of the models, or an import path."""
    training: Literal["independent", "sequential", "joint"] = "joint"
    """For `mvcbm`, `cbm` and `single-cbm`: `independent`, `sequential` or `joint`."""
    fusion: Literal["mean", "lstm", "attention", "first"] = "mean"
    """`mean`, `lstm`, `attention`, or the `first` view alone."""
    encoder: str = "resnet18.tv_in1k"
    """A timm name, a weights file, `tiny`, `radiomics`, or an import path."""
    finetune: Literal["none", "last", "all"] = "none"
    """How much of the encoder trains: `none`, `last` (block) or `all`."""
    encoders: Literal["shared", "per-view"] = "shared"
    """`shared`, or `per-view`: a trained copy for each position of a view, up to eight."""
    batchnorm: Literal["train", "frozen"] = "train"
    """Whether a trained encoder updates its statistics: `train`, or `frozen` for small batches."""
    encoder_lr_scale: Rate = 1.0
    """A trained encoder's learning rate over the heads'."""
    average: bool = False
    """Score and save a running average of a trained encoder's and its heads' weights."""
    size: int = Field(224, ge=4, le=2048)
    """The side in pixels at which views are fed."""
    zoom: float = Field(1.0, ge=1, le=8)
    """Read only the centre of each view: 2 is half its width."""
    silhouette: bool = False
    """Also encode the shape of each view's mask. The data needs masks."""
    mirror: bool = False
    """Average each view's vector with its mirror image's, except while the encoder trains."""
    standardise: bool = False
    """Centre and scale frozen features, by the training part alone."""
    augment: Literal["none", "paper", "flips"] = "none"
    """`none`, `flips` (the square's eight symmetries) or `paper` (the MVCBM paper's changes)."""
    concept_layers: Layers = "256-64"
    """Widths of the shared layers, or `none`."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """On the last shared vector."""
    class_weights: bool = True
    """Balance the classes and each concept's values."""
    batch: int = Field(16, ge=1, le=8192)
    """Subjects in a batch, at most. An epoch's batches are of even size."""
    concept_noise: Weight = 0.0
    """The largest σ of noise on the concept labels."""
    side: int = Field(5, ge=1, le=1024)
    """SSMVCBM's number of free values."""
    adversary: Weight = 0.01
    """The weight of its adversary's loss."""
    svm_c: Rate = 0.01
    """C of PCBM's concept SVMs."""
    sparsity: Rate = 1e-3
    """The elastic net's strength, in PCBM and the label-free model."""
    alpha: Weight = 1.0
    """α, the concept loss's weight in joint training."""
    beta: Weight = 0.01
    """β, the weight of coop-CBM's auxiliary label loss."""
    gamma: Weight = 0.0
    """γ, the weight of COL. Outside coop-CBM it is 0 unless you set it."""
    lambda_: Weight = Field(0.05, alias="lambda")
    """λ, COL's weight on pairs that differ."""
    optimiser: Literal["adam", "sgd"] = "adam"
    """`adam`, or `sgd` with momentum 0.9."""
    weight_decay: Weight = 0.0
    """The L2 penalty."""
    halve_every: int = Field(0, ge=0)
    """Epochs between halvings of the learning rate; 0 is never."""
    plateau: int = Field(0, ge=0)
    """Cut the rate tenfold after so many epochs without a lower loss on an inner split, a tenth of
    the training part's groups; 0 is never."""
    patience: int = Field(0, ge=0)
    """Stop after so many such epochs, with the weights as they are then; 0 is never."""
    concept_lr: Rate = 1e-4
    """The learning rate of sequential training's concept stage."""
    concept_epochs: Epochs = 20
    """Its epochs. One run serves every listed count."""
    bottleneck: Literal["probabilities", "logits", "hard"] = "probabilities"
    """What the target head reads: `probabilities`, `logits` or `hard`."""
    target_layers: Layers = "6"
    """The target head's hidden widths, or `none`."""
    lr: Rate = 1e-4
    """The learning rate of joint training, or of the target stage."""
    epochs: Epochs = 40
    """Not sampled: a fit trains to the largest count and is scored at each, and the fold mean picks
    one. A range lists up to eight."""

    @model_validator(mode="before")
    @classmethod
    def _with_fixed_settings(cls, given: Any) -> Any:
        if not isinstance(given, Mapping) or "model" not in given:
            return given
        return {**given, **_fixed(given)}

    @property
    def recipe(self) -> ModelKind:
        return model_kind(self.model)

    @property
    def stages(self) -> tuple[Stage, ...]:
        return ("joint",) if self.training == "joint" else ("concepts", "target")

    @property
    def branches(self) -> int:
        """How many trained encoders read each view."""
        return 2 if "side" in self.recipe.reads and self.finetune != "none" else 1

    @property
    def framing(self) -> tuple[int, float, bool]:
        """What `Dataset.pixels` takes."""
        return self.size, self.zoom, self.silhouette

    def teacher_forcing(self, stage: Stage) -> float:
        """How often a stage's target head trains on a concept's true value."""
        return (
            1.0
            if (stage, self.training) == ("target", "independent")
            else self.recipe.teacher_forcing
        )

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
        return digest([stage, {name: settings.get(name) for name in names}])

    def feature_settings(self) -> dict[str, Value]:
        """The settings that cached features depend on, besides the encoder's weights."""
        return self.model_dump(include=_FEATURE_SETTINGS)

    def encoder_config(self) -> "Config":
        """This configuration with only its encoder's settings, and defaults for the rest."""
        return Config(encoder=self.encoder, batchnorm=self.batchnorm, **self.feature_settings())  # type: ignore[arg-type]

    def rate(self, stage: Stage, epoch: int) -> float:
        """The learning rate in an epoch, counted from 0."""
        start = self.concept_lr if stage == "concepts" else self.lr
        return start * 0.5 ** (epoch // self.halve_every) if self.halve_every else start


SETTINGS = tuple(field.alias or name for name, field in Config.model_fields.items())
VARIANT = ("model", "training", "fusion")
ABOVE_CONCEPTS = frozenset({"concept_epochs", "bottleneck", "target_layers", "lr", "epochs"})
_TARGET_SHAPE = {
    *("model", "training", "side", "bottleneck", "target_layers"),
    *("batch", "class_weights", "optimiser", "plateau", "patience"),
}
_PER_MEMBER = {
    *("alpha", "beta", "gamma", "lambda", "dropout"),
    *("lr", "concept_lr", "weight_decay", "halve_every", "svm_c", "sparsity"),
}
_FEATURE_SETTINGS = {"finetune", "size", "zoom", "silhouette", "mirror", "augment"}
_OPTIONAL = frozenset().union(*(recipe.reads for recipe in MODELS.values()))


def _fixed(settings: Settings) -> Settings:
    """What the model, and the way it is trained, leave no choice in."""
    recipe = model_kind(str(settings.get("model", "mvcbm")))
    if "training" not in recipe.reads:
        return {"training": "joint", **recipe.fixed}
    if settings.get("training") == "independent":  # Its target head learns from zeros and ones.
        return {"bottleneck": "probabilities", **recipe.fixed}
    return recipe.fixed


def is_read(name: str, earlier: Settings) -> bool:
    """Whether a setting is open and matters, given the settings that come before it."""
    if name == "model":
        return True
    if name in (fixed := _fixed(earlier)):
        return False
    if name in _OPTIONAL:
        return name in model_kind(str(earlier["model"])).reads
    known = {**earlier, **fixed}
    if name in ("alpha", "concept_lr", "concept_epochs"):
        return (known["training"] == "joint") == (name == "alpha")
    if name in ("encoders", "batchnorm", "encoder_lr_scale", "average"):
        return known["finetune"] != "none"
    if name == "mirror":
        return known["finetune"] != "last"
    if name == "standardise":
        return known["finetune"] == "none"
    return name != "lambda" or known["gamma"] != 0


_DEFAULTS: dict[str, Value] = Config().model_dump(by_alias=True)


def paper_value(name: str, earlier: Settings, classes: int) -> Value:
    """The value that a setting has in the paper of the model chosen so far."""
    paper = model_kind(str(earlier.get("model", _DEFAULTS["model"]))).paper
    if name in paper:
        return paper[name]
    if name == "lr" and {**earlier, **_fixed(earlier)}.get("training") != "joint":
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
