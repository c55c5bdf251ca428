"""Comparing configurations: the corrected paired t-test, ties, and the Pareto front."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtr, stdtrit

from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.evaluation.scoring import GOALS, sign_of
from cbmtune.cbm.registry import INPUTS_ONLY
from cbmtune.tuning.state.leaderboard import Leaderboard, TrialResult
from cbmtune.tuning.state.ledger import Ledger
from cbmtune.tuning.state.summary import Comparison, ImagesWorth

LEVEL = 0.05


class Paired(NamedTuple):
    interval: tuple[float, float]
    p: float


def paired_test(differences: Array, overlap: float, ceiling: float = math.inf) -> Paired:
    """The corrected t-test, of scores from 0 to `ceiling`. An `overlap` of 0 gives the plain."""
    n, mean = len(differences), float(differences.mean())
    error = float(np.sqrt((1 / n + overlap) * differences.var(ddof=1)))
    reach = float(stdtrit(n - 1, 1 - LEVEL / 2)) * error
    p = 2 * float(stdtr(n - 1, -abs(mean) / error)) if error else float(mean == 0)
    return Paired((max(mean - reach, -ceiling), min(mean + reach, ceiling)), p)


def fold_overlap(folds: Sequence[Array], subjects: int) -> float:
    """Validation over training subjects, by which folds vary more than independent samples."""
    held = float(np.mean([len(fold) for fold in folds]))
    return held / (subjects - held) if len(folds) > 1 else 0.0


def holm(p: Sequence[float]) -> list[float]:
    order = np.argsort(p)
    adjusted = np.empty(len(p))
    adjusted[order] = np.maximum.accumulate(np.take(p, order) * np.arange(len(p), 0, -1))
    return [min(1.0, each) for each in adjusted.tolist()]


def pareto_front(points: Array) -> list[int]:
    """The rows of [n, objectives] that no other beats, best in the first objective first."""
    front: list[int] = []
    for row in np.lexsort(-points.T[::-1]).tolist():
        if not (points[front] >= points[row]).all(1).any():
            front.append(row)
    return front


def front_of(leaderboard: Leaderboard) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The scores that a run's Pareto front is drawn over, and the ids of those on it."""
    scored = leaderboard.leaders[0].fits[0].scores
    objectives = tuple(name for name in leaderboard.run.spec.aims if name in scored)
    ranking = [result for result in leaderboard.ranked() if result.ranks]
    points = np.array([[sign_of(n) * s.scores(n).mean() for n in objectives] for s in ranking])
    return objectives, tuple(ranking[row].proposal.id for row in pareto_front(points))


class Comparator:
    """Compares a run's complete configurations, fold by fold, or else group by group."""

    def __init__(self, leaderboard: Leaderboard, folds: Sequence[Array], groups: Array) -> None:
        self.leaderboard, self.run = leaderboard, leaderboard.run
        self.complete = [s for s in leaderboard.ranked() if s.status == "complete"]
        self.overlap = fold_overlap(folds, len(groups))
        self.group_of = np.unique(groups[folds[0]], return_inverse=True)[1]

    def variants(self) -> tuple[Comparison, ...]:
        """Each variant's best of its first N trials, where N is the fewest that any variant had.

        A grid's points all count, and its named rows take the place of variants. A configuration
        that was chosen beforehand is no trial.
        """
        tries: defaultdict[str, list[TrialResult]] = defaultdict(list)
        for result in sorted(self.leaderboard.all.values(), key=lambda s: s.proposal.number):
            chosen_before = result.proposal.role in ("finalist", "named", "inherited")
            if result.status != "running" and not chosen_before:
                tries[result.name].append(result)
        rivals = [len(own) for own in tries.values() if own[0].config.kind.competes]
        budget = None if self.run.spec.sampler == "grid" else min(rivals, default=1)
        bests = {}
        for own in (own[:budget] for own in tries.values()):
            if complete := [s for s in own if s.status == "complete"]:
                bests[max(complete, key=lambda s: s.objective).proposal.id] = len(own)
        chosen = [s for s in self.complete if s.proposal.id in bests]
        if not (chosen and chosen[0].ranks):
            return ()
        first, *others = (self._compare(s, chosen[0], bests[s.proposal.id]) for s in chosen)
        adjusted = holm([other.p or 0.0 for other in others])
        others = [o.model_copy(update={"p": p}) for o, p in zip(others, adjusted, strict=True)]
        return first, *others

    def paper(self) -> Comparison | None:
        winner = self.leaderboard.leaders[0]
        if winner.config.model == "ridge":  # It comes from no paper.
            return None
        paper = self.run.space(winner.proposal.search, winner.proposal.row).paper(
            winner.config.settings()
        )
        for result in self.complete:
            if result.config == paper:
                return self._compare(result, winner, 1)
        return None

    def images_worth(self, corrected: float) -> ImagesWorth | None:
        """The winner, taken at its `corrected` score, against the clinical variables alone."""
        alone = next((s for s in self.complete if s.config.model == INPUTS_ONLY), None)
        if alone is None:
            return None
        raw = self._compare(self.leaderboard.leaders[0], alone, 1)
        assert raw.interval is not None
        luck = raw.score - corrected
        most = GOALS[self.run.spec.metric].ceiling
        ends = [min(max(end - part, -most), most) for end in raw.interval for part in (0, luck)]
        return ImagesWorth(
            without=raw.score - raw.difference,
            difference=raw.difference - luck,
            interval=(min(ends), max(ends)),
            shown=all(sign_of(self.run.spec.metric) * end > 0 for end in ends),
        )

    def tied(self) -> tuple[str, ...]:
        winner, *others = (result for result in self.complete if result.ranks)
        top = self._samples(winner, "objective")
        return tuple(
            other.proposal.id
            for other in others
            if paired_test(self._samples(other, "objective") - top, self.overlap).p >= LEVEL
        )

    def _compare(self, result: TrialResult, against: TrialResult, tried: int) -> Comparison:
        differences = self._samples(result, "metric") - self._samples(against, "metric")
        ceiling = GOALS[self.run.spec.metric].ceiling
        test = None if result is against else paired_test(differences, self.overlap, ceiling)
        return Comparison(
            id=result.proposal.id,
            variant=result.name,
            reference=not result.config.kind.competes,
            tried=tried,
            score=float(result.scores(self.run.spec.metric).mean()),
            difference=float(differences.mean()),
            interval=test.interval if test else None,
            p=test.p if test else None,
        )

    def _samples(self, result: TrialResult, kind: str) -> Array:
        """Its fold scores, or for a lone fold a jackknife pseudo-value for each group."""
        epoch, metric = result.epoch, self.run.spec.metric
        scores = result.objectives(epoch) if kind == "objective" else result.scores(metric)
        if len(scores) > 1:
            return scores
        name = f"{kind}.{epoch}"
        influence = Ledger(self.run.store).arrays(result.keys[0], name.__eq__)[name]
        sums = np.bincount(self.group_of, influence)
        return np.asarray(scores[0] + len(sums) * (sums - sums.mean()))
