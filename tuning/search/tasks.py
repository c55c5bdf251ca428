"""What the driver sends to a trial actor, and what comes back."""

from dataclasses import dataclass, field

from cbmtune.cbm.config import Config, Stage
from cbmtune.cluster.runtime.connect import Cluster
from cbmtune.tuning.search.pruners import Rungs
from cbmtune.tuning.state.run import Run


@dataclass(frozen=True)
class FitRequest:
    """One fit to make."""

    key: str
    config: Config
    fold: int
    config_id: str
    """The configuration that asks for it. Others may come to use the same concept stage."""
    concept_key: str = ""
    """The key of the concept stage that a target stage reads."""


@dataclass(frozen=True)
class TrialResources:
    """One trial's part of the cluster."""

    cpus: int = 1
    """The cores that it reserves, which a trial on a GPU need not."""
    gpus: float = 0.0

    @property
    def threads(self) -> int:
        return max(1, self.cpus)

    @property
    def bundle(self) -> dict[str, float]:
        return {"CPU": self.cpus, "GPU": self.gpus}

    def room(self, cluster: Cluster) -> int:
        """How many such trials fit on the living nodes. None spans two."""
        room = 0
        for cpus, gpus in cluster.sizes:
            by_cpus = [cpus // self.cpus] if self.cpus else []
            room += min(by_cpus + ([gpus * int(1 / self.gpus)] if self.gpus else []))
        return room

    def __str__(self) -> str:
        gpus = f"{self.gpus:.2g} GPU{'s' * (self.gpus > 1)}" if self.gpus else "no GPU"
        if self.gpus and not self.cpus:
            return gpus
        return f"{self.cpus} CPU{'s' * (self.cpus != 1)} and {gpus}"


@dataclass(frozen=True, repr=False, kw_only=True)
class Task:
    """One Tune trial's work. Ray's dashboard lists it by its `repr`."""

    run: Run
    resources: TrialResources = TrialResources()
    seconds_left: float = float("inf")
    shares_features: bool = False
    """Whether nodes exchange features through the run's storage."""


@dataclass(frozen=True, repr=False)
class WarmUpTask(Task):
    """Has an actor make its imports and open the data, before there are fits for it."""

    def __repr__(self) -> str:
        return "warm-up"


@dataclass(frozen=True, repr=False)
class FeatureTask(Task):
    """One part of the extraction of the features that some fits wait for."""

    config: Config
    part: int
    parts: int

    def __repr__(self) -> str:
        features = f"{self.config.encoder} at {self.config.size} px, zoom {self.config.zoom:g}"
        return f"features of {features}, part {self.part + 1} of {self.parts}"


@dataclass(frozen=True, repr=False)
class FitTask(Task):
    """Fits that train as one stack."""

    stage: Stage
    requests: tuple[FitRequest, ...]
    epochs: tuple[int, ...]
    """The epoch counts at which the fits are scored. They train to the last."""
    rungs: Rungs = field(default_factory=Rungs)
    keep_threshold: float = float("-inf")
    """A configuration with a lower objective cannot be a leader, so its weights are not stored."""
    time_limited: bool = False
    """If time runs out, the fits are scored at their last epoch. Resuming continues them."""
    turn_seconds: float = float("inf")
    """Its part of the sweep's time, which counts from when it starts to train."""

    @property
    def keys(self) -> set[str]:
        return {request.key for request in self.requests}

    @property
    def config_ids(self) -> set[str]:
        return {request.config_id for request in self.requests}

    def __repr__(self) -> str:
        first, more = self.requests[0], len(self.config_ids) - 1
        stage = "" if len(first.config.stages) == 1 else f", {self.stage} stage"
        folds = f"fold {first.fold}" if len(self.requests) == 1 else f"{len(self.requests)} fits"
        others = f" and {more} more" if more else ""
        return f"{first.config.variant} {first.config_id}{others}{stage}, {folds}"


@dataclass(frozen=True, repr=False)
class InterventionTask(Task):
    """Computes a complete configuration's intervention curves, and stores them for the report."""

    config: Config
    config_id: str

    def __repr__(self) -> str:
        return f"{self.config.variant} {self.config_id}, interventions"


@dataclass(frozen=True)
class Outcome:
    """Measurements of a task. Its results are in the ledger."""

    parameters: int = 0
    """In one member's heads."""
    gpu_memory: float = 0.0
    """The most that it held, as a share of its GPU."""
    images: int = 0
    """Views trained on, counted for every member and every epoch."""
    row_size: int = 0
    """The values in one view's features."""
    columns: int | None = None
    """The data's concept columns. An extraction gives them if it ran to its end."""
    out_of_memory: bool = False
    error: str = ""
    """The exception that ended the task, in one line."""
    fatal: str = ""
    """Why the whole sweep cannot go on."""
