"""Results as plain text, which reads the same on a terminal and in a job's log."""

import math
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING

from cbmtune.cbm.config import SETTINGS, VARIANT
from cbmtune.tuning.summary import Results

if TYPE_CHECKING:
    from cbmtune.tuning.curves import Curves
    from cbmtune.tuning.evaluating import Evaluation
    from cbmtune.tuning.predicting import Answer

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
    if any(row["row"] for row in complete):
        lines += ["", _paper_table(complete), ""]
    elif complete:
        references = {row["variant"]: row for row in reversed(complete) if not row["rank"]}
        lines += ["", _leaderboard(results.leaderboard, [*rows, *references.values()], metric), ""]
    if rows:
        name = rows[0]["row"] or rows[0]["variant"]
        lines.append(
            f"The winner is {name}. Its fold mean {metric}, {summary.raw:.3f}, "
            "is flattered by selection."
        )
    if summary.corrected is not None and summary.interval is not None:
        low, high = summary.interval
        lines.append(
            f"Corrected {metric}: {summary.corrected:.3f} (95% interval {low:.3f} to {high:.3f})"
        )
    if failed := next((row for row in results.leaderboard if row["cause"]), None):
        lines.append(f"Configuration {failed['id']} failed in {failed['cause']}")
    lines.append(f"The results are in {results.out}")
    if rows:
        lines.append(f"Next: cbm-tune train {shlex.quote(results.out)} --out model")
    return "\n".join(lines)


def _paper_table(rows: list[dict[str, str]]) -> str:
    rows = sorted(rows, key=lambda row: int(row["number"]))
    names = [name for name in _PAPER_COLUMNS if any(row[name] for row in rows)]
    body = [[row["row"], *(_spread(row, name) for name in names)] for row in rows]
    return _table([["mean ± sd over folds", *names], *body])


def _spread(row: dict[str, str], name: str) -> str:
    return f"{_score(row[name])} ± {_score(row[f'{name}_sd'])}" if row[name] else "-"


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
    names = [*searched[:_SETTINGS_SHOWN], "epochs"]
    body = [
        [
            *(row["rank"] or "ref", row["id"], row["variant"], _score(row["objective"])),
            _spread(row, metric),
            _score(row["concept_auroc"]),
            *(_setting(row[name]) for name in names),
        ]
        for row in rows
    ]
    return _table([["", "id", "variant", "objective", f"{metric} ± sd", "concepts", *names], *body])


def describe_answer(answer: "Answer") -> str:
    likeliest = sorted(answer.probabilities.items(), key=lambda item: -item[1])[:5]
    findings = [
        [
            name,
            found.value if isinstance(found.value, str) else f"{found.value:.4g}",
            "set by you" if found.corrected else _score(found.probability),
            f"{found.weight:.2f}",
        ]
        for name, found in answer.concepts.items()
    ]
    classes = _table([["class", "probability"], *([name, _score(p)] for name, p in likeliest)])
    parts = [f"Prediction: {answer.label}", classes]
    if findings:
        parts.append(_table([["concept", "value", "probability", "weight"], *findings]))
    if answer.check_first:
        parts.append(f"Check first: {answer.check_first}")
    return "\n\n".join(parts)


def describe_curves(curves: "Curves") -> str:
    orders = curves.orders
    rows = [
        [str(count), *(_score(c.scores[at]) for c in orders.values())]
        for at, count in enumerate(curves.steps)
    ]
    areas = ["area", *(_score(curve.area) for curve in orders.values())]
    last = orders["combined"]
    counts = [
        [name, *(f"{kind[name][-1]:g}" for kind in (last.corrected, last.spoiled, last.unchanged))]
        for name in last.corrected
    ]
    return "\n\n".join(
        [
            f"{curves.metric} by the number of concepts corrected, in each order:",
            _table([["concepts", *orders], *rows, areas]),
            "Predictions with every concept corrected:",
            _table([["class", "corrected", "spoiled", "unchanged"], *counts]),
        ]
    )


def describe_evaluation(evaluation: "Evaluation") -> str:
    rows = [
        [name, _score(score.value), " to ".join(map(_score, score.interval))]
        for name, score in evaluation.scores.items()
    ]
    lines = [f"{evaluation.subjects} subjects of the split '{evaluation.split}'.", ""]
    lines.append(_table([["metric", "score", "95% interval"], *rows]))
    if evaluation.impurity is not None:
        lines.append(f"\nOracle impurity score: {evaluation.impurity:.3f} (0 is best)")
    if evaluation.seen:
        lines.append(
            f"\nThe model was trained on images of {evaluation.seen} of these subjects, "
            "so these scores are too good."
        )
    return "\n".join(lines)


def _score(value: str | float | None) -> str:
    if value is None or value == "":
        return "-"
    return "undefined" if math.isnan(float(value)) else f"{float(value):.3f}"


def _setting(cell: str) -> str:
    try:
        return cell if cell.isdecimal() else f"{float(cell):.2g}"
    except ValueError:
        return cell or "-"


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
