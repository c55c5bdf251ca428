"""Results as plain text, which reads the same on a terminal and in a job's log."""

import math
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING

from cbmtune.cbm.config import SETTINGS, VARIANT
from cbmtune.tuning.summary import Results

if TYPE_CHECKING:
    from cbmtune.tuning.predicting import Answer, Evaluation

_SETTINGS_SHOWN = 8


def describe_run(results: Results, top: int = 10) -> str:
    summary, counts, metric = results.summary, results.summary.counts, results.summary.metric
    tally = ", ".join(
        f"{counts[s]} {s}" for s in ("complete", "pruned", "failed", "running") if counts[s]
    )
    when = summary.updated.astimezone().strftime("%Y-%m-%d %H:%M:%S")
    state, planned = summary.state.capitalize(), counts["planned"]
    lines = [f"{state} at {when}: {tally or 'none'} of {planned} configurations."]
    if rows := [row for row in results.leaderboard if row["rank"]][:top]:
        lines += ["", _leaderboard(results.leaderboard, rows, metric), ""]
        lines.append(
            f"The winner's fold mean {metric} is {summary.raw:.3f}, flattered by selection."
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
            *(row["rank"], row["id"], row["variant"], _score(row["objective"])),
            f"{_score(row[metric])} ± {_score(row[f'{metric}_sd'])}",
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
        ]
        for name, found in answer.concepts.items()
    ]
    classes = _table([["class", "probability"], *([name, _score(p)] for name, p in likeliest)])
    concepts = _table([["concept", "value", "probability"], *findings])
    return f"Prediction: {answer.label}\n\n{classes}\n\n{concepts}"


def describe_evaluation(evaluation: "Evaluation") -> str:
    rows = [
        [name, _score(score.value), " to ".join(map(_score, score.interval))]
        for name, score in evaluation.scores.items()
    ]
    lines = [f"{evaluation.subjects} subjects of the split '{evaluation.split}'.", ""]
    lines.append(_table([["metric", "score", "95% interval"], *rows]))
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
