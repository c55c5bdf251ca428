"""When to stop a hopeless configuration. `benchmarks/pruning.py` replays these rules."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from cbmtune.cbm.metrics import Array


@dataclass(frozen=True)
class Halving:
    """For folds that run together: at each rung, only the best fold means so far go on."""

    shares: tuple[float, ...] = (1 / 8, 3 / 8)
    """Where the rungs stand, as shares of the largest epoch count."""
    keep: float = 1 / 3
    earliest: int = 2

    def rungs(self, epochs: int) -> tuple[int, ...]:
        places = {max(self.earliest, round(share * epochs)) for share in self.shares}
        return tuple(sorted(place for place in places if place < epochs))

    def survives(self, score: float, peers: Sequence[float]) -> bool:
        """`peers` are the scores of all who have reached this rung, this one included."""
        return sum(peer > score for peer in peers) < math.ceil(self.keep * len(peers))


@dataclass(frozen=True)
class Racing:
    """For folds that run apart: stop when k paired folds trail the leader by margin / √k.

    A margin keeps near misses going, and in replays cost much training for little score.
    """

    margin: float = 0.0

    def trails(self, own: Array, leader: Array) -> bool:
        return bool((leader - own).mean() > self.margin / math.sqrt(len(own)))


HALVING, RACING = Halving(), Racing()
