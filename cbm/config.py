"""A configuration: every setting, which models read it, and what the papers set it to.

Nothing here needs torch, so a spec is checked before any heavy import.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic.fields import FieldInfo

from cbmtune.cbm.plugins import is_import_path
from cbmtune.cbm.registry import (
    EMBEDDINGS,
    MODELS,
    NO_PIXELS,
    ModelKind,
    Settings,
    Value,
    model_kind,
)
from cbmtune.cbm.setting_scope import Scope
from cbmtune.cluster.errors import nearest

ENGINE = 4
"""The version of the training code. Raise it when the same settings would train to another result.

It names the feature caches. A run records the one that it began under, for the keys of its fits.
"""

_FOCUS_GRID = 16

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


def _finetunes(earlier: Settings) -> bool:
    return earlier["finetune"] != "none"


def _pools(earlier: Settings) -> bool:
    return not _finetunes(earlier) and bool(earlier["depths"])


def _averages_views(earlier: Settings) -> bool:
    per_view = _finetunes(earlier) and earlier["encoders"] == "per-view"
    return earlier["fusion"] == "mean" and not per_view


def _is_joint(earlier: Settings) -> bool:
    return earlier["training"] == "joint"


_FRAMING = Scope("concepts", cache="features", follows_search=True)
_POOLING = Scope("concepts", read_if=_pools, follows_search=True)
_FINETUNING = Scope("concepts", read_if=_finetunes)
_PER_MEMBER = Scope("concepts", per_member=True)


class Config(BaseModel):
    """One configuration. A sampler chooses the fields in this order.

    A new setting needs a `Scope`, and a default under which training is as it was before. Runs and
    models that were stored without the setting are read with that default, so it never changes. To
    turn the setting on for new sweeps, put it in the default space.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    model: Annotated[str, AfterValidator(_known_model), Scope("both")] = "mvcbm"
    """A model's name, or the import path of your own."""
    training: Annotated[Literal["independent", "sequential", "joint"], Scope("both")] = "joint"
    """How `mvcbm`, `cbm` and `single-cbm` are trained: `independent`, `sequential` or `joint`."""
    fusion: Annotated[Literal["mean", "max", "lstm", "attention", "first"], Scope("concepts")] = (
        "mean"
    )
    """How a subject's views are combined: `mean`, `lstm`, `attention`, the `first` alone, or the
    `max` of each view's own output of the shared layers."""
    encoder: Annotated[str, Scope("concepts", "encoder", follows_search=True)] = "resnet18.tv_in1k"
    """The image encoder: a timm name, a weights file, `tiny`, `radiomics`, or an import path.
    For precomputed embeddings it is `embeddings`."""
    finetune: Annotated[Literal["none", "last", "all"], Scope("concepts", "features")] = "none"
    """How much of the encoder is fine-tuned: `none`, its `last` block, or `all`."""
    encoders: Annotated[Literal["shared", "per-view"], _FINETUNING] = "shared"
    """Whether all views have one `shared` fine-tuned encoder, or each of the first eight has its
    own (`per-view`)."""
    by_name: Annotated[bool, Scope("concepts", read_if=_averages_views, follows_search=True)] = (
        False
    )
    """[Fuse named views by name](models.md#named-views): give the heads each name's own mean, side
    by side. It needs the fusion `mean` and a shared encoder."""
    batchnorm: Annotated[Literal["train", "frozen"], replace(_FINETUNING, cache="encoder")] = (
        "train"
    )
    """Whether fine-tuning updates batch-norm statistics: `train`, or `frozen` for small batches."""
    encoder_lr_scale: Annotated[Rate, _FINETUNING] = 1.0
    """The fine-tuned encoder's learning rate, as a multiple of the heads'."""
    average: Annotated[bool, _FINETUNING] = False
    """When fine-tuning, score and save an exponential moving average (EMA) of the weights."""
    size: Annotated[int, _FRAMING] = Field(224, ge=4, le=2048)
    """The side of the encoder's square input, in pixels."""
    zoom: Annotated[float, _FRAMING] = Field(1.0, ge=1, le=8)
    """Centre-crop each view by this factor: 2 keeps half its width."""
    depths: Annotated[int, replace(_FRAMING, read_if=lambda s: not _finetunes(s))] = Field(
        0, ge=0, le=8
    )
    """At how many evenly spaced depths a frozen encoder's patch vectors are read. With 0, the heads
    read only the encoder's own vector, such as its class token."""
    pooling: Annotated[Literal["own", "even", "centre", "focus", "mask"], _POOLING] = "even"
    """[How the patches are pooled](models.md#pooling): `even`, around the `centre` too, by a
    `focus` that is learnt from masks, by the `mask` itself, or not at all (`own`)."""
    focus_grid: Annotated[int, replace(_POOLING, cache="features")] = Field(0, ge=0, le=64)
    """The side of the grid of patches that is cached for a focus. With 0, `pooling: focus` takes
    16, and the other poolings cache none."""
    silhouette: Annotated[bool, _FRAMING] = False
    """Also encode the shape of each view's mask. The data needs masks."""
    mirror: Annotated[bool, replace(_FRAMING, read_if=lambda s: s["finetune"] != "last")] = False
    """Average each view's features with its mirror image's, except in fine-tuning steps."""
    projection: Annotated[int, replace(_POOLING, read_if=lambda s: not _finetunes(s))] = Field(
        0, ge=0, le=2048
    )
    """Give the heads only so many principal components of the standardised frozen features, found
    on the fold's training subjects; 0 is all features."""
    standardise: Annotated[
        bool, Scope("concepts", read_if=lambda s: not (_finetunes(s) or s["projection"]))
    ] = False
    """Standardise frozen features with the mean and deviation of the fold's training subjects."""
    augment: Annotated[Literal["none", "paper", "flips"], Scope("concepts", "features")] = "none"
    """Data augmentation: `none`, `flips` (flips and quarter turns), or the MVCBM `paper`'s."""
    concept_layers: Annotated[Layers, Scope("concepts")] = "256-64"
    """Widths of the shared layers between the fused features and the concepts, or `none`."""
    dropout: Annotated[float, _PER_MEMBER] = Field(0.0, ge=0, lt=1)
    """The dropout rate on the output of the shared layers."""
    class_weights: Annotated[bool, Scope("both")] = True
    """Weight the losses so as to balance the classes, and each concept's values."""
    batch: Annotated[int, Scope("both", follows_search=True)] = Field(16, ge=1, le=8192)
    """The most subjects in a batch. An epoch is split into batches of nearly equal size."""
    concept_noise: Annotated[Weight, Scope("concepts")] = 0.0
    """The largest σ of the Gaussian noise that training adds to the concept labels."""
    side: Annotated[int, Scope("both")] = Field(5, ge=1, le=1024)
    """The width of SSMVCBM's side channel: its learnt representation beside the concepts."""
    adversary: Annotated[Weight, Scope("concepts")] = 0.01
    """The weight of SSMVCBM's adversarial loss."""
    svm_c: Annotated[Rate, _PER_MEMBER] = 0.01
    """The regularisation parameter C of PCBM's concept SVMs."""
    sparsity: Annotated[Rate, _PER_MEMBER] = 1e-3
    """The elastic net's strength, in PCBM and the label-free model."""
    alpha: Annotated[Weight, replace(_PER_MEMBER, read_if=_is_joint)] = 1.0
    """α, the weight of the concept loss in joint training."""
    beta: Annotated[Weight, _PER_MEMBER] = 0.01
    """β, the weight of coop-CBM's auxiliary label loss."""
    gamma: Annotated[Weight, _PER_MEMBER] = 0.0
    """γ, the weight of the concept orthogonal loss (COL). Outside coop-CBM it is 0 unless you set
    it."""
    lambda_: Annotated[Weight, replace(_PER_MEMBER, read_if=lambda s: s["gamma"] != 0)] = Field(
        0.05, alias="lambda"
    )
    """λ, the concept orthogonal loss's weight on pairs of subjects that differ in a concept."""
    optimiser: Annotated[Literal["adam", "sgd"], Scope("both")] = "adam"
    """`adam`, or `sgd` with momentum 0.9."""
    weight_decay: Annotated[Weight, Scope("both", per_member=True)] = 0.0
    """The L2 penalty on the weights."""
    halve_every: Annotated[int, Scope("both", per_member=True)] = Field(0, ge=0)
    """Epochs between halvings of the learning rate; 0 is never."""
    plateau: Annotated[int, Scope("both")] = Field(0, ge=0)
    """Cut the learning rate tenfold after this many epochs without a lower loss on a tenth of the
    training groups, which is held out; 0 is never."""
    patience: Annotated[int, Scope("both")] = Field(0, ge=0)
    """Early stopping: end training, with its latest weights, after this many epochs without a lower
    loss on a tenth of the training groups, which is held out; 0 is never."""
    concept_lr: Annotated[Rate, replace(_PER_MEMBER, read_if=lambda s: not _is_joint(s))] = 1e-4
    """The learning rate of the concept stage in sequential and independent training."""
    # The concept stage is saved at every listed count, and the target stage picks one of those.
    concept_epochs: Annotated[
        Epochs,
        Scope("target", per_member=True, read_if=lambda s: not _is_joint(s), follows_search=True),
    ] = 20
    """Epochs of the concept stage in sequential and independent training. One fit serves every
    listed count."""
    bottleneck: Annotated[Literal["probabilities", "logits", "hard"], Scope("target")] = (
        "probabilities"
    )
    """What the target head reads of the concepts: `probabilities`, `logits` or `hard` (0 or 1)."""
    random_interventions: Annotated[
        float,
        Scope(
            "target",
            read_if=lambda s: s["bottleneck"] != "logits" and s["training"] != "independent",
        ),
    ] = Field(0.0, ge=0, le=1)
    """The probability that training gives the target head a concept's true value, so that it learns
    to answer from corrected concepts."""
    target_layers: Annotated[Layers, Scope("target")] = "6"
    """Widths of the target head's hidden layers, or `none` for a linear head."""
    cross_fit: Annotated[
        Weight, Scope("target", per_member=True, read_if=lambda s: s["target_layers"] == "none")
    ] = 0.0
    """How freely a linear `ridge` learns from the held-out logits of concepts that are not set, as
    an inverse L2 penalty. With 0, concepts count only as their true values would."""
    warm_start: Annotated[
        bool,
        Scope(
            "target", read_if=lambda s: s["target_layers"] == "none" and s["bottleneck"] != "logits"
        ),
    ] = False
    """Start a linear target head from logistic regression on the true concepts."""
    lr: Annotated[Rate, Scope("target", per_member=True)] = 1e-4
    """The learning rate of joint training, or of the target stage."""
    epochs: Annotated[Epochs, Scope("neither", follows_search=True)] = 40
    """Epochs of joint training, or of the target stage. A fit trains to the largest listed count
    and is scored at each, and the best fold mean picks one. A range lists up to eight."""

    @model_validator(mode="before")
    @classmethod
    def _with_fixed_settings(cls, given: Any) -> Any:
        if not isinstance(given, Mapping) or "model" not in given:
            return given
        return {**given, **_fixed(given)}

    @property
    def kind(self) -> ModelKind:
        return model_kind(self.model)

    @property
    def stages(self) -> tuple[Stage, ...]:
        return ("joint",) if self.training == "joint" else ("concepts", "target")

    @property
    def branches(self) -> int:
        """How many encoders read each view: two when SSMVCBM is fine-tuned, and otherwise one."""
        return 2 if "side" in self.kind.reads and self.finetune != "none" else 1

    @property
    def fuses_by_name(self) -> bool:
        return self.by_name and _averages_views(vars(self))

    @property
    def starts_warm(self) -> bool:
        return self.warm_start and is_read("warm_start", self.model_dump(by_alias=True))

    @property
    def pools_patches(self) -> bool:
        return self.finetune == "none" and self.depths > 0

    @property
    def has_readout(self) -> bool:
        """Whether a pooling or a projection stands between the encoder and the heads."""
        return self.finetune == "none" and bool(self.depths or self.projection)

    @property
    def grid(self) -> int:
        """The side of the cached grid of patches."""
        return self.pools_patches * (self.focus_grid or _FOCUS_GRID * (self.pooling == "focus"))

    @property
    def framing(self) -> tuple[int, float, bool]:
        """The arguments of `Dataset.pixels`."""
        return self.size, self.zoom, self.silhouette

    def teacher_forcing(self, stage: Stage) -> float:
        """The probability that the target head trains on a concept's true value."""
        if (stage, self.training) == ("target", "independent"):
            return 1.0
        own = stage != "concepts" and self.bottleneck != "logits"
        return self.kind.teacher_forcing or own * self.random_interventions

    @property
    def variant(self) -> str:
        """Its model, training and fusion, as in `mvcbm-joint-mean`."""
        settings = self.settings()
        return "-".join(str(settings[name]) for name in VARIANT if name in settings)

    def settings(self, stage: Stage | None = None) -> dict[str, Value]:
        """The settings that this model reads, under their spec names.

        With a `stage`, only those that its result depends on, apart from its own epoch count.
        """
        values = self.model_dump(by_alias=True)
        later = {None: (), "concepts": ("target", "neither")}.get(stage, ("neither",))
        return {
            name: value
            for name, value in values.items()
            if SCOPES[name].stage not in later and is_read(name, values)
        }

    def stage_settings(self, stage: Stage) -> dict[str, Value]:
        """What stored ids and keys hash. Adding a setting must leave them as they are, so one that
        format 1 did not have is left out at its default."""
        return {
            name: value
            for name, value in self.settings(stage).items()
            if name in _FORMAT_1 or value != _DEFAULTS[name]
        }

    def stack_key(self, stage: Stage) -> str:
        """Configurations with the same key can train this stage in one stack."""
        # A target stage starts from stored concept logits, however those were made.
        shared = {
            name: value
            for name, value in self.settings(stage).items()
            if not SCOPES[name].per_member and (stage, SCOPES[name].stage) != ("target", "concepts")
        }
        return digest([stage, shared])

    def feature_settings(self) -> dict[str, Value]:
        """The settings that cached features depend on, besides the encoder's weights."""
        values = self.model_dump(by_alias=True)
        return {name: values[name] for name in SETTINGS if SCOPES[name].cache == "features"}

    def encoder_config(self) -> "Config":
        """This configuration with only its encoder's settings, and defaults for the rest."""
        values = self.model_dump(by_alias=True) | {"focus_grid": self.grid}
        return Config.model_validate({n: values[n] for n in SETTINGS if SCOPES[n].cache})

    def rate(self, stage: Stage, epoch: int) -> float:
        """The learning rate in an epoch, counted from 0."""
        start = self.concept_lr if stage == "concepts" else self.lr
        return start * 0.5 ** (epoch // self.halve_every) if self.halve_every else start


def _scope(name: str, field: FieldInfo) -> Scope:
    scopes = [item for item in field.metadata if isinstance(item, Scope)]
    assert len(scopes) == 1, f"Config.{name} needs a Scope, which says what it affects."
    return scopes[0]


SCOPES = {field.alias or name: _scope(name, field) for name, field in Config.model_fields.items()}
SETTINGS = tuple(SCOPES)
VARIANT = ("model", "training", "fusion")
_DEFAULTS: dict[str, Value] = Config().model_dump(by_alias=True)
_FORMAT_1 = frozenset(
    """model training fusion encoder finetune encoders batchnorm encoder_lr_scale average size zoom
    silhouette mirror standardise augment concept_layers dropout class_weights batch concept_noise
    side adversary svm_c sparsity alpha beta gamma lambda optimiser weight_decay halve_every plateau
    patience concept_lr concept_epochs bottleneck target_layers lr""".split()  # noqa: SIM905
)
"""The settings that format 1 hashes even at their defaults. Never add to it."""
_OPTIONAL = frozenset().union(*(kind.reads for kind in MODELS.values()))


def _fixed(settings: Settings) -> Settings:
    """The settings that the model and its kind of training determine."""
    kind = model_kind(str(settings.get("model", "mvcbm")))
    implied: dict[str, Value] = {"silhouette": True} if settings.get("pooling") == "mask" else {}
    implied |= NO_PIXELS if settings.get("encoder") == EMBEDDINGS else {}
    if "training" not in kind.reads:
        implied["training"] = "joint"
    elif settings.get("training") == "independent":  # Its target head learns from zeros and ones.
        implied["bottleneck"] = "probabilities"
    return {**implied, **kind.fixed}


def is_read(name: str, earlier: Settings) -> bool:
    """Whether a setting can be chosen and has an effect, given the settings before it."""
    if name in (fixed := _fixed(earlier)):
        return False
    if name in _OPTIONAL and name not in model_kind(str(earlier["model"])).reads:
        return False
    return SCOPES[name].read_if({**earlier, **fixed})


def combinations(
    options: Callable[[str, Settings], Iterable[Value]], names: Sequence[str] = SETTINGS
) -> Iterator[Settings]:
    """Every way to choose the leading settings `names`, skipping those that are not read.

    `options` gives the values that a setting may take after the settings chosen before it.
    """

    def after(earlier: Settings, place: int) -> Iterator[Settings]:
        if place == len(names):
            yield earlier
        elif is_read(name := names[place], earlier):
            for value in options(name, earlier):
                yield from after({**earlier, name: value}, place + 1)
        else:
            yield from after(earlier, place + 1)

    return after({}, 0)


def choose(pick: Callable[[str, Settings], Value]) -> Config:
    """The configuration in which `pick` decides each setting that is read."""
    return Config.model_validate(next(combinations(lambda name, earlier: [pick(name, earlier)])))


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
    return choose(lambda name, earlier: given.get(name, paper_value(name, earlier, classes)))


def widths(layers: str) -> tuple[int, ...]:
    return () if layers == "none" else tuple(map(int, layers.split("-")))


def digest(content: Any) -> str:
    """A short name for JSON content, the same in every process."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:20]
