"""Feature extraction as tasks: which features the fits wait for, and the parts that each has."""

import math
from collections import Counter, deque
from dataclasses import dataclass, field
from functools import lru_cache

from cbmtune.cbm.config import Config
from cbmtune.cbm.encoders.pretrained import RADIOMICS, TINY
from cbmtune.cbm.registry import EMBEDDINGS
from cbmtune.cluster.runtime.connect import Cluster
from cbmtune.tuning.outputs.progress import say
from cbmtune.tuning.search.tasks import FeatureTask, Outcome, TrialResources
from cbmtune.tuning.state.run import Run

_PIXELS_PER_PART = 2**21
"""A smaller part would take less time than loading the encoder."""
_ATTEMPTS = 4


@dataclass
class _Extraction:
    parts: int
    waiting: deque[int]
    done: set[int] = field(default_factory=set)
    attempts: Counter[int] = field(default_factory=Counter)
    row_size: int = 0


class Extractions:
    """The features that this command has asked for. A resumed sweep finds most of them cached.

    On one node, the tasks fill the node's cache together. On several they write to the run's
    storage, from which every node fills its own.
    """

    def __init__(self) -> None:
        self.shared = False
        self.columns = 0
        """The data's concept columns, which the tasks report along with the size of a row."""
        self._all: dict[Config, _Extraction] = {}

    def look_at(self, cluster: Cluster) -> None:
        if not self.shared and (cluster.nodes > 1 or cluster.autoscales):
            self.shared = True
            self._all.clear()

    def is_ready(self, config: Config) -> bool:
        own = self._all.get(_features_of(config))
        return own is not None and len(own.done) == own.parts

    def has_tasks(self, config: Config) -> bool:
        own = self._all.get(_features_of(config))
        return own is None or bool(own.waiting)

    def row_size(self, config: Config) -> int:
        return self._all[_features_of(config)].row_size

    def start(self, run: Run, config: Config, resources: TrialResources, room: int) -> FeatureTask:
        """The next part of a configuration's features, which are split over `room` trials."""
        if (features := _features_of(config)) not in self._all:
            parts = math.ceil(run.read_split().subjects * config.size**2 / _PIXELS_PER_PART)
            parts = max(1, min(parts, room))
            self._all[features] = _Extraction(parts, deque(range(parts)))
        own = self._all[features]
        part = own.waiting.popleft()
        own.attempts[part] += 1
        return FeatureTask(features, part, own.parts, run=run, resources=resources)

    def ended(self, task: FeatureTask, outcome: Outcome | None) -> None:
        """Count a part, or queue it again if it was interrupted. None means a lost actor.

        After a failure the fits go ahead. Each extracts what is missing, or fails with the cause.
        """
        if task.shares_features != self.shared:
            return
        own = self._all[task.config]
        if outcome and outcome.columns is not None:
            own.row_size, self.columns = max(own.row_size, outcome.row_size), outcome.columns
            if not self.shared:  # A task returns only when the node's cache is whole.
                own.waiting.clear()
                own.done = set(range(own.parts))
        elif own.attempts[task.part] < _ATTEMPTS and not (outcome and outcome.error):
            own.waiting.append(task.part)
            return
        elif task.resources.gpus:
            cause = outcome.error if outcome else ""
            say(f"{task} failed on a GPU ({cause or 'out of memory, or lost'}), so CPUs will try.")
        own.done.add(task.part)


def suits_gpu(config: Config) -> bool:
    """Whether a GPU extracts a configuration's features faster than a CPU."""
    return config.encoder not in (TINY, RADIOMICS, EMBEDDINGS)


@lru_cache(1024)
def _features_of(config: Config) -> Config:
    return config.encoder_config()
