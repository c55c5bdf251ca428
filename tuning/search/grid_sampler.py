"""A grid: exactly the points of the space, or of each of a table's rows."""

from collections.abc import Mapping
from itertools import islice

from cbmtune.cbm.config import Config
from cbmtune.cluster.errors import UserError
from cbmtune.tuning.spec.space import Range, Space
from cbmtune.tuning.state.leaderboard import Leaderboard, TrialResult
from cbmtune.tuning.state.ledger import Proposal

LARGEST_GRID = 10_000


def grid_points(space: Space) -> list[Config]:
    points = list(islice(space.points(), LARGEST_GRID + 1))
    if len(points) > LARGEST_GRID:
        raise UserError(f"The grid has over {LARGEST_GRID} points. Thin it, or use sampler=tpe.")
    read = set().union(*points)
    for name, dimension in space.dimensions.items():
        if name in read and isinstance(dimension, Range):
            raise UserError(f"space.{name} is a range, and a grid needs a list. Give its values.")
    return [Config.model_validate(point) for point in points]


def named_points(spaces: Mapping[str, Space]) -> dict[str, Proposal]:
    """Every point of every row, by its id."""
    points: dict[str, Proposal] = {}
    for row, space in spaces.items():
        for config in grid_points(space):
            proposal = Proposal(config=config, row=row)
            earlier = points.setdefault(proposal.id, proposal).row
            if earlier != row:
                raise UserError(
                    f"The rows '{earlier}' and '{row}' are one configuration, apart from any "
                    "epochs. Drop one, or the setting in `space` that overrides their difference."
                )
    return points


class GridSampler:
    def __init__(self, leaderboard: Leaderboard) -> None:
        points = named_points(leaderboard.run.spaces).values()
        self._waiting = [leaderboard.proposal(each.config, row=each.row) for each in points]

    @property
    def left(self) -> int:
        return len(self._waiting)

    def propose(self) -> list[Proposal]:
        """All points at once, so that the planner can stack those that are alike."""
        points, self._waiting = self._waiting, []
        return points

    def stop_sampling(self) -> None:
        """A grid leaves nothing out."""

    def tell(self, result: TrialResult) -> None:
        """A grid learns nothing from results."""
