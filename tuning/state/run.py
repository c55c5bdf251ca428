"""What `run.json` holds: a run's resolved spec, its folds and its encoders' weights."""

import json
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path, PurePosixPath
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from cbmtune.cbm.config import ENGINE, Config, Stage, digest
from cbmtune.cbm.encoders.pretrained import CLIP, Pretrained
from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.plugins import is_import_path
from cbmtune.cbm.precision import Precision
from cbmtune.cbm.registry import Value
from cbmtune.cluster.documents import validate
from cbmtune.cluster.errors import StorageError, UserError
from cbmtune.cluster.storage.formats import Format
from cbmtune.cluster.storage.paths import resolve_output
from cbmtune.cluster.storage.uris import Store, open_store
from cbmtune.datasets.dataset import Dataset
from cbmtune.datasets.folds import Folds
from cbmtune.tuning.spec.space import Space
from cbmtune.tuning.spec.sweep_spec import Spec
from cbmtune.tuning.state.searches import Origin, Scoring, SearchRecord

RUN, FOLDS, FEATURES = "run.json", "folds.json", "features"
FORMAT = Format("run", RUN, 1, "sweep")
_UNRECORDED_ENGINE = 3
"""The engine of runs from before `run.json` named it."""


class Run(BaseModel):
    """Small enough to travel with every trial. `spec.data` and `spec.out` are absolute."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    format: int = FORMAT.version
    engine: int = ENGINE
    """The version of the training code that the run began under. Its keys hash this one."""
    pools_concepts: bool = True
    """Whether sparse concepts are scored. A run that began without goes on without, so that its
    configurations stay comparable."""
    began_on_gpus: bool = False
    """Its defaults then suit a GPU, so on resuming it asks an autoscaler for one."""
    spec: Spec
    defaults: dict[str, Any]
    finalists: list[dict[str, Value]] = []
    references: list[dict[str, Value]] = []
    search: int = 0
    """The number of the search that `spec` and the three fields after it describe."""
    other_searches: dict[int, SearchRecord] = {}
    scorings: tuple[Scoring, ...] = ()
    """Those that it has had and changed, in their order."""
    origin: Origin | None = None
    commanded: bool = Field(False, exclude=True)
    """Whether `spec` is that of the command in progress, and not read from storage."""
    depth: int = Field(0, ge=0)
    """How many folders below the run that holds the encoders' weights it lies."""
    fingerprint: str
    classes: int
    folds: int
    folds_digest: str
    precision: Precision
    encoders: dict[str, Pretrained]

    @property
    def store(self) -> Store:
        assert self.spec.out is not None
        return open_store(self.spec.out)

    @property
    def home(self) -> str:
        """The outermost run, which holds what the runs inside it share."""
        return str(self.spec.out).rsplit("/", self.depth)[0]

    @property
    def shared_features(self) -> Store:
        return open_store(self.home).child(FEATURES)

    @property
    def searches(self) -> dict[int, SearchRecord]:
        own = SearchRecord(**{name: getattr(self, name) for name in SearchRecord.model_fields})
        return self.other_searches | {self.search: own}

    @cached_property
    def spaces(self) -> dict[str, Space]:
        """Those of the present search."""
        return self.spec.spaces(self.defaults, self.classes)

    def space(self, search: int, row: str) -> Space:
        """A search's space for a row. One that it lacks has only what all its rows share."""
        if (search, row) not in self._spaces:
            own = self.searches[search]
            given = own.spec.rows.get(row, {}) | own.spec.space
            self._spaces[search, row] = Space(given, own.defaults, self.classes)
        return self._spaces[search, row]

    @cached_property
    def _spaces(self) -> dict[tuple[int, str], Space]:
        return {}

    @property
    def scoring(self) -> Scoring:
        return Scoring.of(self.spec)

    @property
    def checks_corrections(self) -> bool:
        """Whether its winner must answer well from corrected concepts.

        That is so if it began with the closed-form model, which always does.
        """
        return self.space(0, "").begins_with_ridge

    def fades_calibration(self, config: Config) -> bool:
        """Whether a model's corrected answers are known to be good before any calibration."""
        return config.model == "ridge" or (self.checks_corrections and config.kind.competes)

    def changed(self, **fields: Any) -> "Run":
        """Unlike `model_copy`, this keeps nothing that was computed from the old fields."""
        return Run(**{name: getattr(self, name) for name in Run.model_fields} | fields)

    def fold_seed(self, fold: int) -> tuple[int, int]:
        return self.spec.seed, fold + 1

    def dataset(self) -> Dataset:
        dataset = self.spec.dataset()
        if dataset.fingerprint != self.fingerprint:
            raise StorageError(f"{dataset.uri} has changed since the sweep began. Restore it.")
        return dataset

    def pretrained(self, config: Config) -> Pretrained:
        """The encoder's weights as they are staged in the run, so that workers need no internet."""

        def staged(own: Pretrained) -> Pretrained:
            location = f"{self.home}/{_staged(own)}" if own.has_file else ""
            return own.model_copy(update={"location": location})

        own = staged(self.encoders[config.encoder])
        # The spec is the user's own. The rest of a run that they resume may be anybody's.
        others = () if self.commanded else self.other_searches.values()
        specs = [self.spec, *(each.spec for each in others)]
        for path in filter(is_import_path, (config.model, own.architecture)):
            if not any(spec.names(path) for spec in specs):
                raise UserError(f"The run names the code '{path}', and its spec does not.")
        clip = staged(self.encoders[CLIP]) if config.kind.solver == "label-free" else None
        return own.model_copy(update={"clip": clip})

    def key(
        self,
        config: Config,
        stage: Stage,
        fold: int,
        epochs: tuple[int, ...] = (),
        scoring: Scoring | None = None,
    ) -> str:
        """A fit's name: the hash of all that decides its result.

        Its `epochs` and its `scoring` count only where they are not those that the run began with.
        """
        encoder = self.encoders[config.encoder]
        settings: dict[str, Any] = config.stage_settings(stage) | {
            "encoder": [encoder.architecture, encoder.digest]
        }
        if stage == "concepts":  # Independent and sequential training differ only above it.
            settings.pop("training", None)
        else:
            settings |= {"epochs": list(epochs)} if epochs else {}
            if self.scorings and (own := scoring or self.scoring) != self.scorings[0]:
                settings["scoring"] = own.model_dump()
        if config.model in self.encoders:  # The user's own, whose code is part of the key.
            settings["model"] = [config.model, self.encoders[config.model].digest]
        data = [self.fingerprint, self.folds_digest, fold]
        return digest([self.engine, data, self.spec.seed, self.precision, stage, settings])

    def read_split(self) -> Folds:
        return _read_folds(str(self.spec.out), self.folds_digest)

    def read_folds(self) -> list[Array]:
        """Each fold's validation subjects, by their place among the development subjects."""
        return self.read_split().validation

    def stage(self, weights: dict[str, Pretrained]) -> None:
        for own in weights.values():
            if own.has_file:
                self.store.upload(_staged(own), Path(own.location))

    def create(self, dataset: Dataset, folds: Folds, weights: dict[str, Pretrained]) -> None:
        self.stage(weights)
        self.store.write(FOLDS, json.dumps({"id": dataset.ids.tolist(), **folds.plain()}).encode())
        self.save()

    def within(self, name: str, dataset: Dataset, folds: Folds, only: Config | None) -> "Run":
        """Store a run inside this one: the same search on other folds, or `only` one point."""
        spec: dict[str, Any] = {"out": f"{self.spec.out}/{name}", "nested": False}
        own: dict[str, Any] = {"references": [], "depth": name.count("/") + 1}
        own |= {"folds": len(folds.validation), "folds_digest": digest(folds.plain())}
        if only:
            spec |= {"sampler": "grid", "space": only.settings(), "rows": {}, "objectives": ()}
            spec["first"] = ()
            own |= {"finalists": [], "search": 0, "other_searches": {}, "origin": None}
        run = self.changed(**own, spec=self.spec.model_copy(update=spec))
        run.create(dataset, folds, {})
        return run

    def save(self) -> None:
        self.store.write(RUN, self.model_dump_json(indent=2).encode())


@lru_cache(16)
def _read_folds(out: str, expected: str) -> Folds:
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        stored = json.loads(open_store(out).read(FOLDS))
        folds = Folds.of(stored["subjects"], stored["validation"], stored["withheld"])
        if digest(folds.plain()) == expected:
            return folds
    raise UserError(f"{out}/{FOLDS} is missing or damaged. Restore it.")


def _staged(pretrained: Pretrained) -> str:
    return f"encoders/{pretrained.digest}.safetensors"


def default_out(spec: Spec, dataset: Dataset) -> str:
    """The same command finds the same run, and any other gets its own."""
    name = PurePosixPath(dataset.uri.replace(":", "/")).name
    return resolve_output(f"runs/{name}-{digest([dataset.fingerprint, spec.identity()])[:8]}")


def read_run(uri: str | Path) -> Run:
    store = open_store(uri)
    document = FORMAT.read(store)
    if not isinstance(document.get("spec"), dict):
        raise FORMAT.damaged(store)
    document["spec"]["out"] = store.uri
    document.setdefault("pools_concepts", False)
    document.setdefault("engine", _UNRECORDED_ENGINE)
    return validate(Run, document, f"{store.uri}/{RUN}")
