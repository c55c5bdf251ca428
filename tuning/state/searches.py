"""What a run remembers of its commands: each space that it searched, and each way it scored."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from cbmtune.cbm.evaluation.scoring import INTERVENTION_AREA
from cbmtune.cbm.registry import Value
from cbmtune.tuning.spec.sweep_spec import Spec


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class SearchRecord(_Stored):
    """One search of a run. A command with another sampler, space or rows begins another."""

    spec: Spec
    defaults: dict[str, Any]
    finalists: list[dict[str, Value]]
    references: list[dict[str, Value]]

    def is_of(self, spec: Spec) -> bool:
        return all(getattr(self.spec, n) == getattr(spec, n) for n in ("sampler", "space", "rows"))


class Scoring(_Stored):
    """All that decides what a fit's entry records of its predictions."""

    metric: str
    concept_weight: float
    intervenes: bool

    @classmethod
    def of(cls, spec: Spec) -> Self:
        intervenes = spec.interventions or INTERVENTION_AREA in (spec.metric, *spec.aims)
        return cls(metric=spec.metric, concept_weight=spec.concept_weight, intervenes=intervenes)


class Origin(_Stored):
    """The earlier run that `from` names, and what was taken from it."""

    run: str
    best: list[Mapping[str, Value]]
    """The settings of its best configurations."""
    shared: int
    """How many of this run's subjects it had too."""
