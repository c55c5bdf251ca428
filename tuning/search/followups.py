"""What follows a search, on the settings that it found best: finalists, and reference rows."""

from itertools import cycle

from cbmtune.cbm.config import Config, complete
from cbmtune.cbm.registry import Settings
from cbmtune.tuning.state.leaderboard import Standing, Standings
from cbmtune.tuning.state.ledger import config_id

_ENDED = 0.75
"""The share of the search that has ended before they start. Waiting for all would idle slots."""


class Sequels:
    def __init__(self, standings: Standings) -> None:
        self.standings, run = standings, standings.run
        models = {standing.config.model for standing in standings.all.values()}
        self.finalists = [] if any(s.finalist for s in standings.all.values()) else run.finalists
        self.references = [changes for changes in run.references if changes["model"] not in models]

    @property
    def left(self) -> int:
        return len(self.finalists) + len(self.references)

    def propose(self) -> list[Config]:
        """All that are left, once their time has come."""
        standings, run = self.standings, self.standings.run
        if not self.left or len(standings.open) > (1 - _ENDED) * len(standings.all):
            return []
        ranking = [s for s in standings.ranked() if s.ranks and not run.is_sequel(s.config)]
        # A finalist may have to stop at any epoch, which a concept stage cannot.
        joint = [s for s in ranking if s.config.stages == ("joint",) and not s.config.recipe.solver]
        if not joint and standings.open:
            return []
        pairs = [
            *zip(cycle((joint or ranking)[:1]), self.references),
            *zip(cycle(joint), self.finalists),
        ]
        self.finalists, self.references = [], []
        configs = (complete({**_settings(base), **changes}, run.classes) for base, changes in pairs)
        return list({config_id(config): config for config in configs}.values())


def _settings(standing: Standing) -> Settings:
    """With the rate of the stage that read the images."""
    config = standing.config
    return config.settings() | {"lr": config.rate(config.stages[0], 0)}
