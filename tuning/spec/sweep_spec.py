"""A sweep's spec: defaults, then one YAML file, then `key=value` overrides."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from cbmtune.cbm.config import SETTINGS
from cbmtune.cbm.evaluation.scoring import CONCEPT_AUROC, GOALS, INTERVENTION_AREA
from cbmtune.cluster.documents import parse_yaml, validate
from cbmtune.cluster.errors import UserError, nearest
from cbmtune.cluster.storage.uris import open_file
from cbmtune.datasets.dataset import BUILTIN, Dataset, open_dataset
from cbmtune.datasets.shifts.shift import Shift, shifted
from cbmtune.tuning.spec.presets import PRESETS
from cbmtune.tuning.spec.space import Space, parse_dimension

MAY_CHANGE = {"data", "out", "trials", "hours", "resources", "checkpoint_seconds"}
"""The keys that say where and how long a sweep runs, and not what it finds."""
_FORMAT_1 = frozenset(
    """finalists folds repeats holdout nested seed metric concept_weight objectives interventions
    sampler prune precision rows shift concept_share duplicate_share background attribute agreement
    corruption severity""".split()  # noqa: SIM905
)
"""The keys, and those of `shift`, that format 1 hashes even at their defaults. Never add to it."""


def _known_metric(name: str) -> str:
    if name not in GOALS:
        raise ValueError(f"there is no metric '{name}'. {nearest(name, GOALS)}")
    return name


def _plain_space(space: dict[str, Any]) -> dict[str, Any]:
    return {name: parse_dimension(name, written).written() for name, written in space.items()}


def _plain_settings(settings: dict[str, Any]) -> dict[str, Any]:
    for name, value in (settings := _plain_space(settings)).items():
        if isinstance(value, list | dict):
            raise ValueError(f"{name} is {value}, and a configuration has one value of a setting.")
    return settings


class _Strict(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, populate_by_name=True
    )


class Resources(_Strict):
    """What each trial gets. Whatever is not given is chosen from the cluster and measurements."""

    gpus: float | None = Field(None, ge=0, le=1)
    """The share of a GPU for each trial that needs one: by default measured. 0 keeps a sweep on
    CPUs."""
    cpus: int | None = Field(None, ge=1)
    """Cores, and so threads, for each trial: by default 1, or more when trials are few. A trial
    on a GPU reserves cores only if this is given."""
    slots: int | None = Field(None, ge=1)
    """Trials at once: by default all that fit. Set it above that to make an autoscaling cluster
    grow."""
    stack: int | None = Field(None, ge=1)
    """The most configurations in one stack: by default measured."""


class Spec(_Strict):
    data: str = BUILTIN
    """An imported data set: a folder or an `s3://` URI."""
    out: str | None = None
    """The run's folder or `s3://` URI. By default it is `runs/<data>-<hash>`, so that the same
    command finds the same run. In a job with an uploaded working directory, a relative path is
    under your home."""
    from_: str | None = Field(None, alias="from")
    """An earlier run on other data, [whose best configurations go first](studies.md#new-data). In
    Python the keyword is `from_`."""
    first: tuple[Annotated[dict[str, Any], AfterValidator(_plain_settings)], ...] = ()
    """Configurations to [try first](studies.md#configurations-to-try-first), as a list of
    settings."""
    trials: int | None = Field(None, ge=1, le=100_000)
    """Configurations to sample from this space: by default up to 64, or 24 on the built-in data,
    while they gain. Those that go first, finalists and references come on top. A grid ignores
    it."""
    hours: float | None = Field(None, gt=0)
    """This command's time limit. Fits in progress stop at a checkpoint, and the run is scored."""
    finalists: int | None = Field(None, ge=0, le=16)
    """How many of the best frozen configurations go on to fine-tune their encoder. The default
    depends on the data and the hardware."""
    references: bool = True
    """Whether the [reference rows](#references) follow the search. A grid has none."""
    folds: int | None = Field(None, ge=2, le=100)
    """The number of cross-validation folds, which are stratified and grouped. The default is 5, or
    the data set's own folds, or its validation split if that has 500 subjects or more."""
    repeats: int = Field(1, ge=1, le=100)
    """Repeated cross-validation: how many times the folds are drawn."""
    holdout: float | None = Field(None, ge=0.05, le=0.5)
    """Monte Carlo cross-validation: each fold is its own draw of this share of the subjects, from
    0.05 to 0.5."""
    nested: bool = False
    """Nested cross-validation: repeat the whole search without each fold, and score its winner
    there."""
    seed: int = Field(0, ge=0, lt=2**31)
    """The random seed of the folds, initial weights, batches and sampler."""
    metric: Annotated[str, AfterValidator(_known_metric)] = "auroc"
    """The score to optimise: `auroc`, `aupr` (average precision), `accuracy`, `balanced_accuracy`,
    `macro_f1`, `log_loss` or `intervention_area`. With more than two classes, `auroc` and `aupr`
    are the mean of each class against the rest."""
    concept_weight: float = Field(0.25, ge=0)
    """The objective is the metric (negated for `log_loss`) plus this × mean concept AUROC. It keeps
    a model whose concepts mean nothing from winning. The default search adds
    [more rules](scores.md#how-the-winner-is-chosen)."""
    objectives: tuple[Literal["task", "concepts", "interventions"], ...] = ()
    """Two or three of `task`, `concepts` and `interventions`: search for their Pareto front,
    without pruning."""
    interventions: bool = False
    """Also score every configuration with its concepts corrected."""
    sampler: Literal["tpe", "gp", "random", "grid"] = "tpe"
    """`tpe`, `gp`, `random` or `grid`. A grid runs exactly its points, up to 10,000. The others
    start with each variant's paper values, where your space allows them."""
    prune: bool = True
    """Stop a configuration early when its first epochs or folds trail the best."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """The encoder's precision: `float32` or `bfloat16`. `auto` is bfloat16 on GPUs from Ampere on
    and on CPUs with AVX-512 BF16. Heads are always float32."""
    checkpoint_seconds: float = Field(120, gt=0)
    """Seconds of training between a fit's checkpoints."""
    resources: Resources = Resources()
    space: Annotated[dict[str, Any], AfterValidator(_plain_space)] = {}
    """The settings to fix or search."""
    rows: dict[str, Annotated[dict[str, Any], AfterValidator(_plain_space)]] = {}
    """The rows of a comparison table: named sets of settings, which `space` overrides. They need
    `sampler: grid`."""
    shift: Shift = Shift()
    """Changes to the training data, for [experiments](experiments.md#leakage-and-shift)."""

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if self.rows and self.sampler != "grid":
            raise ValueError("`rows` are run as they are, so they need `sampler: grid`.")
        if self.finalists and (self.sampler == "grid" or "finetune" in self.space):
            raise ValueError(
                "`finalists` fine-tune the best of a search on frozen features, so they cannot go "
                "with `sampler: grid` or `space.finetune`. Leave out one or the other."
            )
        if len(set(self.objectives)) != len(self.objectives) or len(self.objectives) == 1:
            raise ValueError("`objectives` needs two or three of task, concepts and interventions.")
        return self

    @property
    def aims(self) -> tuple[str, ...]:
        """The scores that the Pareto front is drawn over."""
        names = {"task": self.metric, "concepts": CONCEPT_AUROC, "interventions": INTERVENTION_AREA}
        return tuple(dict.fromkeys(names[aim] for aim in self.objectives or ("task", "concepts")))

    @property
    def prunes(self) -> bool:
        """Pruning compares one objective, so it is off when a Pareto front is wanted."""
        return self.prune and not self.objectives

    def spaces(self, defaults: Mapping[str, Any], classes: int) -> dict[str, Space]:
        """Each row's space, by the row's name. A spec without rows has one space, named ""."""
        rows = self.rows or {"": {}}
        return {name: Space(row | self.space, defaults, classes) for name, row in rows.items()}

    def names(self, code: str) -> bool:
        """Whether the user has written this import path, and so agrees to run it."""
        return json.dumps(code) in json.dumps([self.space, self.rows, self.first])

    def dataset(self) -> Dataset:
        return shifted(open_dataset(self.data), self.shift, self.seed)

    @property
    def budget(self) -> int:
        return self.trials or (24 if self.data == BUILTIN else 64)

    def identity(self) -> dict[str, Any]:
        """What decides a sweep's findings. The default `out` hashes it."""
        plain = {n: v for n, v in _hashed(self).items() if n not in (*MAY_CHANGE, "space")}
        return plain | {f"space.{name}": written for name, written in self.space.items()}


def _hashed(section: BaseModel) -> dict[str, Any]:
    """Adding a key must not rename a stored run, so a later one is left out at its default."""
    fields = type(section).model_fields
    return {
        name: _hashed(value) if isinstance(value, BaseModel) else value
        for name, value in section
        if name in _FORMAT_1 or value != fields[name].get_default(call_default_factory=True)
    }


def read_yaml(source: str | Path) -> dict[str, Any]:
    """The mapping in a YAML file, local or on S3."""
    store, name = open_file(source)
    try:
        document = parse_yaml(store.read(name).decode("utf-8-sig"), str(source))
    except FileNotFoundError:
        raise UserError(f"There is no file '{source}'. Give a YAML file, or key=value.") from None
    except UnicodeDecodeError:
        raise UserError(f"{source} is not UTF-8 text. Save it as UTF-8.") from None
    if not isinstance(document, dict):
        raise UserError(f"{source} should hold `key: value` pairs.")
    return document


def parse_overrides(words: Sequence[str]) -> dict[str, Any]:
    """`key=value` words, with each value read as YAML. A location stays text."""
    overrides = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals or not key or not text.strip():
            raise UserError(f"'{word}' is not an override. Write key=value, as in space.lr=1e-3.")
        if key in overrides:
            raise UserError(f"{key} is given twice. Give it once.")
        overrides[key] = text if key in ("data", "out", "from") else parse_yaml(text, word)
    return overrides


def load_spec(source: str | Path | Mapping[str, Any] | None, overrides: Mapping[str, Any]) -> Spec:
    """The spec of a file, a preset or a mapping, with overrides.

    An override's key may be dotted, and a mapping adds to the section that it names.
    """
    if isinstance(source, str) and not Path(source).suffix and not Path(source).is_file():
        if source not in PRESETS:
            raise UserError(f"There is no file or preset '{source}'. {nearest(source, PRESETS)}")
        source = PRESETS[source]
    document = dict(source) if isinstance(source, Mapping) else read_yaml(source) if source else {}
    for key, value in overrides.items():
        section, _, name = key.removesuffix("_").partition(".")
        if name or (section in ("space", "resources", "shift") and isinstance(value, Mapping)):
            earlier = document.get(section) or {}
            added = {name: value} if name else dict(value)
            value = earlier | added if isinstance(earlier, dict) else added
        document[section] = str(value) if isinstance(value, Path) else value
    if misplaced := next((key for key in document if key in SETTINGS), None):
        raise UserError(f"'{misplaced}' is a setting of the space. Write space.{misplaced}.")
    return validate(Spec, document, str(source) if isinstance(source, str | Path) else "spec")
