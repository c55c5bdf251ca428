"""When to stop a hopeless configuration. `benchmarks/pruning.py` replays these rules."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cbmtune.cbm.metrics import Array


class Entrant(NamedTuple):
    score: float
    rate: float

    @classmethod
    def at(
        cls, rung: int, means: Mapping[int, float], listed: Sequence[int], rate: float
    ) -> "Entrant":
        """Its score is the best of its fold means at the rung and at listed counts before it."""
        return cls(max(means[epoch] for epoch in (rung, *listed) if epoch <= rung), rate)


@dataclass(frozen=True)
class Halving:
    """For folds that run together: at each rung, only the best fold means so far go on."""

    shares: tuple[float, ...] = (1 / 8, 3 / 8)
    """Where the rungs stand, as shares of the largest epoch count."""
    keep: float = 1 / 3
    band: float = math.inf
    """Configurations compete only with those whose learning rate is within this factor."""

    def rungs(self, epochs: int) -> tuple[int, ...]:
        places = {max(2, round(share * epochs)) for share in self.shares}
        return tuple(sorted(place for place in places if place < epochs))

    def survives(self, own: Entrant, entrants: Iterable[Entrant]) -> bool:
        """`entrants` are all who have reached this rung, this one included."""
        peers = [e.score for e in entrants if 1 / self.band < e.rate / own.rate < self.band]
        return sum(score > own.score for score in peers) < math.ceil(self.keep * len(peers))


@dataclass(frozen=True)
class Racing:
    """For folds that run apart: stop when k paired folds trail the leader by margin / √k.

    A margin keeps near misses going, and in replays cost much training for little score.
    """

    margin: float = 0.0

    def trails(self, own: Array, leader: Array) -> bool:
        return bool((leader - own).mean() > self.margin / math.sqrt(len(own)))


RACING = Racing()


def halving_for(listed: Sequence[int]) -> Halving:
    """With a single epoch count, quick learners lead early and may have overfitted by then.

    Slow ones are then kept from competing with them.
    """
    return Halving() if len(listed) > 1 else Halving(keep=1 / 4, band=2)
