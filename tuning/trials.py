"""The search on Ray Tune: each trial is one task, on an actor that is reused."""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

from ray import tune
from ray.tune.experiment import Trial
from ray.tune.search import Searcher

from cbmtune.cluster.connect import resources
from cbmtune.tuning.search import Search
from cbmtune.tuning.tasks import Outcome, Task

_TUNE_SWITCHES = {
    "RAY_AIR_NEW_OUTPUT": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000",
    "TUNE_MAX_PENDING_TRIALS_PG": "10000",
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "1000000",
    "TUNE_WARN_THRESHOLD_S": "1000000",
}
_LOOK_EVERY = 5.0
"""Seconds between looks at which nodes there are."""


class CbmTrial(tune.Trainable):
    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        share = config["task"].share
        return tune.PlacementGroupFactory([{"CPU": share.cpus, "GPU": share.gpus}])

    def step(self) -> dict[str, Any]:
        from cbmtune.tuning.worker import run_task

        return {"done": True, "outcome": run_task(self.config["task"])}

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True


class _Dispatcher(Searcher):
    """Keeps every slot fed. Tune's own state is scratch: a sweep resumes from the ledger."""

    def __init__(self, search: Search, tick: Callable[[], None]) -> None:
        super().__init__()
        self.search, self.tick = search, tick
        self.running: dict[str, Task] = {}
        self.error: Exception | None = None
        self.cluster, self.looked = resources(), time.monotonic()

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def save(self, checkpoint_path: str) -> None:
        with open(checkpoint_path, "wb"):  # noqa: PTH123
            pass

    def guarded(self, action: Callable[..., Any], *arguments: object) -> Any:
        """An error is kept for later, so that Tune ends its actors in good order first."""
        try:
            return None if self.error else action(*arguments)
        except Exception as error:
            self.error = error
            return None

    def suggest(self, trial_id: str) -> Any:
        if time.monotonic() > self.looked + _LOOK_EVERY:
            self.cluster, self.looked = resources(), time.monotonic()
        self.guarded(self.tick)
        if len(self.running) >= self.search.allocation.slots(self.cluster):
            return None
        if task := self.guarded(self.search.next_task, self.cluster):
            self.running[trial_id] = task
            return {"task": task}
        return None if self.running else Searcher.FINISHED

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        outcome: Outcome | None = (result or {}).get("outcome")
        if outcome and (task := self.running.pop(trial_id, None)):
            self.guarded(self.search.finished, task, outcome, self.cluster)


class _Watcher(tune.Callback, tune.Stopper):
    """Tells the dispatcher why a trial was lost, which no searcher is told, and stops on error."""

    def __init__(self, dispatcher: _Dispatcher) -> None:
        self.dispatcher = dispatcher

    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **_: Any) -> None:
        if task := self.dispatcher.running.pop(trial.trial_id, None):
            lines = str(trial.get_error()).strip().splitlines()
            self.dispatcher.guarded(self.dispatcher.search.lost, task, lines[-1][:300])

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self.dispatcher.error is not None


def run_trials(search: Search, tick: Callable[[], None]) -> None:
    """Run the search to its end on the connected cluster, calling `tick` often."""
    dispatcher = _Dispatcher(search, tick)
    watcher = _Watcher(dispatcher)
    with tempfile.TemporaryDirectory() as scratch, patch.dict(os.environ, _TUNE_SWITCHES):
        tune.run(
            CbmTrial,
            name="cbm-tune",
            search_alg=dispatcher,
            num_samples=sys.maxsize,
            callbacks=[watcher],
            stop=watcher,
            reuse_actors=True,
            storage_path=scratch,
            trial_name_creator=lambda trial: repr(trial.config["task"]),
            trial_dirname_creator=lambda trial: trial.trial_id,
            raise_on_failed_trial=False,
            verbose=0,
        )
    if dispatcher.error:
        raise dispatcher.error
