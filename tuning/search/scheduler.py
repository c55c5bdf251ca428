"""A search in progress: hands out tasks, and counts what they wrote to the ledger."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Set
from dataclasses import replace
from itertools import islice

from cbmtune.cluster.errors import UserError
from cbmtune.cluster.runtime.connect import Cluster
from cbmtune.tuning.outputs.progress import say
from cbmtune.tuning.outputs.tensorboard import write_board, write_columns
from cbmtune.tuning.search.allocation import Allocation
from cbmtune.tuning.search.first import first_proposals
from cbmtune.tuning.search.grid_sampler import GridSampler
from cbmtune.tuning.search.optuna_sampler import OptunaSampler
from cbmtune.tuning.search.placement import Placement, memory_kind
from cbmtune.tuning.search.planner import Planner
from cbmtune.tuning.search.pruners import Pruner
from cbmtune.tuning.search.rescoring import rescore
from cbmtune.tuning.search.tasks import (
    FeatureTask,
    FitTask,
    InterventionTask,
    Outcome,
    Task,
    TrialResources,
)
from cbmtune.tuning.state import artifacts
from cbmtune.tuning.state.leaderboard import TrialResult, read_leaderboard
from cbmtune.tuning.state.ledger import Fit, Ledger, Proposal
from cbmtune.tuning.state.run import Run

_ATTEMPTS = 4
"""A fit fails once its actor has been lost so many times."""
_HOPELESS = 5
"""The sweep ends when so many configurations have failed and none has finished."""
_SAMPLING_TIME = 0.2
"""When finalists are to follow, sampling may take this fraction of the time that features leave."""
_FINALISTS_TIME = 0.99
"""Finalists stop at this fraction of the time limit, so that the results are out by its end."""


class Search:
    """`turn` is the part of the time limit that this search may plan with, from 0 to 1."""

    def __init__(self, run: Run, started: float, turn: tuple[float, float] = (0, 1)) -> None:
        self.run, self.ledger = run, Ledger(run.store)
        seconds = 3600 * (run.spec.hours or math.inf)
        self.deadline = started + seconds
        self._sampling_ends = started + seconds * (turn[0] + _SAMPLING_TIME * (turn[1] - turn[0]))
        self._finalists_end = started + seconds * turn[1] * _FINALISTS_TIME
        self.leaderboard = read_leaderboard(run, verify=True)
        rescore(self.leaderboard)
        self._resume()
        self._number = 1 + max(
            (s.proposal.number for s in self.leaderboard.all.values()), default=-1
        )
        for proposal in list(first_proposals(self.leaderboard)):
            self._add(proposal)
        write_columns(run)
        self.pruner = Pruner(self.leaderboard)
        self.planner = Planner(self.leaderboard, self.pruner)
        grid = run.spec.sampler == "grid"
        self.sampler = (GridSampler if grid else OptunaSampler)(self.leaderboard)
        if grid or (self.leaderboard.all and not self.leaderboard.open):
            self._propose()  # What is left to propose may all be known, and need no cluster.
        frozen = all(space.listed("finetune") == ("none",) for space in run.spaces.values())
        self._tasks_each = 1 if frozen else run.folds
        self.allocation = Allocation(
            run.spec.resources, max(1, self.left * self._tasks_each), run.began_on_gpus
        )
        self.activities: dict[str, str] = {}
        """What each trial in flight last said that it was doing."""
        self._gpus = 0
        self._intervened = False
        self._checked_winners: set[str] = set()
        self._lost: Counter[str] = Counter()
        self._require_winners_weights()

    @property
    def left(self) -> int:
        """How many configurations have not ended."""
        return self.sampler.left + len(self.leaderboard.open)

    @property
    def planned(self) -> int:
        return len(self.leaderboard.all) + self.sampler.left

    @property
    def may_go_on(self) -> bool:
        """Whether the same command would train any further."""
        results = self.leaderboard.all.values()
        return bool(self.left) or any(s.may_go_on and not s.proposal.shelved for s in results)

    def next_task(self, cluster: Cluster) -> Task | None:
        """A task that the cluster has room for now. It holds its resources until it ends."""
        if (seconds_left := self.deadline - time.monotonic()) <= 0:
            return None
        if time.monotonic() > self._sampling_ends:
            self.sampler.stop_sampling()
        allocation = self.allocation
        allocation.extractions.look_at(cluster)
        self._gpus = cluster.gpus if allocation.uses_gpus(cluster) else 0
        if not allocation.has_any_room(cluster) or not (task := self._plan(cluster)):
            return None
        allocation.take(task.resources)
        if isinstance(task, FitTask) and task.time_limited:
            task = replace(task, turn_seconds=self._finalist_seconds(task.resources, cluster))
        shared = allocation.extractions.shared
        return replace(task, seconds_left=seconds_left, shares_features=shared)

    def _plan(self, cluster: Cluster) -> Task | None:
        """The next task, after asking the sampler for as few configurations as will fill it."""
        while True:
            placement = Placement(self.run, self.allocation, cluster, self.planner.units())
            if extraction := placement.extraction():
                return extraction
            units, resources = placement.startable(self.sampler.left * (self._tasks_each - 1))
            stack, full = units, False
            if units:
                slots, size = self.allocation.slots(resources, cluster), placement.member_size
                stack, full = self.planner.stack(
                    units, slots, resources.gpus > 0, self.sampler.left, size(units[0])
                )
            enough = full or placement.has_backlog(units)
            if enough or not (self._propose() or self._require_winners_weights()):
                break
        task = self.planner.start(stack) if stack else self._interventions() or placement.warm_up()
        return task and replace(task, resources=resources)

    def finished(self, task: Task, outcome: Outcome, cluster: Cluster) -> None:
        if outcome.fatal:
            raise UserError(outcome.fatal)
        self._release(task, outcome)
        if not isinstance(task, FitTask):
            return
        kind = memory_kind(task.requests[0].config, task.stage)
        self.allocation.measured(kind, outcome.gpu_memory)
        undone = self._count(task, outcome)
        if outcome.error:
            self._fail(task, undone, outcome.error)
        elif outcome.out_of_memory and not (
            self.allocation.grow(kind, task.resources) or self.planner.shrink(task)
        ):
            cause = "out of memory. Lower `batch` or `size`, or train less of the encoder"
            self._fail(task, undone, cause)
        self._review()

    def lost(self, task: Task, cause: str) -> None:
        """The task's actor died. Its fits go on from their checkpoint, a few times."""
        self._release(task, None)
        if isinstance(task, FitTask):
            self._lost.update(undone := self._count(task, Outcome()))
            spent = {key for key in undone if self._lost[key] >= _ATTEMPTS}
            self._fail(task, spent, f"its actor was lost {_ATTEMPTS} times: {cause}")
            self._review()

    def _release(self, task: Task, outcome: Outcome | None) -> None:
        self.allocation.release(task.resources)
        if isinstance(task, FeatureTask):
            self.allocation.extractions.ended(task, outcome)
            now = time.monotonic()
            ends = now + _SAMPLING_TIME * (self._finalists_end - now)
            self._sampling_ends = max(self._sampling_ends, ends)

    def _resume(self) -> None:
        for result in list(self.leaderboard.all.values()):
            if not result.proposal.shelved or self.leaderboard.wants(result.proposal):
                self._take_up(result)
        self._require_concept_weights(self.leaderboard.open.values())

    def _take_up(self, result: TrialResult) -> TrialResult:
        """Reopen the fits that failed or ran out of time, and what was decided on their scores."""
        leaderboard, proposal = self.leaderboard, result.proposal
        fits = [
            leaderboard.fits[k] for k in result.keys + result.concept_keys if k in leaderboard.fits
        ]
        whole = not self.run.spec.prunes and leaderboard.wants(proposal)
        doubted = whole or result.status != "pruned" or any(fit.unfinished for fit in fits)
        if proposal.shelved or (proposal.raced_out and doubted):
            self._record(proposal.model_copy(update={"raced_out": False, "shelved": False}))
        self._redo(
            {f.key for f in fits if f.status == "failed" or (whole and f.status == "pruned")}
        )
        leaderboard.reopen(fit.key for fit in fits if fit.status == "stopped")
        return leaderboard.all[proposal.id]

    def _require_concept_weights(self, results: Iterable[TrialResult]) -> None:
        """A target stage reads its concept stage's weights, so one that lost them trains again."""
        needed = {
            artifacts.weights_name(key, result.config.concept_epochs): key
            for result in results
            for key in result.concept_keys
            if key in self.leaderboard.fits and result.proposal.id in self.leaderboard.open
        }
        self._redo({needed[name] for name in artifacts.missing(self.run, needed)})

    def _require_winners_weights(self) -> bool:
        """When the search has ended, reopen any fold of the winner that has lost its weights."""
        winner = self._winner()
        if winner is None or winner.proposal.id in self._checked_winners:
            return False
        self._checked_winners.add(winner.proposal.id)
        needed = artifacts.weight_files(winner)
        missing = artifacts.missing(self.run, needed)
        self.leaderboard.reopen({winner.keys[needed[name]] for name in missing})
        self._require_concept_weights([winner])
        return bool(missing)

    def _winner(self) -> TrialResult | None:
        """The winner of a search that has ended. The inner searches of a nested run have none."""
        ended = not (self.run.depth or self.sampler.left or self.leaderboard.open)
        return next(iter(self.leaderboard.leaders), None) if ended else None

    def _interventions(self) -> InterventionTask | None:
        """The last task, while an actor is still warm. A trained encoder would take too long."""
        winner = self._winner()
        if self._intervened or winner is None or winner.config.finetune != "none":
            return None
        self._intervened = True
        if artifacts.missing(self.run, artifacts.weight_files(winner)):
            return None
        return InterventionTask(winner.config, winner.proposal.id, run=self.run)

    def _finalist_seconds(self, resources: TrialResources, cluster: Cluster) -> float:
        """An equal part of the time for each fit still to be made, and at least a checkpoint's."""
        finalists = [result for result in self.leaderboard.open.values() if result.finalist]
        slots = min(self.allocation.slots(resources, cluster), max(1, resources.room(cluster)))
        if resources.gpus and any(map(self.pruner.races, finalists)):
            slots = min(slots, max(cluster.gpus, len(finalists)))  # Later folds share no GPU.
        fits = sum(not self.leaderboard.has(key) for result in finalists for key in result.keys)
        seconds = (self._finalists_end - time.monotonic()) / math.ceil(fits / slots)
        return max(seconds, self.run.spec.checkpoint_seconds)

    def _count(self, task: FitTask, outcome: Outcome) -> set[str]:
        """Count what a task wrote to the ledger, and give the keys of the fits that it did not."""
        self.planner.finished(task, outcome)
        old = {
            self.leaderboard.fits[key].model_dump_json() for key in task.keys & self.leaderboard.due
        }
        fits = self.ledger.fits(task.keys)
        fits = [fit for fit in fits if not old or fit.model_dump_json() not in old]
        for result in self.leaderboard.enter(fits):
            self._changed(result)
        return task.keys - {fit.key for fit in fits}

    def _fail(self, task: FitTask, keys: Set[str], cause: str) -> None:
        """Fail these fits. In a stack of several configurations, each first gets a try alone."""
        if len(task.config_ids) > 1:
            self.planner.isolated |= keys
            return
        kept = [self.leaderboard.fits[key] for key in keys & self.leaderboard.due]
        if kept:
            say(f"Could not train {task} again, so the earlier scores stand: {cause}")
        fits = [
            Fit(key=request.key, stage=task.stage, fold=request.fold, status="failed", cause=cause)
            for request in task.requests
            if request.key in keys - self.leaderboard.due
        ]
        for fit in fits:
            self.ledger.enter(fit, {})
        for result in self.leaderboard.enter(fits + kept):
            self._changed(result)

    def _review(self) -> None:
        """Act on the new state of the leaderboard."""
        for result in self.pruner.losers(self.planner.running, self._gpus):
            self._changed(self._record(result.proposal.model_copy(update={"raced_out": True})))
        own = (s for s in self.leaderboard.all.values() if s.proposal.search == self.run.search)
        first = [] if self.leaderboard.leaders else list(islice(own, _HOPELESS))
        if sum(bool(result.cause) for result in first) == _HOPELESS:
            raise UserError(f"The first {_HOPELESS} configurations all failed, in {first[0].cause}")
        self._require_winners_weights()

    def _propose(self) -> bool:
        """Record the sampler's next configurations, and say whether it had any."""
        proposals = self.sampler.propose()
        for proposal in proposals:
            if result := self._add(proposal):
                self._changed(result)
        return bool(proposals)

    def _add(self, proposal: Proposal) -> TrialResult | None:
        """Record a new configuration. A known one is taken over if it is shelved, or if the sampler
        has it in another row or counts it as a trial."""
        number = self._number
        if known := self.leaderboard.all.get(proposal.id):
            moved = proposal.row not in ("", known.proposal.row)
            drawn = known.proposal.is_followup and proposal.role in ("paper", "sampled")
            if not (known.proposal.shelved or moved or drawn):
                return None
            number = known.proposal.number
        self._number += not known
        result = self._record(proposal.model_copy(update={"number": number}))
        if known or not result.concept_keys:  # A shared stage that has just failed is not retried.
            result = self._take_up(result)
        self._require_concept_weights([result])
        return result

    def _record(self, proposal: Proposal) -> TrialResult:
        self.ledger.propose(proposal)
        return self.leaderboard.propose(proposal)

    def _redo(self, keys: Set[str]) -> None:
        for key in keys:
            self.ledger.forget(key)
        self.leaderboard.forget(keys)

    def _changed(self, result: TrialResult) -> None:
        self.pruner.note(result)
        if result.proposal.id not in self.leaderboard.open:
            self.sampler.tell(result)
            write_board(self.run.store, result)
