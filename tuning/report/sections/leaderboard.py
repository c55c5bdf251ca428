"""The leaderboard and the Pareto front."""

from collections.abc import Iterator
from itertools import combinations

from cbmtune.cbm.config import VARIANT
from cbmtune.cbm.evaluation.calibration import OF_LABELS
from cbmtune.cbm.evaluation.scoring import CONCEPT_AUROC, LEAKAGE
from cbmtune.tuning.report import plots
from cbmtune.tuning.report.blocks import (
    Block,
    Cell,
    Figure,
    Figures,
    Section,
    Table,
    Text,
    score,
    spread,
)
from cbmtune.tuning.report.sections.history import objective_text, rule_text, tip
from cbmtune.tuning.report.source import Source
from cbmtune.tuning.report.words import listing, metric_name
from cbmtune.tuning.state.leaderboard import TrialResult

LIKELIEST = (
    "Accuracy and F1 take the likeliest class before calibration (of two, a threshold of 0.5), and "
    "not the threshold of the confusion table."
)


def cells_mean(source: Source) -> str:
    if source.run.folds == 1:
        return "Scores on the validation split."
    return "Mean ± standard deviation over the folds: a spread, not an interval."


def section(source: Source) -> Section:
    return Section("leaderboard", "Leaderboard", [*_leaderboard(source), *_front(source)])


def _leaderboard(source: Source) -> Iterator[Block]:
    summary, rows = source.summary, []
    listed = [s for s in source.ranked if s.fits and not s.cause]
    searched = sorted(source.searched.values.items(), key=lambda item: -len(item[1]))
    for place, result in enumerate(listed, 1):
        id_ = result.proposal.id
        note = "tied" if id_ in summary.tied else ""
        if result.status != "complete":
            done, folds = len(result.fits), len(result.keys)
            note = result.status + f", {done}/{folds} folds" * (done < folds)
        elif not result.ranks or result is source.winner:
            note = "winner" if result.ranks else "reference"
        elif result.fails_corrections:
            note = "poor when corrected"
        row: dict[str, Cell] = {"rank": place if result.ranks else None}
        row |= {"model": result.name, **score_cells(result, (summary.metric, CONCEPT_AUROC))}
        row |= score_cells(result, (LEAKAGE,))
        row |= {"objective": score(result.objective), "note": note, "id": id_}
        row["epochs"] = None if result.config.kind.solver else result.epoch
        own = result.config.settings()
        rows.append(row | {name: own.get(name) for name, _ in searched if name not in VARIANT})
    if not rows:
        yield Text("No configuration has a score.", style="note")
        return
    yield Text(
        f"Configurations are ranked by the objective: {objective_text(source)}. These are the "
        "scores that the search chose by, so the best of them are flattered by selection."
    )
    if source.run.checks_corrections:
        yield Text(rule_text(), style="note")
    caption = f"{cells_mean(source)} A pruned configuration shows its score where it was stopped."
    caption += " “Tied” means that a paired test cannot tell it from the winner." * bool(
        summary.tied
    )
    caption += f" {LIKELIEST}" * (summary.metric in OF_LABELS)
    yield Table("leaderboard", caption, rows, 10, 0 if source.winner else None, flattered=True)


def score_cells(result: TrialResult, names: tuple[str, ...]) -> dict[str, Cell]:
    known = result.fits[0].scores
    return {metric_name(n): spread(result.scores(n)) if n in known else None for n in names}


def _front(source: Source) -> Iterator[Block]:
    names, everyone = source.summary.objectives, [s for s in source.ranked if s.ranks]
    front = [source.leaderboard.all[id_] for id_ in source.summary.front]
    if len(names) < 2 or not front:
        return

    def values(own: list[TrialResult], name: str) -> list[float]:
        return [float(result.scores(name).mean()) for result in own]

    groups = (("others", plots.GREY, everyone, 7), ("on the front", plots.BLUE, front, 11))

    def figure(x: str, y: str) -> Figure:
        data = [
            plots.dots(values(own, x), values(own, y), "", colour, map(tip, own), size=size)
            for _, colour, own, size in groups
        ]
        axes = {"xaxis": plots.axis(metric_name(x)), "yaxis": plots.axis(metric_name(y))}
        return Figure("", data, axes, 260)

    pairs = list(combinations(names, 2))
    yield Text(
        f"The Pareto front trades off {listing(map(metric_name, names))}. No configuration beats "
        "one of its points in all of them at once."
    )
    key = [(label, colour) for label, colour, _, _ in groups]
    yield Figures([figure(*pair) for pair in pairs], "", min(3, len(pairs)), key)
    rows: list[dict[str, Cell]] = [
        {"point": point, "id": s.proposal.id, "model": s.name, **score_cells(s, names)}
        for point, s in enumerate(front, 1)
    ]
    yield Table("pareto-front", cells_mean(source), rows, flattered=True)
    yield Text("To choose a point:", f"{source.command('best')} --point 1")
