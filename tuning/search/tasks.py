"""What the driver sends to a trial actor, and what comes back."""

from collections.abc import Container
from dataclasses import dataclass, field

from cbmtune.cbm.config import Config, Stage
from cbmtune.cluster.runtime.connect import Cluster
from cbmtune.tuning.state.ledger import Fit, Ledger, config_id
from cbmtune.tuning.state.run import Run


@dataclass(frozen=True)
class FitRequest:
    """One fit to make."""

    key: str
    config: Config
    fold: int
    config_id: str
    """Shared by the folds of one configuration, or of one concept stage."""
    concept_key: str = ""
    """The key of the concept stage that a target stage reads."""
    prunable: bool = False


@dataclass(frozen=True)
class TrialResources:
    """One trial's part of the cluster."""

    cpus: int = 1
    gpus: float = 0.0

    @property
    def bundle(self) -> dict[str, float]:
        return {"CPU": self.cpus, "GPU": self.gpus}

    def room(self, cluster: Cluster) -> int:
        """How many such trials fit on the living nodes. None spans two."""
        return sum(
            min(cpus // self.cpus, gpus * int(1 / self.gpus)) if self.gpus else cpus // self.cpus
            for cpus, gpus in cluster.sizes
        )

    def __str__(self) -> str:
        gpus = f"{self.gpus:.2g} GPU{'s' * (self.gpus > 1)}" if self.gpus else "no GPU"
        return f"{self.cpus} CPU{'s' * (self.cpus != 1)} and {gpus}"


@dataclass(frozen=True, repr=False)
class Task:
    """Fits that train as one stack."""

    run: Run
    stage: Stage
    requests: tuple[FitRequest, ...]
    epochs: tuple[int, ...]
    """The listed epoch counts."""
    rungs: dict[int, tuple[float, ...]] = field(default_factory=dict)
    """At each rung of halving, the scores of those who reached it before."""
    keep_threshold: float = float("-inf")
    """The objective that it takes to be a leader."""
    share: TrialResources = TrialResources()
    seconds_left: float = float("inf")
    intervenes: bool = False
    """It trains nothing, and stores the intervention curves of its one order's configuration."""

    def fail(self, keys: Container[str], cause: str) -> list[Fit]:
        """Enter these of its fits in the ledger as failed."""
        fits = [
            Fit(key=request.key, stage=self.stage, fold=request.fold, status="failed", cause=cause)
            for request in self.requests
            if request.key in keys
        ]
        for fit in fits:
            Ledger(self.run.store).enter(fit, {})
        return fits

    def __repr__(self) -> str:
        """As Ray's dashboard lists it. The id is the leaderboard's."""
        first, configurations = (
            self.requests[0],
            len({request.config_id for request in self.requests}),
        )
        if self.intervenes:
            return f"{first.config.variant} {first.config_id}, interventions"
        stage = "" if len(first.config.stages) == 1 else f", {self.stage} stage"
        folds = f"fold {first.fold}" if len(self.requests) == 1 else f"{len(self.requests)} fits"
        others = f" and {configurations - 1} more" if configurations > 1 else ""
        return f"{first.config.variant} {config_id(first.config)}{others}{stage}, {folds}"


@dataclass(frozen=True)
class Outcome:
    """Measurements of a task. Its results are in the ledger."""

    parameters: int = 0
    """In one member's heads."""
    gpu_memory: float = 0.0
    """The most that it held, as a share of its GPU."""
    images: int = 0
    """Views trained on, counted for every member and every epoch."""
    out_of_memory: bool = False
    fatal: str = ""
    """Why the whole sweep cannot go on."""
