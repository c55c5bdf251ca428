"""Everything about a model but its weights, as `model.json` holds it."""

from contextlib import suppress
from typing import Any

import numpy as np
from pydantic import Field, model_validator

from cbmtune.cbm.config import Config
from cbmtune.cbm.encoders.timm_config import TimmConfig
from cbmtune.cbm.evaluation.calibration import Calibration, Calibrator
from cbmtune.cbm.interventions.bottleneck import Scale
from cbmtune.cbm.interventions.effects import Effect
from cbmtune.cbm.precision import Precision
from cbmtune.cbm.saved.embedding_range import EmbeddingRange
from cbmtune.cbm.saved.outlines import Outlines
from cbmtune.cluster.storage.formats import Format
from cbmtune.datasets.dataset import Dataset
from cbmtune.datasets.images.steps import Preparation
from cbmtune.datasets.schema import Frozen, Schema

FORMAT = Format("model", "model.json", 1, "train")


class TrainingData(Frozen):
    uri: str
    fingerprint: str
    classes: tuple[int, ...]
    """How many subjects each class has."""
    views: int
    groups: int
    fewest_views: int = 1
    most_views: int
    """The fewest and the most views that one subject had."""
    variable_ranges: tuple[tuple[float | None, float | None], ...] = ()
    """The lowest and the highest value in each column of the clinical variables, if it had any."""

    @model_validator(mode="before")
    @classmethod
    def _with_most_views(cls, stored: Any) -> Any:
        """Models of version 0.1 did not record it, and get the most that their counts allow."""
        with suppress(KeyError, TypeError):
            return {"most_views": stored["views"] - sum(stored["classes"]) + 1} | stored
        return stored

    @classmethod
    def of(cls, dataset: Dataset) -> "TrainingData":
        counts = np.bincount(dataset.labels, minlength=len(dataset.schema.classes))
        known = ([float(str(x)) for x in np.unique(c[~np.isnan(c)])] for c in dataset.variables.T)
        return cls(
            uri=dataset.uri,
            fingerprint=dataset.fingerprint,
            classes=tuple(counts.tolist()),
            views=len(dataset.view_hashes),
            groups=len(np.unique(dataset.groups)),
            fewest_views=int(np.diff(dataset.offsets).min()),
            most_views=int(np.diff(dataset.offsets).max()),
            variable_ranges=tuple((own[0], own[-1]) if own else (None, None) for own in known),
        )


class Evidence(Frozen):
    """What a run measured of this configuration on out-of-fold subjects."""

    run: str
    id: str
    folds: int
    tried: int
    """How many configurations the run tried."""
    metric: str
    raw: float | None
    """The fold mean, where it is defined."""
    corrected: float | None = None
    """Only the winner of a search that has ended has this and its 95% `interval`."""
    interval: tuple[float, float] | None = None
    no_score: str = ""
    """Why the run's data could not support a score, if so."""
    rates: dict[str, float]
    """Sensitivity and specificity at the threshold."""
    log_loss: tuple[float, float]
    """The out-of-fold log loss before and after calibration."""


class Card(Frozen):
    format: int = FORMAT.version
    version: str
    config: Config
    architecture: str
    timm_config: TimmConfig = TimmConfig()
    precision: Precision = "float32"
    """The encoder's in training. In use it is float32, so that every machine gives one answer."""
    positions: int = Field(ge=1, le=8)
    """How many views have an encoder of their own."""
    meaning: Schema
    preparation: Preparation
    data: TrainingData
    outlines: Outlines | None = None
    """Only a model that needs masks has these, and none of version 0.1."""
    embeddings: EmbeddingRange | None = None
    """Only a model of precomputed embeddings has this."""
    ensemble: bool = False
    scales: tuple[Scale, ...] = Field(min_length=1)
    """One for each member: a refitted model has one, and an ensemble one for each fold."""
    decision: Calibrator = Calibrator()
    rescaling: Calibration | None = None
    """Takes the logits to the scale of the run's predictions, on which `decision` was fitted."""
    evidence: Evidence | None = None
    effects: tuple[Effect, ...] = ()
    untested: str = "it does not come from a run"
    """Why the model has no `evidence` and no calibration. It is empty if the model has them."""
    weights_sha256: str = ""

    @property
    def needs_masks(self) -> bool:
        return self.preparation.cut or self.config.silhouette

    @property
    def calibrator(self) -> Calibrator:
        """`rescaling` and then `decision`, as one step."""
        first, then = self.rescaling, self.decision.calibration
        if not (first and then):
            return self.decision
        offsets = np.multiply(first.offsets, then.slope) + then.offsets
        both = Calibration(slope=first.slope * then.slope, offsets=tuple(offsets.tolist()))
        return self.decision.model_copy(update={"calibration": both})
