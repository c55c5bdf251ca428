"""Which settings a run has searched, and over what values."""

from collections import defaultdict

from cbmtune.cbm.config import SETTINGS
from cbmtune.cbm.registry import Value
from cbmtune.tuning.spec.space import Choice, Dimension, Range
from cbmtune.tuning.state.leaderboard import Leaderboard


class Searched:
    """A setting counts for a configuration where the run's spaces left a choice.

    `values` holds those choices by setting and then by configuration. `dimensions` covers them.
    """

    def __init__(self, leaderboard: Leaderboard) -> None:
        values: defaultdict[str, dict[str, Value]] = defaultdict(dict)
        found: defaultdict[str, dict[Dimension, None]] = defaultdict(dict)
        searches = sorted(leaderboard.run.searches)
        for id_, result in leaderboard.all.items():
            if result.proposal.is_followup:  # Its settings were inherited.
                continue
            settings = result.config.settings()
            spaces = [leaderboard.run.space(search, result.proposal.row) for search in searches]
            for name, value in settings.items():
                own = (space.dimension(name, settings) for space in spaces)
                dimension = _covering(list(dict.fromkeys(own)))
                if value in dimension and (isinstance(dimension, Range) or dimension.values[1:]):
                    values[name][id_] = value
                    found[name][dimension] = None
        self.values = {name: values[name] for name in SETTINGS if name in values}
        self.dimensions = {name: _covering(list(found[name])) for name in self.values}


def _covering(dimensions: list[Dimension]) -> Dimension:
    ranges = [each for each in dimensions if isinstance(each, Range)]
    listed = [value for each in dimensions if isinstance(each, Choice) for value in each.values]
    if not ranges:
        return Choice(tuple(dict.fromkeys(listed)))
    ends = [end for each in ranges for end in (each.low, each.high)]
    ends += [value for value in listed if not isinstance(value, str)]
    return Range(min(ends), max(ends), all(each.log for each in ranges) and min(ends) > 0)
