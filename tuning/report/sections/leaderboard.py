"""The leaderboard, the Pareto front, and the variants side by side."""

from collections.abc import Iterator
from itertools import combinations

from cbmtune.cbm.config import VARIANT
from cbmtune.cbm.evaluation.calibration import OF_LABELS
from cbmtune.cbm.evaluation.scoring import CONCEPT_AUROC, SCORES
from cbmtune.tuning.outputs.text import counted
from cbmtune.tuning.report import plots
from cbmtune.tuning.report.blocks import (
    Block,
    Cell,
    Figure,
    Figures,
    Number,
    Section,
    Table,
    Text,
    score,
    span,
    spread,
)
from cbmtune.tuning.report.sections.history import objective_text, tip
from cbmtune.tuning.report.source import Source
from cbmtune.tuning.report.words import listing, metric_name, p_text, signed_text
from cbmtune.tuning.state.leaderboard import TrialResult
from cbmtune.tuning.state.summary import Comparison

_LIKELIEST = (
    "Accuracy and F1 take the likeliest class before calibration (of two, a threshold of 0.5), and "
    "not the threshold of the confusion table."
)


def _cells_mean(source: Source) -> str:
    if source.run.folds == 1:
        return "Scores on the validation split."
    return "Mean ± standard deviation over the folds: a spread, not an interval."


def leaderboard(source: Source) -> Section:
    return Section("leaderboard", "Leaderboard", [*_leaderboard(source), *_front(source)])


def _leaderboard(source: Source) -> Iterator[Block]:
    summary, rows = source.summary, []
    listed = [s for s in source.ranked if s.fits and not s.cause]
    searched = sorted(source.searched.values.items(), key=lambda item: -len(item[1]))
    for place, standing in enumerate(listed, 1):
        id_ = standing.proposal.id
        note = "tied" if id_ in summary.tied else ""
        if standing.status != "complete":
            done, folds = len(standing.fits), len(standing.keys)
            note = standing.status + f", {done}/{folds} folds" * (done < folds)
        elif not standing.ranks or standing is source.winner:
            note = "winner" if standing.ranks else "reference"
        row: dict[str, Cell] = {"rank": place if standing.ranks else None}
        row |= {"model": standing.name, **_scores(standing, (summary.metric, CONCEPT_AUROC))}
        row |= {"objective": score(standing.objective), "note": note, "id": id_}
        row["epochs"] = None if standing.config.kind.solver else standing.epoch
        own = standing.config.settings()
        rows.append(row | {name: own.get(name) for name, _ in searched if name not in VARIANT})
    if not rows:
        yield Text("No configuration has a score.", style="note")
        return
    yield Text(
        f"Configurations are ranked by the objective: {objective_text(source)}. These are the "
        "scores that the search chose by, so the best of them are flattered by selection."
    )
    caption = f"{_cells_mean(source)} A pruned configuration shows its score where it was stopped."
    caption += " “Tied” means that a paired test cannot tell it from the winner." * bool(
        summary.tied
    )
    caption += f" {_LIKELIEST}" * (summary.metric in OF_LABELS)
    yield Table("leaderboard", caption, rows, 10, 0 if source.winner else None, flattered=True)


def _scores(standing: TrialResult, names: tuple[str, ...]) -> dict[str, Cell]:
    known = standing.fits[0].scores
    return {metric_name(n): spread(standing.scores(n)) if n in known else None for n in names}


def _front(source: Source) -> Iterator[Block]:
    names, everyone = source.summary.objectives, [s for s in source.ranked if s.ranks]
    front = [source.leaderboard.all[id_] for id_ in source.summary.front]
    if len(names) < 2 or not front:
        return

    def values(own: list[TrialResult], name: str) -> list[float]:
        return [float(standing.scores(name).mean()) for standing in own]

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
        {"point": point, "id": s.proposal.id, "model": s.name, **_scores(s, names)}
        for point, s in enumerate(front, 1)
    ]
    yield Table("pareto-front", _cells_mean(source), rows, flattered=True)
    yield Text("To choose a point:", f"{source.command('best')} --point 1")


def variants(source: Source) -> Section:
    return Section("variants", "Variants", [*_comparisons(source), *_all_metrics(source)])


def _comparisons(source: Source) -> Iterator[Block]:
    summary, name = source.summary, metric_name(source.summary.metric)
    if len(summary.variants) > 1:
        which = "Each variant's best"
        if source.run.spec.sampler != "grid":
            tries = counted(summary.variants[0].tried, "configuration")
            which += f" among its first {tries}, which may leave out the winner,"
        yield Text(
            f"{which} is compared with the first row, on the same subjects. Best means highest in "
            f"the objective ({objective_text(source)}), so another row may lead in {name} alone. "
            "Where a 95% interval crosses zero, these data cannot tell the two apart."
        )
        labels = [_label(each) for each in summary.variants]
        data = []
        for label, each in zip(labels, summary.variants, strict=True):
            colour, tips = plots.GREY if each.reference else plots.BLUE, [each.id]
            data.append(plots.dots([each.difference], [label], "", colour, tips, size=10))
            if each.interval:
                data[-1]["error_x"] = plots.whiskers([each.difference], [each.interval], colour)
        layout = {"xaxis": plots.axis(f"Difference in {name}")}
        layout |= {"yaxis": plots.rows_axis()}
        yield Figures([Figure("", data, layout | plots.rule(0), 80 + 30 * len(data))])
        rows: list[dict[str, Cell]] = [
            {
                "variant": label,
                "id": each.id,
                "tries": each.tried,
                "objective": score(source.leaderboard.all[each.id].objective),
                name: score(each.score),
                **_test(each),
            }
            for label, each in zip(labels, summary.variants, strict=True)
        ]
        test = "that allows for overlapping folds" if source.run.folds > 1 else "over the groups"
        caption = f"A paired t-test {test}, with p after Holm's correction."
        yield Table("variants", caption, rows, shown=30, flattered=True)
    if (paper := summary.paper) and paper.id == summary.best_id:
        yield Text("The winner has its paper's settings: the search found none better.")
    elif paper:
        test = f" (95% interval {span(*paper.interval).text})" if paper.interval else ""
        yield Text(
            f"At its paper's settings, {paper.variant} scored {paper.score:.3f}, a difference of "
            f"{signed_text(paper.difference)} from the winner{test}. Part of any gap is selection."
        )


def _label(each: Comparison) -> str:
    return each.variant + " (reference)" * each.reference


def _test(each: Comparison) -> dict[str, Cell]:
    if each.p is None or each.interval is None:
        return {}
    return {
        "difference": Number(signed_text(each.difference), {"": each.difference}),
        "95% interval": span(*each.interval),
        "p": Number(p_text(each.p), {"": each.p}),
    }


def _all_metrics(source: Source) -> Iterator[Block]:
    best: dict[str, TrialResult] = {}
    for standing in source.ranked:
        if standing.status == "complete":
            best.setdefault(standing.name, standing)
    if not best:
        yield Text("No configuration is complete.", style="note")
        return
    order = [name for name in source.run.spec.rows if name in best] or list(best)
    what = "row" if source.run.spec.rows else "variant"
    marked = order.index(source.winner.name) if source.winner else None
    corrected = tuple(name for name in SCORES if name.startswith("interven"))
    for table, names, caption in (
        (
            "metrics",
            tuple(name for name in SCORES if name not in corrected),
            f"Every metric of each {what}'s best configuration, however many it tried. "
            + _LIKELIEST,
        ),
        ("intervened-metrics", corrected, "The same with their concepts corrected."),
    ):
        rows = [dict[str, Cell](model=name) | _scores(best[name], names) for name in order]
        made = Table(table, f"{caption} {_cells_mean(source)}", rows, 30, marked, flattered=True)
        if len(made.columns) > 1:
            yield made
