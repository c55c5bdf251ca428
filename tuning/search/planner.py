"""Which fits to run next, and which of them as one stack. Knows nothing of Ray or of storage."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from cbmtune.cbm.config import Config, Stage
from cbmtune.tuning.search.pruners import Pruner
from cbmtune.tuning.search.tasks import FitRequest, FitTask, Outcome
from cbmtune.tuning.state.artifacts import keep_threshold
from cbmtune.tuning.state.leaderboard import Leaderboard, TrialResult

_STACK_PARAMETERS = {False: 4_000_000, True: 64_000_000}
"""Head parameters in one stack, on a CPU and on a GPU. A CPU gains nothing from more."""
_STACK_LOGITS = 2**26
"""Concept logits that the members of a target stage's stack read between them."""
_STACK_MEMBERS = 128
_LOOK_AHEAD = 256
_ROUNDS = 4
"""Stacks stay small enough that each slot has so many turns, for the sampler to learn between."""


@dataclass(frozen=True)
class Unit:
    """Fits that are ready and are never split: a configuration's folds, or a single fit."""

    stage: Stage
    requests: tuple[FitRequest, ...]
    stack_key: str | None
    """Units with the same key can train as one stack. One with None trains alone."""
    listed: tuple[int, ...] = ()
    eager: bool = True
    """False while an earlier fold may yet show that this one is not needed."""

    @property
    def config(self) -> Config:
        return self.requests[0].config


class Planner:
    def __init__(self, leaderboard: Leaderboard, pruner: Pruner) -> None:
        self.leaderboard, self.run, self.pruner = leaderboard, leaderboard.run, pruner
        self.running: set[str] = set()
        """The keys of the fits that are in training."""
        self.isolated: set[str] = set()
        """The keys of fits that may have broken a stack. Their configuration now trains alone."""
        self._parameters: dict[str, int] = {}
        self._limits: dict[str, int] = {}

    def units(self) -> list[Unit]:
        """All the fits whose earlier stages are done, the most urgent first."""
        return sorted(self._units(), key=lambda u: (not u.eager, u.stage != "target"))

    def stack(
        self, units: Sequence[Unit], slots: int, gpu: bool, unproposed: int, size: int
    ) -> tuple[list[Unit], bool]:
        """The first unit's stack, and whether it is full without more configurations.

        `size` is `Placement.member_size`. A head's parameters are counted once it has run.
        """
        first, total = units[0], len(self.leaderboard.all) + unproposed
        fair = max(1, min(-(-(len(units) + unproposed) // slots), total // (_ROUNDS * slots)))
        room = self._room(first, gpu, fair, size)
        alike = [u for u in units if (u.stack_key, u.listed) == (first.stack_key, first.listed)]
        wanted = 1 if first.stage == "target" or first.config.kind.solver else room
        return alike[:room], sum(unit.eager for unit in units) >= wanted

    def start(self, stack: Sequence[Unit]) -> FitTask:
        """Make a task of a stack. Its fits count as running until the task has `finished`."""
        stage, listed = stack[0].stage, stack[0].listed
        # Neighbours of one rate share a call of the optimiser.
        by_rate = sorted(stack, key=lambda unit: unit.config.rate(stage, 0))
        requests = tuple(request for unit in by_rate for request in unit.requests)
        self.running |= {request.key for request in requests}
        if stage == "concepts":
            return FitTask(stage, requests, self._concept_epochs(), run=self.run)
        return FitTask(
            stage,
            requests,
            listed,
            self.pruner.rungs([request.config_id for request in requests]),
            keep_threshold(self.leaderboard),
            self.leaderboard.all[requests[0].config_id].finalist,
            run=self.run,
        )

    def finished(self, task: FitTask, outcome: Outcome) -> None:
        self.running -= task.keys
        if outcome.parameters:
            self._parameters[task.requests[0].config.stack_key(task.stage)] = outcome.parameters

    def shrink(self, task: FitTask) -> bool:
        """Make stacks like this one half as large from now on, if they can be."""
        configurations = len(task.config_ids)
        self._limits[task.requests[0].config.stack_key(task.stage)] = max(1, configurations // 2)
        return configurations > 1

    def _room(self, unit: Unit, gpu: bool, fair: int, size: int) -> int:
        """How many units like this one make a stack."""
        if unit.stack_key is None or unit.config.kind.solver:
            # Those of `ridge` that differ only in the target head share their concept heads.
            shares = unit.stack_key is not None and unit.config.kind.solver == "ridge"
            return self._limits.get(str(unit.stack_key), _STACK_MEMBERS) if shares else 1
        room, members = self.run.spec.resources.stack, len(unit.requests)
        if room is None:
            room = _STACK_MEMBERS // members
            if unit.stage == "target":
                room = min(room, _STACK_LOGITS // (max(1, size) * members))
            else:
                parameters = self._parameters.get(unit.stack_key, max(1, size))
                room = min(room, fair, _STACK_PARAMETERS[gpu] // (parameters * members))
        return max(1, min(room, self._limits.get(unit.stack_key, room)))

    def _units(self) -> Iterator[Unit]:
        taken = set(self.running)
        for result in islice(self.leaderboard.open.values(), _LOOK_AHEAD):
            for unit in self._units_of(result, taken):
                taken.update(request.key for request in unit.requests)
                yield unit

    def _units_of(self, result: TrialResult, taken: set[str]) -> list[Unit]:
        """The fits of one configuration that can start now."""
        config, id_, done = result.config, result.proposal.id, self.leaderboard.has
        keys, concept_keys = result.keys, result.concept_keys
        races, fine_tunes = self.pruner.races(result), config.finetune != "none"
        due = [fold for fold, key in enumerate(keys) if not done(key) and key not in taken]

        def unit(stage: Stage, requests: list[FitRequest], eager: bool = True) -> Unit:
            alone = (fine_tunes and stage != "target") or requests[0].key in self.isolated
            stack_key = None if alone else config.stack_key(stage)
            return Unit(stage, tuple(requests), stack_key, result.listed, eager)

        units, stage = [], config.stages[0]
        if concept_keys:
            ready = [fold for fold in due if done(concept_keys[fold])]
            if ready and (ready == due or races):
                targets = [FitRequest(keys[f], config, f, id_, concept_keys[f]) for f in ready]
                units.append(unit("target", targets))
            due = [fold for fold in due if fold not in ready and concept_keys[fold] not in taken]
        requests = [FitRequest((concept_keys or keys)[fold], config, fold, id_) for fold in due]
        if not (fine_tunes or races):
            return [*units, unit(stage, requests)] if requests else units
        idle = self.running.isdisjoint((*keys, *concept_keys))
        return units + [
            unit(stage, [request], eager=not races or (idle and place == 0))
            for place, request in enumerate(requests)
        ]

    def _concept_epochs(self) -> tuple[int, ...]:
        """Every epoch count of a concept stage that a target stage may ask for, in any row."""
        results = [result for result in self.leaderboard.all.values() if result.concept_keys]
        rows = {result.proposal.row for result in results} & self.run.spaces.keys()
        counts = {count for row in rows for count in self.run.spaces[row].listed("concept_epochs")}
        counts |= {
            s.config.concept_epochs for s in self.leaderboard.open.values() if s.concept_keys
        }
        return tuple(sorted(counts))
