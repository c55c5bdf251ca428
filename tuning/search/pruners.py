"""When to stop a hopeless configuration. `benchmarks/pruning.py` replays these rules."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cbmtune.cbm.evaluation.metrics import Array


def score_at(rung: int, means: Mapping[int, float], listed: Sequence[int]) -> float:
    """The best of a configuration's fold means at the rung and at listed counts before it."""
    return max(means[epoch] for epoch in (rung, *listed) if epoch <= rung)


@dataclass(frozen=True)
class Halving:
    """For folds that run together: at each rung, only the best fold means so far go on."""

    shares: tuple[float, ...] = (1 / 8, 3 / 8)
    """Where the rungs stand, as shares of the largest epoch count."""
    keep: float = 1 / 3

    def rungs(self, listed: Sequence[int]) -> tuple[int, ...]:
        """A single epoch count has none: quick learners lead early, and have overfitted by then."""
        places = {max(2, round(share * listed[-1])) for share in self.shares if len(listed) > 1}
        return tuple(sorted(place for place in places if place < listed[-1]))

    def survives(self, own: float, scores: Sequence[float]) -> bool:
        """`scores` are of all who have reached this rung, this one included."""
        return sum(score > own for score in scores) < math.ceil(self.keep * len(scores))


@dataclass(frozen=True)
class Racing:
    """For folds that run apart: stop when k paired folds trail the leader by margin / √k.

    A margin keeps near misses going, and in replays cost much training for little score.
    """

    margin: float = 0.0

    def trails(self, own: Array, leader: Array) -> bool:
        return bool((leader - own).mean() > self.margin / math.sqrt(len(own)))


HALVING, RACING = Halving(), Racing()
