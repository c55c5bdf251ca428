"""The compute that was spent and saved."""

from collections import defaultdict
from collections.abc import Iterator

from cbmtune.tuning.outputs.text import counted
from cbmtune.tuning.report.blocks import Block, Cell, Number, Section, Table, Text, share
from cbmtune.tuning.report.source import Source
from cbmtune.tuning.report.words import duration
from cbmtune.tuning.state.leaderboard import Leaderboard


def epochs_spent(leaderboard: Leaderboard) -> dict[str, int]:
    """Where the epochs went that each scored configuration would take if it were trained alone."""
    epochs: defaultdict[str, int] = defaultdict(int)
    stages: dict[str, int] = {}
    for result in leaderboard.all.values():
        if result.status in ("complete", "pruned") and not result.config.kind.solver:
            run = sum(len(fit.losses) for fit in result.fits)
            epochs["trained"] += run
            epochs["pruning"] += len(result.keys) * result.listed[-1] - run
            for key in result.concept_keys:
                own, ran = result.config.concept_epochs, key in leaderboard.fits
                epochs["sharing" if ran else "pruning"] += own
                stages[key] = len(leaderboard.fits[key].losses) if ran else 0
    shared = sum(stages.values())
    return {
        "trained": epochs["trained"] + shared,
        "saved by pruning": epochs["pruning"],
        "saved by sharing concept stages": max(0, epochs["sharing"] - shared),
    }


def section(source: Source) -> Section:
    return Section("compute", "Compute spent and saved", list(_compute(source)))


def _compute(source: Source) -> Iterator[Block]:
    fits, wall = source.leaderboard.fits.values(), source.summary.seconds
    yield Text(
        (f"The run has taken {duration(wall)}. " if wall else "")
        + f"Its {counted(len(fits), 'fit')} trained for {duration(sum(f.seconds for f in fits))}, "
        "summed over the workers. A fit is one stage of one configuration on one fold."
    )
    epochs = epochs_spent(source.leaderboard)
    if total := sum(epochs.values()):
        rows: list[dict[str, Cell]] = [
            {
                "work": name,
                "epochs": Number(f"{count:,}", {"": count}),
                "share": share(count / total, bar=True),
            }
            for name, count in epochs.items()
        ]
        caption = (
            "Against training each scored configuration alone, on every fold, to its largest "
            "epoch count. Epochs differ in cost, so these shares are not shares of time."
        )
        yield Table("compute", caption, rows)
