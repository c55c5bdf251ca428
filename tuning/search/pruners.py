"""Every decision to stop a hopeless configuration early.

`Halving` and `Racing` are the rules, which `benchmarks/pruning.py` replays. `Pruner` applies them
to a search, and is all that the scheduler and the planner know of. A new rule that acts between
fits belongs in `Pruner.losers`, and one that acts between epochs in `Rungs.losers`.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field

from cbmtune.cbm.config import Stage
from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.tuning.state.leaderboard import Leaderboard, TrialResult

Curve = Mapping[int, float]
"""A configuration's mean objective over its folds, at each epoch that was scored."""


def score_at(rung: int, curve: Curve, listed: Sequence[int]) -> float:
    """The best of a curve at the rung and at the listed epoch counts before it."""
    return max(curve[epoch] for epoch in (rung, *listed) if epoch <= rung)


@dataclass(frozen=True)
class Halving:
    """Successive halving, for folds that train together: only the best go on from each rung."""

    fractions: tuple[float, ...] = (1 / 8, 3 / 8)
    """Where the rungs stand, as fractions of the largest epoch count."""
    keep: float = 1 / 3

    def rungs(self, listed: Sequence[int]) -> tuple[int, ...]:
        """A single epoch count has no rungs: quick learners lead early, and overfit by the end."""
        epochs = {max(2, round(each * listed[-1])) for each in self.fractions if len(listed) > 1}
        return tuple(sorted(epoch for epoch in epochs if epoch < listed[-1]))

    def survives(self, own: float, scores: Sequence[float]) -> bool:
        """`scores` are of all configurations that have reached the rung, this one included."""
        return sum(score > own for score in scores) < math.ceil(self.keep * len(scores))


@dataclass(frozen=True)
class Racing:
    """For folds that train in turn: stop when k paired folds trail the leader by margin / √k.

    A margin keeps near misses going, and in replays cost much training for little score.
    """

    margin: float = 0.0

    def trails(self, own: Array, leader: Array) -> bool:
        return bool((leader - own).mean() > self.margin / math.sqrt(len(own)))


HALVING, RACING = Halving(), Racing()


@dataclass(frozen=True)
class Rungs:
    """What a task needs in order to prune its own stack between epochs."""

    earlier: dict[int, tuple[float, ...]] = field(default_factory=dict)
    """For each rung's epoch, the scores of the configurations that reached it before this task."""
    prunable: frozenset[str] = frozenset()

    def losers(self, epoch: int, curves: Mapping[str, Curve], listed: Sequence[int]) -> list[str]:
        """The ids that stop at this epoch, of the configurations with all folds in the stack."""
        if epoch not in self.earlier:
            return []
        scores = {id_: score_at(epoch, curve, listed) for id_, curve in curves.items()}
        everyone = [*self.earlier[epoch], *scores.values()]
        return [
            i for i in self.prunable & scores.keys() if not HALVING.survives(scores[i], everyone)
        ]


class Pruner:
    def __init__(self, leaderboard: Leaderboard) -> None:
        self.leaderboard, self.run = leaderboard, leaderboard.run
        self._first_of_variant: dict[tuple[int, str], str] = {}
        self._reached: defaultdict[tuple[Stage, int], dict[str, float]] = defaultdict(dict)
        for result in leaderboard.all.values():
            self.note(result)

    def note(self, result: TrialResult) -> None:
        """Learn of a new or a changed configuration."""
        config, listed = result.config, result.listed
        self._first_of_variant.setdefault(
            (result.proposal.search, config.variant), result.proposal.id
        )
        if self._halves(result, len(result.fits)):
            curve = {epoch: float(result.objectives(epoch).mean()) for epoch in result.scored}
            for rung in curve.keys() & set(HALVING.rungs(listed)):
                score = score_at(rung, curve, listed)
                self._reached[config.stages[-1], rung][result.proposal.id] = score

    def races(self, result: TrialResult) -> bool:
        """Whether its folds should train in turn, so that a poor one can spare the others."""
        config = result.config
        no_rungs = len(result.listed) == 1 and not (result.concept_keys or config.kind.solver)
        return self._prunable(result) and (config.finetune != "none" or no_rungs)

    def losers(self, in_training: Set[str], gpus: int) -> list[TrialResult]:
        """The unfinished configurations whose folds so far trail the leader's.

        One with a fit among the keys `in_training` is judged when that fit is back. The work is
        paid for already, and may complete the configuration. One that ran out of time is judged
        when it has trained on.
        """
        return [
            result
            for leader in self.leaderboard.leaders[:1]
            for result in self.leaderboard.open.values()
            if result.fits and self._prunable(result) and in_training.isdisjoint(result.keys)
            if self.leaderboard.due.isdisjoint(result.keys)
            if RACING.trails(
                result.objectives(result.epoch) + self._undecided(result),
                leader.objectives(leader.epoch)[[fit.fold for fit in result.fits]],
            )
            if self._frees_time(result, in_training, gpus)
        ]

    def rungs(self, config_ids: Sequence[str]) -> Rungs:
        """The rungs of a stack, given the configuration of each of its members."""
        folds = Counter(config_ids)
        results = [self.leaderboard.all[id_] for id_ in folds]
        first = results[0]
        if not (self.run.spec.prunes and first.config.kind.competes):
            return Rungs()
        stage = first.config.stages[-1]
        halved = (each for each in results if self._halves(each, folds[each.proposal.id]))
        return Rungs(
            {e: tuple(self._reached[stage, e].values()) for e in HALVING.rungs(first.listed)},
            frozenset(each.proposal.id for each in halved if self._prunable(each)),
        )

    def _undecided(self, result: TrialResult) -> float:
        """What sparse concepts may yet add to the objective: only all folds together score them."""
        weights = (sum(sketch.weights) for sketch in result.fits[0].sketches[:1])
        return self.run.spec.concept_weight * sum(weights)

    def _frees_time(self, result: TrialResult, in_training: Set[str], gpus: int) -> bool:
        """A trailing finalist goes on if its other folds fit on GPUs that would otherwise idle."""
        if not (result.finalist and gpus):
            return True
        waiting = {
            id_: sum(not self.leaderboard.has(key) for key in {*each.keys} - in_training)
            for id_, each in self.leaderboard.open.items()
            if each.finalist
        }
        total = sum(waiting.values())
        return math.ceil(total / gpus) > math.ceil((total - waiting[result.proposal.id]) / gpus)

    def _halves(self, result: TrialResult, folds: int) -> bool:
        """Halving compares concept models with frozen encoders, on the mean of all folds."""
        config = result.config
        return folds == self.run.folds and config.finetune == "none" and config.kind.competes

    def _prunable(self, result: TrialResult) -> bool:
        """A variant's first configuration in a search always runs to the end. So do a reference,
        one that was asked for by name, and one that is complete and trains again."""
        proposal = result.proposal
        later = self._first_of_variant.get((proposal.search, result.config.variant)) != proposal.id
        later &= result.status != "complete" and proposal.role not in ("named", "inherited")
        return self.run.spec.prunes and later and result.config.kind.competes
