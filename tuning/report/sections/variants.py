"""The variants side by side: paired comparisons, and every metric of each."""

from collections.abc import Iterator

from cbmtune.cbm.evaluation.scoring import SCORES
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
)
from cbmtune.tuning.report.sections.history import objective_text
from cbmtune.tuning.report.sections.leaderboard import LIKELIEST, cells_mean, score_cells
from cbmtune.tuning.report.source import Source
from cbmtune.tuning.report.words import metric_name, p_text, signed_text
from cbmtune.tuning.state.leaderboard import TrialResult
from cbmtune.tuning.state.summary import Comparison


def section(source: Source) -> Section:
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
    for result in source.ranked:
        if result.status == "complete":
            best.setdefault(result.name, result)
    if not best:
        yield Text("No configuration is complete.", style="note")
        return
    order = list({name: None for name in (*source.run.spec.rows, *best) if name in best})
    what = "row" if source.run.spec.rows else "variant"
    marked = order.index(source.winner.name) if source.winner else None
    corrected = tuple(name for name in SCORES if name.startswith("interven"))
    for table, names, caption in (
        (
            "metrics",
            tuple(name for name in SCORES if name not in corrected),
            f"Every metric of each {what}'s best configuration, however many it tried. "
            + LIKELIEST,
        ),
        ("intervened-metrics", corrected, "The same with their concepts corrected."),
    ):
        rows = [dict[str, Cell](model=name) | score_cells(best[name], names) for name in order]
        made = Table(table, f"{caption} {cells_mean(source)}", rows, 30, marked, flattered=True)
        if len(made.columns) > 1:
            yield made
