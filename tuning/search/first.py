"""The configurations that go before a sampler's: the closed form, the user's, and earlier bests."""

from collections.abc import Iterator
from itertools import islice

from cbmtune.cbm.config import Config, choose, paper_value
from cbmtune.cbm.registry import Settings
from cbmtune.cluster.errors import UserError
from cbmtune.tuning.spec.space import Space
from cbmtune.tuning.state.leaderboard import LEADERS, Leaderboard
from cbmtune.tuning.state.ledger import Proposal
from cbmtune.tuning.state.searches import Origin


def filled_in(given: Settings, space: Space) -> Config:
    """These settings, and for each other the value of the space that is nearest its paper's."""
    return choose(
        lambda name, earlier: given.get(
            name, space.dimension(name, earlier).nearest(paper_value(name, earlier, space.classes))
        )
    )


def named(given: Settings, space: Space) -> Config:
    """An item of `first`."""
    config = filled_in(given, space)
    values = config.model_dump(by_alias=True)
    for name in given:
        if name not in config.settings():
            fixed = (
                f"has {name} {values[name]}" if name in config.kind.fixed else "does not read it"
            )
            raise UserError(
                f"`first` sets {name} for {config.variant}, which {fixed}. Leave it out, or name "
                "the model and the settings that it goes with."
            )
    return config


def inherited(origin: Origin | None, space: Space) -> Iterator[Config]:
    """The earlier run's best, as far as the user's space allows."""
    for settings in origin.best if origin else ():
        within = {
            name: space.dimensions[name].nearest(value) if name in space.given else value
            for name, value in settings.items()
        }
        if within["model"] == settings["model"]:
            yield filled_in(within, space)


def first_proposals(leaderboard: Leaderboard) -> Iterator[Proposal]:
    run = leaderboard.run
    space = run.space(run.search, "")
    if closed_form := space.split()[0]:
        for point in closed_form.points():
            yield leaderboard.proposal(Config.model_validate(point), "closed-form")
    for given in run.spec.first:
        proposal = leaderboard.proposal(named(given, space), "named")
        own = "epochs" in given and space.listed("epochs") != (given["epochs"],)
        yield proposal.model_copy(update={"epochs": (proposal.config.epochs,)} if own else {})
    for config in inherited(run.origin, space):
        yield leaderboard.proposal(config, "inherited")
    # A sampler would seldom draw these again, when all that has changed is the epoch counts.
    ranked = leaderboard.ranked()
    begun = any(result.proposal.search >= run.search for result in ranked)
    earlier = (result for result in ranked if result.ranks)
    for result in islice(earlier, 0 if begun or run.spec.sampler == "grid" else LEADERS):
        if (config := space.with_its_epochs(result.config)) in space:
            yield leaderboard.proposal(config, "inherited")
