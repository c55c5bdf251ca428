"""A run's progress, leaderboard and verdict as plain text."""

import shlex

from cbmtune.cbm.config import SETTINGS, VARIANT
from cbmtune.cbm.evaluation.scoring import CORRECTION_GAP, MOST_GAP
from cbmtune.datasets.words import printable
from cbmtune.tuning.outputs.text import counted, score_text, some_names, text_table
from cbmtune.tuning.state.summary import Comparison, Results, Summary

_SETTINGS_SHOWN = 8
_PAPER_COLUMNS = (
    *("accuracy", "balanced_accuracy", "macro_f1", "auroc", "aupr"),
    *(
        "concept_accuracy",
        "concept_auroc",
        "concept_aupr",
        "intervened_accuracy",
        "intervened_auroc",
    ),
)


def describe_run(results: Results, top: int = 10) -> str:
    summary, counts, metric = results.summary, results.summary.counts, results.summary.metric
    tally = ", ".join(
        f"{counts[s]} {s}" for s in ("complete", "pruned", "failed", "running") if counts[s]
    )
    when = summary.updated.astimezone().strftime("%Y-%m-%d %H:%M:%S")
    state, planned = summary.state.capitalize(), counts["planned"]
    lines = [f"{state} at {when}: {tally or 'none'} of {planned} configurations."]
    complete = [row for row in results.leaderboard if row["status"] == "complete"]
    rows = [row for row in complete if row["rank"]][:top]
    if named := [row for row in complete if row["row"]]:
        lines += ["", _paper_table(named), ""]
    if len(named) < len(complete):
        references = {row["variant"]: row for row in reversed(complete) if not row["rank"]}
        lines += ["", _leaderboard(results.leaderboard, [*rows, *references.values()], metric), ""]
    if summary.state != "running":
        lines += _comparisons(results)
    if rows:
        name = rows[0]["row"] or rows[0]["variant"]
        lines.append(
            f"The {'leader' if summary.state == 'running' else 'winner'} is {name}. "
            f"Its fold mean {metric}, {summary.raw:.3f}, is flattered by selection."
        )
        lines += _correction_notes(complete)
        if summary.tied:
            others = counted(len(summary.tied), "other configuration")
            lines.append(f"The data cannot tell it from {others}.")
    if summary.corrected is not None and summary.interval is not None:
        lines.append(f"Corrected {metric}: {_estimate(summary.corrected, summary.interval)}")
    if summary.no_score:
        lines.append(f"{summary.no_score} Do not quote the fold mean.")
    if summary.nested:
        lines.append(f"Nested {metric}: {_estimate(summary.nested.score, summary.nested.interval)}")
    lines += filter(None, [images_worth(summary)])
    lines += origin_notes(summary) + concept_notes(summary)
    if failed := next((row for row in results.leaderboard if row["cause"]), None):
        lines.append(f"Configuration {failed['id']} failed in {failed['cause']}")
    ended = summary.state in ("finished", "out of time")
    lines.append(f"The results are in {results.out}{'. Start with report.html' * ended}")
    if rows and summary.state != "running":
        lines.append(f"Next: cbm-tune train {shlex.quote(results.out)} --out model")
    return "\n".join(lines)


def origin_notes(summary: Summary) -> list[str]:
    """A sentence on the selection that an earlier run made on the same subjects, if it did."""
    note = (
        f"{summary.started_from} chose the first configurations on {summary.shared_subjects:,} of "
        f"these {summary.counts['subjects']:,} subjects. No score here is corrected for that."
    )
    return [printable(note)] if summary.shared_subjects else []


def images_worth(summary: Summary) -> str:
    """What the images add to the clinical variables, if that is known."""
    if not (worth := summary.images):
        return ""
    low, high = worth.interval
    doubt = " These data do not show that they help." * (not worth.shown)
    return (
        f"The clinical variables alone score {worth.without:.3f}. The images change that by "
        f"{worth.difference:+.3f} (95% interval {low:+.3f} to {high:+.3f}, corrected for "
        f"selection).{doubt}"
    )


def concept_notes(summary: Summary) -> list[str]:
    """Sentences about the concepts that the folds cannot score one by one."""
    notes = []
    if names := summary.pooled_concepts:
        notes.append(
            f"These sparse concepts are scored over the pooled folds: {some_names(names)}."
        )
    if names := summary.unscored_concepts:
        notes.append(
            "These concepts have too few subjects with one of their values to be scored, and the "
            f"winner is chosen without them: {some_names(names)}."
        )
    return [printable(note) for note in notes]


def _correction_notes(complete: list[dict[str, str]]) -> list[str]:
    """Why the ranks do not follow the objective, where they do not."""
    poor = [row for row in complete if float(row.get(CORRECTION_GAP) or 0) > MOST_GAP]
    if complete[0] in poor:
        return ["With every concept corrected, it answers worse than the true concepts allow."]
    if over := sum(float(row["objective"]) > float(complete[0]["objective"]) for row in poor):
        passed = counted(over, "configuration")
        return [f"It ranks above {passed} with a higher objective but poor corrected answers."]
    return []


def _estimate(value: float, interval: tuple[float, float]) -> str:
    return f"{value:.3f} (95% interval {interval[0]:.3f} to {interval[1]:.3f})"


def _comparisons(results: Results) -> list[str]:
    summary, lines = results.summary, []

    def against(each: Comparison, name: str) -> list[str]:
        low, high = each.interval or (0.0, 0.0)
        test = [f"{each.difference:+.3f} ({low:+.3f} to {high:+.3f})", f"{each.p or 0:.2g}"]
        return [name, str(each.tried), score_text(each.score), *(test if each.interval else "--")]

    if len(summary.variants) > 1:
        head = ["at equal budget", "tried", summary.metric, "against the first", "p (Holm)"]
        lines += [text_table([head, *(against(v, v.variant) for v in summary.variants)]), ""]
    if len(summary.front) > 1:
        rows = {row["id"]: row for row in results.leaderboard}
        front = [
            [str(point), id_, *(score_text(rows[id_][name]) for name in summary.objectives)]
            for point, id_ in enumerate(summary.front, 1)
            if id_ in rows
        ]
        lines += [text_table([["Pareto point", "id", *summary.objectives], *front]), ""]
    if (paper := summary.paper) and paper.p is not None:
        lines.append(
            f"With its paper's settings, the winner's variant has {summary.metric} "
            f"{paper.score:.3f} ({paper.difference:+.3f}, p = {paper.p:.2g}). Selection flatters "
            "that gap."
        )
    return lines


def _paper_table(rows: list[dict[str, str]]) -> str:
    rows = sorted(rows, key=lambda row: int(row["number"]))
    names = [name for name in _PAPER_COLUMNS if any(row[name] for row in rows)]
    body = [[row["row"], *(_spread(row, name) for name in names)] for row in rows]
    return text_table([["mean ± sd over folds", *names], *body])


def _spread(row: dict[str, str], name: str) -> str:
    return " ± ".join(map(score_text, filter(None, (row[name], row[f"{name}_sd"])))) or "-"


def _leaderboard(everyone: list[dict[str, str]], rows: list[dict[str, str]], metric: str) -> str:
    searched = [
        name
        for name in SETTINGS
        if name not in VARIANT
        and any(row[name] for row in rows)
        and any(
            len({row[name] for row in everyone if row["variant"] == shown["variant"]} - {""}) > 1
            for shown in rows
        )
        and name != "epochs"
    ]
    telling = sorted(searched, key=lambda name: -len({row[name] for row in rows} - {""}))
    names = [*(n for n in searched if n in telling[:_SETTINGS_SHOWN] or n == "finetune"), "epochs"]
    spread = " ± sd" * any(row[f"{metric}_sd"] for row in rows)
    body = [
        [
            *(row["rank"] or "ref", row["id"], row["variant"], score_text(row["objective"])),
            _spread(row, metric),
            score_text(row["concept_auroc"]),
            score_text(row.get("leakage", "")),
            *(_setting(row[name]) for name in names),
        ]
        for row in rows
    ]
    return text_table(
        [["", "id", "variant", "objective", metric + spread, "concepts", "leakage", *names], *body]
    )


def _setting(cell: str) -> str:
    try:
        return cell if cell.isdecimal() else f"{float(cell):.2g}"
    except ValueError:
        return cell or "-"
