"""A run's fixed facts: its resolved spec, its folds and its encoders' weights."""

import json
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict

from cbmtune.cbm.config import ENGINE, Config, Stage, digest
from cbmtune.cbm.hardware import Precision
from cbmtune.cbm.metrics import Array
from cbmtune.cbm.pretrained import Pretrained
from cbmtune.cluster.documents import validate
from cbmtune.cluster.errors import UserError
from cbmtune.cluster.paths import resolve_output
from cbmtune.cluster.storage import Store, open_store
from cbmtune.datasets.dataset import Dataset
from cbmtune.tuning.space import Space
from cbmtune.tuning.spec import Spec

FORMAT = 1
RUN, FOLDS = "run.json", "folds.json"


class Run(BaseModel):
    """Small enough to travel with every trial. `spec.data` and `spec.out` are absolute."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    format: int = FORMAT
    spec: Spec
    defaults: dict[str, Any]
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

    def space(self) -> Space:
        return Space(self.spec.space, self.defaults, self.classes)

    def pretrained(self, config: Config) -> Pretrained:
        """The encoder's weights as they are staged in the run, so that workers need no internet."""
        own = self.encoders[config.encoder]
        location = own.digest and f"{self.spec.out}/{_staged(own)}"
        return own.model_copy(update={"location": location})

    def key(self, config: Config, stage: Stage, fold: int) -> str:
        """A fit's name: the hash of all that decides its result, less its epoch count."""
        encoder = self.encoders[config.encoder]
        settings = config.stage_settings(stage) | {
            "encoder": [encoder.architecture, encoder.digest]
        }
        data = [self.fingerprint, self.folds_digest, fold]
        return digest([ENGINE, data, self.spec.seed, self.precision, stage, settings])

    def read_folds(self) -> Array:
        """[N] each development subject's fold."""
        try:
            folds = json.loads(self.store.read(FOLDS))["fold"]
        except (FileNotFoundError, ValueError, KeyError):
            folds = None
        if digest(folds) != self.folds_digest:
            raise UserError(f"{self.spec.out}/{FOLDS} is missing or damaged. Restore it.")
        return np.array(folds)

    def create(self, dataset: Dataset, folds: Array, weights: dict[str, Pretrained]) -> None:
        for own in weights.values():
            if own.digest:
                self.store.upload(_staged(own), Path(own.location))
        table = {"id": dataset.ids.tolist(), "fold": folds.tolist()}
        self.store.write(FOLDS, json.dumps(table).encode())
        self.save()

    def save(self) -> None:
        self.store.write(RUN, self.model_dump_json(indent=2).encode())

    def resumed(self, spec: Spec, dataset: Dataset) -> "Run":
        """This run under a new command, which may change only where and how long it runs."""
        before, now = self.spec.identity(), spec.identity()
        before["folds"], now["folds"] = self.folds, spec.folds or self.folds
        before["data"], now["data"] = self.fingerprint[:12], dataset.fingerprint[:12]
        changes = [
            f"{name} was {before.get(name, 'not set')} and is now {now.get(name, 'not set')}"
            for name in before | now
            if before.get(name) != now.get(name)
        ]
        if changes:
            raise UserError(
                f"{spec.out} holds another sweep: {'; '.join(changes)}. Choose another `out`. "
                "Only trials, hours and resources may change on resuming."
            )
        return self.model_copy(update={"spec": spec})


def _staged(pretrained: Pretrained) -> str:
    return f"encoders/{pretrained.digest}.safetensors"


def default_out(spec: Spec, dataset: Dataset) -> str:
    """The same command finds the same run, and any other gets its own."""
    name = PurePosixPath(dataset.uri.replace(":", "/")).name
    return resolve_output(f"runs/{name}-{digest([dataset.fingerprint, spec.identity()])[:8]}")


def read_run(uri: str | Path) -> Run:
    store = open_store(uri)
    try:
        document = json.loads(store.read(RUN))
        document["spec"]["out"] = store.uri
    except FileNotFoundError:
        raise UserError(f"{store.uri} holds no run. Give the `out` of a sweep.") from None
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{store.uri}/{RUN} is damaged. Restore it, or start anew.") from None
    if document.get("format") != FORMAT:
        raise UserError(
            f"{store.uri} is a run of format {document.get('format')}, and this cbm-tune reads "
            f"format {FORMAT}. Upgrade cbm-tune."
        )
    return validate(Run, document, f"{store.uri}/{RUN}")
