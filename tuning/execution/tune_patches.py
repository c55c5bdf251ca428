"""Tune's control loop, changed where it has no setting for what a sweep needs."""

from typing import Any

from ray.tune.execution.tune_controller import TuneController
from ray.tune.experiment import Trial

_REMEMBERED = 50


class Controller(TuneController):
    def _maybe_reuse_cached_actor(self, trial: Trial) -> bool:
        """Let an actor that is starting start.

        Tune would end it as soon as another falls idle. Where trials end more often than an actor
        takes to start, the remaining slots would then never fill.
        """
        launched = self._actor_manager._live_actors_to_ray_actors_resources
        if self._trial_to_actor.get(trial) in launched and trial not in self._resetting_trials:
            return False
        return super()._maybe_reuse_cached_actor(trial)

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

    def on_step_end(self) -> None:
        """Forget trials that are long over, which Tune would keep and scan at every step."""
        super().on_step_end()  # type: ignore[no-untyped-call]
        if len(self._stopped_trials) > 2 * _REMEMBERED:
            over = {t for t in self._trials[:-_REMEMBERED] if t in self._stopped_trials}
            self._trials[:] = [trial for trial in self._trials if trial not in over]
            self._stopped_trials -= over
            self._trials_to_cache -= over
