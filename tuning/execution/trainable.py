"""The Tune actor, and what Tune carries to it."""

import socket
import time
from dataclasses import replace
from typing import Any, Self

import ray
from ray import tune

from cbmtune.cluster.errors import UserError
from cbmtune.cluster.runtime.visibility import SharedStores
from cbmtune.tuning.search.tasks import Outcome, Task


class TaskPayload:
    """A task in Tune's hands. Tune would copy it often, and keep the copies to the sweep's end."""

    def __init__(self, task: Task, places: SharedStores) -> None:
        self.task, self.places, self._name = task, places, repr(task)
        self._deadline = time.monotonic() + task.seconds_left

    def take(self) -> Task:
        """The task, which Tune then no longer keeps alive."""
        task = self.task
        del self.task, self.places
        return task

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """It is sent once it has an actor, and the wait for that counts against `hours`."""
        if not hasattr(self, "task"):
            return str, (self._name,)
        left = self._deadline - time.monotonic()
        return TaskPayload, (replace(self.task, seconds_left=left), self.places)

    def __repr__(self) -> str:
        return self._name


class CbmTrial(tune.Trainable):
    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        return tune.PlacementGroupFactory([config["payload"].task.share.bundle])

    def step(self) -> dict[str, Any]:
        payload: TaskPayload = self.config.pop(
            "payload"
        )  # Or Tune would send it back with the result.
        try:
            payload.places.require()
        except UserError as error:
            return {"done": True, "outcome": Outcome(fatal=str(error))}
        return {"done": True, "outcome": self.work(payload.task)}

    def work(self, task: Task) -> Outcome:
        from cbmtune.tuning.worker.run_task import run_task

        outcome = run_task(task)
        fatal = outcome.fatal and f"On node {socket.gethostname()}: {outcome.fatal}"
        return replace(outcome, fatal=fatal)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True

    # Tune calls these two for every trial, and they would crowd the dashboard's list of tasks.
    @ray.method(enable_task_events=False)
    def reset(self, *arguments: Any, **options: Any) -> bool:
        return super().reset(*arguments, **options)

    @ray.method(enable_task_events=False)
    def get_auto_filled_metrics(self, *arguments: Any, **options: Any) -> Any:
        return super().get_auto_filled_metrics(*arguments, **options)

    def __repr__(self) -> str:
        """Ray reads this once, so it says only what holds for all of the actor's tasks."""
        return f"trainer with {self.config['parcel'].task.share}"
