"""What follows a search, on the settings that it found best: finalists, and reference rows."""

from itertools import cycle

from cbmtune.cbm.config import Config, complete
from cbmtune.cbm.registry import Settings
from cbmtune.tuning.state.leaderboard import Leaderboard, TrialResult
from cbmtune.tuning.state.ledger import config_id

_ENDED = 0.75
"""The share of the search that has ended before they start. Waiting for all would idle slots."""


class FollowUps:
    def __init__(self, leaderboard: Leaderboard) -> None:
        self.leaderboard, run = leaderboard, leaderboard.run
        models = {result.config.model for result in leaderboard.all.values()}
        self.finalists = [] if any(s.finalist for s in leaderboard.all.values()) else run.finalists
        self.references = [changes for changes in run.references if changes["model"] not in models]

    @property
    def left(self) -> int:
        return len(self.finalists) + len(self.references)

    def propose(self) -> list[Config]:
        """All that are left, once their time has come."""
        leaderboard, run = self.leaderboard, self.leaderboard.run
        if not self.left or len(leaderboard.open) > (1 - _ENDED) * len(leaderboard.all):
            return []
        ranking = [s for s in leaderboard.ranked() if s.ranks and not run.is_followup(s.config)]
        # A finalist may have to stop at any epoch, which a concept stage cannot.
        joint = [s for s in ranking if s.config.stages == ("joint",) and not s.config.recipe.solver]
        if not joint and leaderboard.open:
            return []
        pairs = [
            *zip(cycle((joint or ranking)[:1]), self.references),
            *zip(cycle(joint), self.finalists),
        ]
        self.finalists, self.references = [], []
        configs = (complete({**_settings(base), **changes}, run.classes) for base, changes in pairs)
        return list({config_id(config): config for config in configs}.values())


def _settings(result: TrialResult) -> Settings:
    """With the rate of the stage that read the images."""
    config = result.config
    return config.settings() | {"lr": config.rate(config.stages[0], 0)}
