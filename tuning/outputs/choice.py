"""Choosing a complete configuration from a run's ledger, as the settings that `train` takes."""

from cbmtune.cluster.errors import UserError, nearest
from cbmtune.tuning.state.leaderboard import Leaderboard, TrialResult, read_leaderboard
from cbmtune.tuning.state.run import Run
from cbmtune.tuning.state.summary import Best


def as_best(run: Run, result: TrialResult) -> Best:
    return Best(
        run=run.spec.out,
        id=result.proposal.id,
        data=run.spec.data,
        fingerprint=run.fingerprint,
        seed=run.spec.seed,
        shift=run.spec.shift.model_dump(exclude_defaults=True),
        settings=result.settings,
    )


def choose(
    run: Run, id: str | None = None, variant: str | None = None, point: int | None = None
) -> Best:
    """The winner, or the configuration that one of the arguments names as it does for `best`."""
    if sum(choice is not None for choice in (id, variant, point)) > 1:
        raise UserError("Choose by only one of id, variant and point.")
    leaderboard = read_leaderboard(run, only=id)
    if id is not None:
        return as_best(run, _by_id(leaderboard, id))
    if variant is not None:
        return as_best(run, _by_variant(leaderboard, variant))
    if not leaderboard.leaders:
        raise UserError(f"No concept model of {run.spec.out} is complete. See `cbm-tune status`.")
    return as_best(run, leaderboard.leaders[0] if point is None else _by_point(leaderboard, point))


def _by_id(leaderboard: Leaderboard, start: str) -> TrialResult:
    """The leaderboard holds only the configurations whose id has this start."""
    if len(leaderboard.all) != 1:
        raise UserError(
            f"{len(leaderboard.all)} configurations of {leaderboard.run.spec.out} have an id that "
            f"starts with '{start}'. Give one from `cbm-tune status`."
        )
    [result] = leaderboard.all.values()
    if result.status != "complete":
        raise UserError(f"Configuration {start} is {result.status}. Give a complete one.")
    return result


def _by_variant(leaderboard: Leaderboard, variant: str) -> TrialResult:
    named = {
        name: result
        for result in reversed(leaderboard.ranked())
        for name in (result.config.model, result.config.variant, result.proposal.row)
        if name and result.status == "complete"
    }
    if variant not in named:
        out = leaderboard.run.spec.out
        raise UserError(f"{out} has no complete variant '{variant}'. {nearest(variant, named)}")
    return named[variant]


def _by_point(leaderboard: Leaderboard, point: int) -> TrialResult:
    from cbmtune.tuning.outputs.comparisons import front_of  # It imports SciPy, which is slow.

    _, front = front_of(leaderboard)
    if not 1 <= point <= len(front):
        raise UserError(f"The front has no point {point}. Give one from 1 to {len(front)}.")
    return leaderboard.all[front[point - 1]]
