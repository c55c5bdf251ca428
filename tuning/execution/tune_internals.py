"""Every private name of Ray Tune that a sweep uses, each where Tune has no setting for the job.

Each has a test that it exists. Run those tests before raising Ray's ceiling in pyproject.toml.
"""

import logging
import os
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from ray.tune.execution.tune_controller import TuneController
from ray.tune.experiment import Trial
from ray.tune.utils.object_cache import _ObjectCache

_SWITCHES = {
    "RAY_AIR_NEW_OUTPUT": "0",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000",
    "TUNE_MAX_PENDING_TRIALS_PG": "10000",
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "1000000",
    "TUNE_WARN_THRESHOLD_S": "1000000",
}
_REMEMBERED_TRIALS = 50
_IDLE_SECONDS = {"CPU": 30.0, "GPU": 1.0}
"""How long an actor without a task is kept, by what it holds."""


@contextmanager
def patched_tune() -> Iterator[None]:
    """Within this, `tune.run` runs as a sweep needs it to."""
    with (
        patch.dict(os.environ, _SWITCHES),
        patch("ray.tune.tune.TuneController", Controller),
        # No loggers, and no progress reporter, which would keep every trial.
        patch("ray.tune.tune._create_default_callbacks", lambda own, **_: own),
        # A lost actor gets one line of ours, in place of a traceback and a closing error.
        patch.object(logging.getLogger("ray.tune.execution.tune_controller"), "disabled", True),
        patch.object(logging.getLogger("ray.tune.tune"), "disabled", True),
        # Tune would copy the driver's AWS keys into each actor's runtime environment, which Ray
        # writes to its logs and serves from its dashboard.
        patch("ray.tune.execution.class_cache.ENV_VARS_TO_PROPAGATE", set()),
    ):
        yield


class IdleActors(_ObjectCache):
    """Keeps idle actors for a while. Tune keeps one, so any pause would cost the rest a restart."""

    def __init__(self) -> None:
        super().__init__()
        self.since: dict[object, float] = {}

    def cache_object(self, key: Any, obj: Any) -> bool:
        self._cached_objects[key].append(obj)
        self._num_cached_objects += 1
        self.since[obj] = time.monotonic()
        return True

    def flush_cached_objects(self, force_all: bool = False) -> Generator[Any, None, None]:
        """Give up the actors that have idled too long, or hold what a waiting trial needs."""
        cached: dict[Any, list[Any]] = self._cached_objects
        waiting: list[Any] = [key for key, trials in self._max_num_objects.items() if trials > 0]
        for key, actors in cached.items():
            held = key.required_resources.keys()
            wanted = any(
                held & other.required_resources.keys() for other in waiting if other != key
            )
            oldest = time.monotonic() - min(_IDLE_SECONDS[name] for name in held)
            while actors and (
                force_all
                or (
                    len(actors) > self._max_num_objects[key]
                    and (wanted or self.since[actors[0]] < oldest)
                )
            ):
                del self.since[actors[0]]
                yield self.pop_cached_object(key)


class Controller(TuneController):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._actor_cache = IdleActors()

    def _maybe_reuse_cached_actor(self, trial: Trial) -> bool:
        """Let an actor that is starting start.

        Tune would end it as soon as another falls idle. Where trials end more often than an actor
        takes to start, the remaining slots would then never fill.
        """
        launched = self._actor_manager._live_actors_to_ray_actors_resources
        if self._trial_to_actor.get(trial) in launched and trial not in self._resetting_trials:
            return False
        return super()._maybe_reuse_cached_actor(trial)

    def _remove_actor(self, tracked_actor: Any) -> None:
        """Kill it. Its results are in the ledger, and a graceful stop would wait for its task."""
        tracked_actor.set_on_stop(None)
        tracked_actor.set_on_error(None)
        self._actor_manager.remove_actor(tracked_actor, kill=True)
        self._started_actors.discard(tracked_actor)

    def _schedule_trial_train(self, trial: Trial) -> None:
        """Have Ray's dashboard list the call under its trial's name, not as `train`."""
        actor: Any = trial.temporary_state.ray_actor
        vars(actor).pop("train", None)
        vars(actor)["train"] = actor.train.options(name=str(trial))
        super()._schedule_trial_train(trial)

    def _process_trial_failure(self, trial: Trial, exception: Any) -> None:
        """Keep the cause, which Tune writes only to a file that callbacks cannot yet read."""
        trial.config["cause"] = (str(exception).strip().splitlines() or [repr(exception)])[-1][:300]
        super()._process_trial_failure(trial, exception)
        # Idle actors may have died with the same node, and each would cost a fit an attempt.
        self._cleanup_cached_actors(force_all=True)

    def on_step_end(self) -> None:
        """Forget trials that are long over, which Tune would keep and scan at every step."""
        super().on_step_end()  # type: ignore[no-untyped-call]
        if len(self._stopped_trials) > 2 * _REMEMBERED_TRIALS:
            over = {t for t in self._trials[:-_REMEMBERED_TRIALS] if t in self._stopped_trials}
            self._trials[:] = [trial for trial in self._trials if trial not in over]
            self._stopped_trials -= over
            self._trials_to_cache -= over
