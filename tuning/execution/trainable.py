"""The Tune actor, and what Tune carries to it."""

import ctypes
import gc
import platform
import socket
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from functools import cache
from typing import Any, Self

import ray
from ray import tune

from cbmtune.cluster.errors import UserError
from cbmtune.cluster.runtime.visibility import SharedStores
from cbmtune.tuning.search.tasks import Outcome, Task

_REPORT_EVERY = 4.0
"""Seconds between a running task's reports of what it is doing."""


class TaskPayload:
    """A task in Tune's hands. Tune would copy it often, and keep the copies to the sweep's end."""

    def __init__(self, task: Task, stores: SharedStores) -> None:
        self.task, self.stores, self._name = task, stores, repr(task)
        self._deadline = time.monotonic() + task.seconds_left

    def take(self) -> Task:
        """The task, which Tune then no longer keeps alive."""
        task = self.task
        del self.task, self.stores
        return task

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """It is sent once it has an actor, and the wait for that counts against `hours`."""
        if not hasattr(self, "task"):
            return str, (self._name,)
        return TaskPayload, (self.current(), self.stores)

    def current(self) -> Task:
        """The task, with the time that is left now."""
        return replace(self.task, seconds_left=self._deadline - time.monotonic())

    def __repr__(self) -> str:
        return self._name


def _keep_freed_memory() -> None:
    """Off the main thread, glibc may hand a step's memory back to the system after every step.

    Faulting it in again made a step of stacked heads take 1.7 times as long.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        for option, megabytes in ((trim_threshold, 128), (top_pad, 64), (mmap_threshold, 32)):
            ctypes.CDLL(None).mallopt(option, megabytes << 20)


@cache
def _run_task() -> Callable[..., Outcome]:
    """Imported by an actor's first task, since the driver has no use for torch."""
    gc.disable()  # Imports make many objects and no garbage, so collecting only slows them.
    try:
        from cbmtune.tuning.worker.run_task import run_task
    finally:
        gc.freeze()
        gc.enable()
    return run_task


class CbmTrial(tune.Trainable):
    """Runs a task in a thread, so that each of Tune's steps can report how far it has come."""

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        return tune.PlacementGroupFactory([config["payload"].task.resources.bundle])

    def setup(self, config: dict[str, Any]) -> None:
        _keep_freed_memory()
        self.thread, self.activity = ThreadPoolExecutor(1), ""
        self.outcome: Future[Outcome]
        self.held = config["payload"].task.resources

    def step(self) -> dict[str, Any]:
        # Left in the configuration, the payload would travel back with every result.
        if payload := self.config.pop("payload", None):
            self.activity, self.outcome = "", self.thread.submit(self._open, payload)
        if wait([self.outcome], _REPORT_EVERY).done:
            return {"done": True, "outcome": self.outcome.result()}
        return {"activity": self.activity}

    def _open(self, payload: TaskPayload) -> Outcome:
        try:
            payload.stores.require()
        except UserError as error:
            return Outcome(fatal=str(error))
        return self.work(payload)

    def work(self, payload: TaskPayload) -> Outcome:
        outcome = _run_task()(payload.current(), lambda text: setattr(self, "activity", text))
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
        """Ray's dashboard reads this once, so it says what holds for all of the actor's tasks."""
        return f"trainer with {self.held}"
