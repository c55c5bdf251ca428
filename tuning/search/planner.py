"""Which fits to run next, and which of them as one stack. Knows nothing of Ray or of storage."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

from cbmtune.cbm.config import Stage
from cbmtune.tuning.search.pruners import HALVING, score_at
from cbmtune.tuning.search.tasks import FitRequest, Outcome, Task
from cbmtune.tuning.state.leaderboard import LEADERS, Leaderboard, TrialResult

_STACK_PARAMETERS = {False: 4_000_000, True: 64_000_000}
"""Head parameters in one stack, on a CPU and on a GPU. A CPU gains nothing from more."""
_STACK_MEMBERS = 128
_LOOK_AHEAD = 256
_ROUNDS = 4
"""Stacks stay small enough that each slot has so many turns, for the sampler to learn between."""


@dataclass(frozen=True)
class _Unit:
    """Fits that are ready and are never split: a configuration's folds, or a single fit."""

    stage: Stage
    requests: tuple[FitRequest, ...]
    stack_key: str | None
    """None for a fit that runs alone."""
    listed: tuple[int, ...] = ()
    eager: bool = True
    """False while an earlier fold may yet show that this one is not needed."""


class Planner:
    def __init__(self, leaderboard: Leaderboard) -> None:
        self.leaderboard, self.run = leaderboard, leaderboard.run
        self.running: set[str] = set()
        self._parameters: dict[str, int] = {}
        self._limits: dict[str, int] = {}
        self._firsts: dict[str, str] = {}
        self._reached: defaultdict[tuple[Stage, int], dict[str, float]] = defaultdict(dict)

    def note(self, result: TrialResult) -> None:
        """Learn of a new or a changed configuration."""
        self._firsts.setdefault(result.config.variant, result.proposal.id)
        if (
            len(result.fits) == self.run.folds
            and result.config.finetune == "none"
            and result.config.recipe.competes
        ):
            config, listed = result.config, result.listed
            means = {epoch: float(result.objectives(epoch).mean()) for epoch in result.scored}
            for rung in means.keys() & set(HALVING.rungs(listed)):
                score = score_at(rung, means, listed)
                self._reached[config.stages[-1], rung][result.proposal.id] = score

    def prunable(self, result: TrialResult) -> bool:
        """A variant's first configuration always runs to the end, and so does a reference."""
        later = self._firsts[result.config.variant] != result.proposal.id
        return self.run.spec.prunes and later and result.config.recipe.competes

    def next_task(
        self, slots: int, gpu: bool, unproposed: int, propose: Callable[[], bool]
    ) -> Task | None:
        """A task for a free slot. `propose` adds configurations, and says whether it could."""
        total = len(self.leaderboard.all) + unproposed
        while True:
            units = sorted(self._units(), key=lambda u: (not u.eager, u.stage != "target"))
            waiting = len(units) + total - len(self.leaderboard.all)
            fair = max(1, min(-(-waiting // slots), total // (_ROUNDS * slots)))
            room = self._room(units[0], gpu, fair) if units else 1
            wanted = 1 if units and units[0].stage == "target" else room
            if sum(unit.eager for unit in units) >= wanted or not propose():
                break
        if not units:
            return None
        first = units[0]
        stack = [
            first,
            *(u for u in units[1:] if (u.stack_key, u.listed) == (first.stack_key, first.listed)),
        ][:room]
        # Neighbours of one rate share a call of the optimiser.
        stack.sort(key=lambda unit: unit.requests[0].config.rate(first.stage, 0))
        return self._task(
            first.stage, tuple(request for unit in stack for request in unit.requests)
        )

    def finished(self, task: Task, outcome: Outcome) -> None:
        self.running -= {request.key for request in task.requests}
        if outcome.parameters:
            self._parameters[task.requests[0].config.stack_key(task.stage)] = outcome.parameters

    def shrink(self, task: Task) -> bool:
        """Make stacks like this one half as large from now on, if they can be."""
        configurations = len({request.config_id for request in task.requests})
        self._limits[task.requests[0].config.stack_key(task.stage)] = max(1, configurations // 2)
        return configurations > 1

    def _room(self, unit: _Unit, gpu: bool, fair: int) -> int:
        """How many units like this one make a stack."""
        if unit.stack_key is None or unit.requests[0].config.recipe.solver:
            return 1
        room, members = self.run.spec.resources.stack, len(unit.requests)
        if room is None:
            room = _STACK_MEMBERS // members
            if unit.stage != "target":  # Until its size is measured, a kind of head runs alone.
                parameters = self._parameters.get(unit.stack_key, _STACK_PARAMETERS[gpu])
                room = min(room, fair, _STACK_PARAMETERS[gpu] // (parameters * members))
        return max(1, min(room, self._limits.get(unit.stack_key, room)))

    def _units(self) -> Iterator[_Unit]:
        taken = set(self.running)
        for result in islice(self.leaderboard.open.values(), _LOOK_AHEAD):
            for unit in self._units_of(result, taken):
                taken.update(request.key for request in unit.requests)
                yield unit

    def _units_of(self, result: TrialResult, taken: set[str]) -> list[_Unit]:
        config, fits, concept_keys = result.config, self.leaderboard.fits, result.concept_keys
        prunable, apart = self.prunable(result), config.finetune != "none"
        due = [f for f, key in enumerate(result.keys) if key not in fits and key not in taken]
        ready = [fold for fold in due if not concept_keys or concept_keys[fold] in fits]
        config_id = result.proposal.id
        last = [
            FitRequest(
                result.keys[f],
                config,
                f,
                config_id,
                concept_keys[f] if concept_keys else "",
                prunable,
            )
            for f in ready
        ]
        first = [
            FitRequest(concept_keys[f], config, f, concept_keys[0])
            for f in due
            if f not in ready and concept_keys[f] not in taken
        ]

        def together(stage: Stage, requests: list[FitRequest]) -> list[_Unit]:
            return (
                [_Unit(stage, tuple(requests), config.stack_key(stage), result.listed)]
                if requests
                else []
            )

        units = []
        if concept_keys and (ready == due or (apart and prunable)):
            units += together("target", last)
        stage, requests = config.stages[0], first if concept_keys else last
        races = prunable and len(result.listed) == 1 and not (concept_keys or config.recipe.solver)
        if not (apart or races):
            return units + together(stage, requests)
        idle = self.running.isdisjoint((*result.keys, *concept_keys))
        key = None if apart else config.stack_key(stage)
        return units + [
            _Unit(stage, (request,), key, result.listed, not prunable or (idle and not place))
            for place, request in enumerate(requests)
        ]

    def _concept_epochs(self) -> tuple[int, ...]:
        """Every count that a target stage may come to ask for, in any row."""
        rows = {
            result.proposal.row for result in self.leaderboard.all.values() if result.concept_keys
        }
        counts = {count for row in rows for count in self.run.spaces[row].listed("concept_epochs")}
        return tuple(sorted(counts))

    def _task(self, stage: Stage, requests: tuple[FitRequest, ...]) -> Task:
        self.running |= {request.key for request in requests}
        if stage == "concepts":
            return Task(self.run, stage, requests, self._concept_epochs())
        listed, leaders = (
            self.leaderboard.all[requests[0].config_id].listed,
            self.leaderboard.leaders,
        )
        folds = Counter(request.config_id for request in requests)
        halves = [
            o.config.finetune == "none" and folds[o.config_id] == self.run.folds for o in requests
        ]
        prunes = self.run.spec.prunes and requests[0].config.recipe.competes
        rungs = HALVING.rungs(listed) if prunes else ()
        return Task(
            self.run,
            stage,
            tuple(
                replace(o, prunable=o.prunable and h) for o, h in zip(requests, halves, strict=True)
            ),
            listed,
            {rung: tuple(self._reached[stage, rung].values()) for rung in rungs},
            leaders[-1].objective if len(leaders) == LEADERS else float("-inf"),
        )
