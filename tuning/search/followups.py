"""Finalists and references: configurations that follow a search, built on its best settings."""

from functools import partial
from itertools import cycle

from cbmtune.cbm.config import complete
from cbmtune.cbm.registry import Settings
from cbmtune.tuning.state.leaderboard import Leaderboard, TrialResult
from cbmtune.tuning.state.ledger import Proposal, Role

_ENDED = 0.75
"""Follow-ups start when this fraction of the search has ended. A longer wait would idle slots."""


def _is_joint(result: TrialResult) -> bool:
    return result.config.stages == ("joint",) and not result.config.kind.solver


def leads_to_finalist(result: TrialResult) -> bool:
    """A finalist may have to stop at any epoch, which a concept stage cannot."""
    searched = result.ranks and not result.proposal.is_followup
    return searched and _is_joint(result) and result.config.finetune == "none"


class FollowUps:
    def __init__(self, leaderboard: Leaderboard) -> None:
        self.leaderboard, run = leaderboard, leaderboard.run
        own = [
            result for result in leaderboard.all.values() if result.proposal.search == run.search
        ]
        models = {result.config.model for result in own}
        self.finalists = [] if any(result.finalist for result in own) else run.finalists
        self.references = [changes for changes in run.references if changes["model"] not in models]

    @property
    def left(self) -> int:
        return len(self.finalists) + len(self.references)

    def propose(self) -> list[Proposal]:
        """All the follow-ups that are left, once enough of the search has ended."""
        leaderboard = self.leaderboard
        if not self.left or len(leaderboard.open) > (1 - _ENDED) * len(leaderboard.all):
            return []
        ranking = [s for s in leaderboard.ranked() if s.ranks and not s.proposal.is_followup]
        ranking = [s for s in ranking if s.proposal.search <= leaderboard.run.search]
        joint, frozen = list(filter(_is_joint, ranking)), filter(leads_to_finalist, ranking)
        if not joint and leaderboard.open:
            return []
        proposals = [
            *map(
                partial(self._changed, "reference"), cycle((joint or ranking)[:1]), self.references
            ),
            *map(partial(self._changed, "finalist"), cycle(frozen), self.finalists),
        ]
        # A known one leaves no record, so a resume must come to the same one from the same best.
        if leaderboard.open and any(proposal.id in leaderboard.all for proposal in proposals):
            return []
        self.finalists, self.references = [], []
        return list({proposal.id: proposal for proposal in proposals}.values())

    def _changed(self, role: Role, base: TrialResult, changes: Settings) -> Proposal:
        """`base` with these changes. Its `lr` becomes that of the stage that read the images."""
        space, settings = self.leaderboard.run.spaces[""], base.config.settings()
        if not base.config.kind.solver:
            settings["lr"] = base.config.rate(base.config.stages[0], 0)
        settings["epochs"] = space.listed("epochs")[-1]
        return self.leaderboard.proposal(complete({**settings, **changes}, space.classes), role)
