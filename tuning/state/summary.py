"""A run's results as `status` and `best` read them: quickly, and from any machine."""

import csv
import io
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from cbmtune.cbm.interventions.effects import Effect
from cbmtune.cbm.registry import Value
from cbmtune.cluster.errors import UserError
from cbmtune.cluster.storage.uris import Store, open_store

SUMMARY, LEADERBOARD, BEST = "summary.json", "leaderboard.csv", "best.yaml"
PREDICTIONS, INTERVENTIONS = "predictions.parquet", "interventions.json"

State = Literal["running", "finished", "out of time", "interrupted"]


class Comparison(BaseModel):
    """One configuration against another, by the corrected paired t-test on their folds."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")

    id: str
    variant: str
    reference: bool
    """A model that cannot win, such as a black box."""
    tried: int
    """Configurations of its variant that it is the best of."""
    score: float
    """Its fold mean of the sweep's metric."""
    difference: float
    """Its score less that of the configuration that it is compared with."""
    interval: tuple[float, float] | None
    p: float | None
    """After Holm's correction. None for a configuration against itself."""


class ImagesWorth(BaseModel):
    """The winner against the reference that reads the clinical variables alone."""

    model_config = ConfigDict(frozen=True)

    without: float
    """That reference's fold mean of the sweep's metric."""
    difference: float
    """The winner's corrected score less `without`."""
    interval: tuple[float, float]
    """That of the corrected paired t-test, widened by the correction for selection."""
    shown: bool
    """Whether all of the interval is on the better side of 0."""


class Nested(BaseModel):
    """Each outer fold's score under the winner of a search that never saw that fold."""

    model_config = ConfigDict(frozen=True)

    score: float
    interval: tuple[float, float]
    folds: tuple[float, ...]


class Summary(BaseModel):
    """`raw` is the winner's fold mean. `corrected` and its 95% `interval` come at the end."""

    model_config = ConfigDict(frozen=True)

    state: State
    updated: datetime
    metric: str
    raw: float | None = None
    corrected: float | None = None
    interval: tuple[float, float] | None = None
    no_score: str = ""
    """Why a search that has ended has no corrected or nested score."""
    pooled_concepts: tuple[str, ...] = ()
    """Concept columns that some fold cannot score alone, and are scored over the pooled folds."""
    unscored_concepts: tuple[str, ...] = ()
    """Concept columns that cannot be scored, and are in no mean and not in the objective."""
    best: dict[str, Value] | None = None
    """The winner's settings."""
    best_id: str | None = None
    variants: tuple[Comparison, ...] = ()
    """Each variant's best at an equal budget, and the references, against the best of those."""
    paper: Comparison | None = None
    """The winner's variant at its paper's settings, against the winner."""
    images: ImagesWorth | None = None
    """Only with clinical variables, and a corrected score."""
    tied: tuple[str, ...] = ()
    """Configurations whose objective the paired test cannot tell from the winner's."""
    objectives: tuple[str, ...] = ()
    front: tuple[str, ...] = ()
    """Configurations that no other beats on all of `objectives`, best in the first one first."""
    nested: Nested | None = None
    started_from: str | None = None
    shared_subjects: int = 0
    """The run that `from` named, and how many of these subjects it had too."""
    seconds: float = 0.0
    """Wall time of all the commands that made the run."""
    counts: dict[str, int]
    left_out: tuple[str, ...]
    """Development subjects that share an image or a group with a test subject."""
    data: str
    fingerprint: str
    precision: str
    versions: dict[str, str]


class Best(BaseModel):
    """Everything that `train` needs."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    run: str | None = None
    id: str | None = None
    """The run and the configuration that these settings came from."""
    data: str
    fingerprint: str | None = None
    seed: int = Field(0, ge=0)
    shift: dict[str, Value] = {}
    settings: dict[str, Value] = {}


@dataclass(frozen=True)
class Curve:
    """One order. Lists have an item for each of `Curves.steps`."""

    scores: list[float]
    """The mean over the folds."""
    area: float
    corrected: dict[str, list[float]]
    """For each class, its subjects whose answer was wrong and is now right."""
    spoiled: dict[str, list[float]]
    unchanged: dict[str, list[float]]


@dataclass(frozen=True)
class Curves:
    metric: str
    steps: list[int]
    """How many concepts have been corrected."""
    orders: dict[str, Curve]
    effects: list[Effect] = field(default_factory=list)
    """What each concept does to the answer. Runs of version 0.1 stored none."""


class FiledCurves(BaseModel):
    """The curves that a run keeps, of the configuration with this id."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")

    id: str
    curves: Curves

    def save(self, store: Store) -> None:
        store.write(INTERVENTIONS, self.model_dump_json().encode())


@dataclass(frozen=True)
class Results:
    out: str
    summary: Summary
    leaderboard: list[dict[str, str]]


def read_summary(store: Store) -> Summary:
    try:
        return Summary.model_validate_json(_read(store, SUMMARY))
    except ValidationError:
        raise UserError(f"{store.uri}/{SUMMARY} is damaged. Run the sweep again.") from None


def status(run: str | Path) -> Results:
    """The progress and leaderboard of a run, live or finished."""
    store = open_store(run)
    summary = read_summary(store)
    rows = csv.DictReader(io.StringIO(_read(store, LEADERBOARD)))
    return Results(store.uri, summary, list(rows))


def _read(store: Store, name: str) -> str:
    try:
        return store.read(name).decode("utf-8-sig")
    except FileNotFoundError:
        raise UserError(f"{store.uri} holds no run. Give the `out` of a sweep.") from None
