"""A search in progress: hands out tasks, and counts what they wrote to the ledger."""

import math
import time
from collections import Counter
from dataclasses import replace

from cbmtune.cluster.errors import UserError
from cbmtune.cluster.runtime.connect import Cluster
from cbmtune.tuning.outputs.tensorboard import write_board, write_columns
from cbmtune.tuning.search.allocation import Allocation
from cbmtune.tuning.search.grid_sampler import GridSampler
from cbmtune.tuning.search.optuna_sampler import OptunaSampler
from cbmtune.tuning.search.planner import Planner
from cbmtune.tuning.search.pruners import RACING
from cbmtune.tuning.search.tasks import FitRequest, Outcome, Task
from cbmtune.tuning.state.leaderboard import TrialResult, read_leaderboard
from cbmtune.tuning.state.ledger import Fit, Ledger, Proposal
from cbmtune.tuning.state.run import Run

_ATTEMPTS = 4
"""A fit fails once its actor has been lost so many times."""
_HOPELESS = 5
"""The sweep ends when so many configurations have failed and none has finished."""
_FROZEN_SHARE = 0.2
"""Of the time, what sampling may take when finalists are to follow."""
_SETTLING = 0.99
"""Finalists stop this far into the time, so that the results are out by its end."""


class Search:
    """Its finalists have the time until the end of its `turn`, which is in shares of `hours`."""

    def __init__(self, run: Run, started: float, turn: tuple[float, float] = (0, 1)) -> None:
        self.run, self.ledger = run, Ledger(run.store)
        seconds = 3600 * (run.spec.hours or math.inf)
        self.deadline = started + seconds
        self._hurry_at = started + seconds * (turn[0] + _FROZEN_SHARE * (turn[1] - turn[0]))
        self._settle_at = started + seconds * turn[1] * _SETTLING
        self.leaderboard = read_leaderboard(run, retry=True)
        write_columns(run)
        self.planner = Planner(self.leaderboard)
        for result in self.leaderboard.all.values():
            self.planner.note(result)
        earlier, grid = self.leaderboard.all.values(), run.spec.sampler == "grid"
        self.sampler = GridSampler(run.spaces, earlier) if grid else OptunaSampler(self.leaderboard)
        self._number = 1 + max(
            (s.proposal.number for s in self.leaderboard.all.values()), default=-1
        )
        frozen = all(space.listed("finetune") == ("none",) for space in run.spaces.values())
        self._tasks_each = 1 if frozen else run.folds
        self.allocation = Allocation(run.spec.resources, max(1, self.left * self._tasks_each))
        self._intervened = run.depth > 0
        self._lost: Counter[str] = Counter()
        if grid:
            self._propose()

    @property
    def left(self) -> int:
        """Configurations that have not ended."""
        return self.sampler.left + len(self.leaderboard.open)

    def next_task(self, cluster: Cluster) -> Task | None:
        """Work for a free slot, if there is any now."""
        if (seconds_left := self.deadline - time.monotonic()) <= 0:
            return None
        if time.monotonic() > self._hurry_at:
            self.sampler.stop_sampling()
        share, slots = self.allocation.share(cluster), self.allocation.slots(cluster)
        task = self.planner.next_task(slots, share.gpus > 0, self.sampler.left, self._propose)
        if task and self.run.is_finalist(task.requests[0].config):
            seconds_left = min(seconds_left, self._finalists_turn(slots))
        task = task or self._interventions()
        return task and replace(task, share=share, seconds_left=seconds_left)

    def finished(self, task: Task, outcome: Outcome, cluster: Cluster) -> None:
        if outcome.fatal:
            raise UserError(outcome.fatal)
        self.allocation.measured(outcome.gpu_memory, cluster, self.left * self._tasks_each)
        keys = [request.key for request in task.requests]
        fits = self.ledger.fits(keys)
        if outcome.out_of_memory and not (
            self.allocation.grow(task.share) or self.planner.shrink(task)
        ):
            cause = "out of memory. Lower `batch` or `size`, or train less of the encoder"
            fits += task.fail(set(keys) - {fit.key for fit in fits}, cause)
        self._count(task, outcome, fits)

    def lost(self, task: Task, cause: str) -> None:
        """The task's actor died. Its fits go on from their checkpoint, a few times."""
        fits = self.ledger.fits(request.key for request in task.requests)
        undone = {request.key for request in task.requests} - {fit.key for fit in fits}
        self._lost.update(undone)
        spent = {key for key in undone if self._lost[key] >= _ATTEMPTS}
        fits += task.fail(spent, f"its actor was lost {_ATTEMPTS} times: {cause}")
        self._count(task, Outcome(), fits)

    def _interventions(self) -> Task | None:
        """The last task, while an actor is still warm. A trained encoder would take too long."""
        if self._intervened or self.sampler.left or self.leaderboard.open:
            return None
        self._intervened = True
        for winner in self.leaderboard.leaders[:1]:
            if winner.config.finetune == "none":
                request = FitRequest(winner.keys[0], winner.config, 0, winner.proposal.id)
                return Task(self.run, winner.config.stages[-1], (request,), (), intervenes=True)
        return None

    def _finalists_turn(self, slots: int) -> float:
        """An equal part of the time for each fit still to be made, and never next to none."""
        finalists = (s for s in self.leaderboard.open.values() if s.finalist)
        fits = sum(self.run.folds - len(result.fits) for result in finalists)
        seconds = (self._settle_at - time.monotonic()) / math.ceil(fits / slots)
        return max(seconds, self.run.spec.checkpoint_seconds)

    def _count(self, task: Task, outcome: Outcome, fits: list[Fit]) -> None:
        self.planner.finished(task, outcome)
        for result in self.leaderboard.enter(fits):
            self._changed(result)
        for result in [s for s in self.leaderboard.open.values() if s.fits and self._trails(s)]:
            proposal = result.proposal.model_copy(update={"raced_out": True})
            self.ledger.propose(proposal)
            self._changed(self.leaderboard.propose(proposal))
        if not self.leaderboard.leaders:
            failed = [s for s in self.leaderboard.all.values() if s.cause]
            first = list(self.leaderboard.all.values())[:_HOPELESS]
            if len(failed) >= _HOPELESS and all(result.cause for result in first):
                raise UserError(
                    f"The first {_HOPELESS} configurations all failed, in {first[0].cause}"
                )

    def _trails(self, result: TrialResult) -> bool:
        if not (self.leaderboard.leaders and self.planner.prunable(result)):
            return False
        leader = self.leaderboard.leaders[0]
        paired = leader.objectives(leader.epoch)[[fit.fold for fit in result.fits]]
        return RACING.trails(result.objectives(result.epoch), paired)

    def _changed(self, result: TrialResult) -> None:
        self.planner.note(result)
        if result.status != "running":
            self.sampler.tell(result)
            write_board(self.run.store, result)

    def _propose(self) -> bool:
        configs = self.sampler.propose()
        for row, config in configs:
            proposal = Proposal(number=self._number, config=config, row=row)
            self._number += 1
            self.ledger.propose(proposal)
            self._changed(self.leaderboard.propose(proposal))
        return bool(configs)
