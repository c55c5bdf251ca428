"""The search on Ray Tune: each trial is one task, on an actor that is reused."""

import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

from ray import tune
from ray.tune.experiment import Trial
from ray.tune.search import Searcher

from cbmtune.cluster.runtime.connect import resources
from cbmtune.cluster.runtime.visibility import SharedStores, shared_stores
from cbmtune.datasets.dataset import BUILTIN
from cbmtune.tuning.execution.node_wait import NodeWait
from cbmtune.tuning.execution.prometheus import Gauges
from cbmtune.tuning.execution.trainable import CbmTrial, TaskPayload
from cbmtune.tuning.execution.tune_internals import patched_tune
from cbmtune.tuning.outputs.progress import say
from cbmtune.tuning.search.scheduler import Search
from cbmtune.tuning.search.tasks import Outcome

_GRACE_SECONDS, _GRACE_SHARE = 2.0, 0.02
"""After the time limit, tasks have this long and this share of it to write their checkpoints."""
_LOOK_EVERY = 1.0
"""Seconds between looks at which nodes there are."""


class _Dispatcher(Searcher):
    """Keeps every slot fed. Tune's own state is scratch: a sweep resumes from the ledger."""

    def __init__(self, search: Search, tick: Callable[[], None], stores: SharedStores) -> None:
        super().__init__()
        self.search, self.tick, self.stores = search, tick, stores
        self.running: dict[str, TaskPayload] = {}
        self.started: set[str] = set()
        self.error: Exception | None = None
        self.stranded = False
        """The tasks in flight are to be withdrawn: no node suits them, or time is up."""
        self.cluster, self.looked = resources(), time.monotonic()
        self.gauges, self.node_wait = Gauges(search), NodeWait()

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
            self.guarded(self._look)
        self.guarded(self.tick)
        if task := self.guarded(self.search.next_task, self.cluster):
            self.running[trial_id] = TaskPayload(task, self.stores)
            return {"payload": self.running[trial_id]}
        return None if self.running else Searcher.FINISHED

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        if activity := result.get("activity"):
            self.search.activities[trial_id] = activity

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        if outcome := (result or {}).get("outcome"):
            self.gauges.images += outcome.images if trial_id in self.running else 0
            self.end(trial_id, self.search.finished, outcome, self.cluster)

    def end(self, trial_id: str, report: Callable[..., None], *details: object) -> None:
        self.started.discard(trial_id)
        self.search.activities.pop(trial_id, None)
        if payload := self.running.pop(trial_id, None):
            self.guarded(report, payload.take(), *details)

    def take_back(self) -> None:
        self.stranded = False
        for trial_id in list(self.running):
            self.end(trial_id, self.search.finished, Outcome(), self.cluster)

    def _look(self) -> None:
        self.cluster, self.looked = resources(), time.monotonic()
        self.gauges.update()
        search, cluster = self.search, self.cluster
        asked = {payload.task.resources for payload in self.running.values()}
        unplaceable = [each for each in asked if not each.room(cluster)]
        # Threads were counted on nodes that have gone, and fewer would fit.
        fewer = search.allocation.on_cpus(cluster).room(cluster)
        outdated = bool(fewer) and any(not each.gpus for each in unplaceable)
        if asked and not outdated:
            self.node_wait.check(next(iter(unplaceable or asked)), cluster)
        grace = _GRACE_SECONDS + _GRACE_SHARE * 3600 * (search.run.spec.hours or 0)
        late = self.looked - search.deadline
        self.stranded = bool(asked) and (
            late > grace or (not self.started and (outdated or late > 0))
        )


class _Watcher(tune.Callback, tune.Stopper):
    """Tells the dispatcher what no searcher is told, and stops Tune for it."""

    def __init__(self, dispatcher: _Dispatcher) -> None:
        self.dispatcher = dispatcher

    def on_trial_start(self, iteration: int, trials: list[Trial], trial: Trial, **_: Any) -> None:
        self.dispatcher.started.add(trial.trial_id)

    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **_: Any) -> None:
        cause = trial.config["cause"]
        say(f"Lost the actor of {trial}. {cause}")
        self.dispatcher.end(trial.trial_id, self.dispatcher.search.lost, cause)

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self.dispatcher.error is not None or self.dispatcher.stranded


def run_trials(search: Search, tick: Callable[[], None]) -> None:
    """Run the search to its end on the connected cluster, calling `tick` often."""
    spec = search.run.spec
    with shared_stores(None if spec.data == BUILTIN else spec.data, str(spec.out)) as stores:
        dispatcher = _Dispatcher(search, tick, stores)
        _tune(dispatcher)
        while dispatcher.stranded and not dispatcher.error:
            dispatcher.take_back()  # Tune cannot withdraw a trial that waits, except by ending.
            _tune(dispatcher)
    if dispatcher.error:
        raise dispatcher.error


def _tune(dispatcher: _Dispatcher) -> None:
    watcher = _Watcher(dispatcher)
    with tempfile.TemporaryDirectory() as scratch, patched_tune():
        tune.run(
            CbmTrial,
            name="cbm-tune",
            search_alg=dispatcher,
            num_samples=sys.maxsize,
            callbacks=[watcher],
            stop=watcher,
            reuse_actors=True,
            storage_path=scratch,
            trial_name_creator=lambda trial: repr(trial.config["payload"]),
            trial_dirname_creator=lambda trial: trial.trial_id,
            raise_on_failed_trial=False,
            verbose=0,
        )
