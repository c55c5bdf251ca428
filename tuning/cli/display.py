"""A model's answers and scores as plain text."""

from typing import TYPE_CHECKING

from cbmtune.tuning.text import score_text, text_table

if TYPE_CHECKING:
    from cbmtune.tuning.curves import Curves
    from cbmtune.tuning.evaluating import Evaluation
    from cbmtune.tuning.predicting import Answer


def describe_answer(answer: "Answer") -> str:
    likeliest = sorted(answer.probabilities.items(), key=lambda item: -item[1])[:5]
    findings = [
        [
            name,
            found.value if isinstance(found.value, str) else f"{found.value:.4g}",
            "set by you" if found.corrected else score_text(found.probability),
            f"{found.weight:.2f}",
        ]
        for name, found in answer.concepts.items()
    ]
    classes = text_table(
        [["class", "probability"], *([name, score_text(p)] for name, p in likeliest)]
    )
    parts = [f"Prediction: {answer.label}", classes]
    if findings:
        parts.append(text_table([["concept", "value", "probability", "weight"], *findings]))
    if answer.check_first:
        parts.append(f"Check first: {answer.check_first}")
    return "\n\n".join(parts)


def describe_curves(curves: "Curves") -> str:
    orders = curves.orders
    rows = [
        [str(count), *(score_text(c.scores[at]) for c in orders.values())]
        for at, count in enumerate(curves.steps)
    ]
    areas = ["area", *(score_text(curve.area) for curve in orders.values())]
    last = orders["combined"]
    counts = [
        [name, *(f"{kind[name][-1]:g}" for kind in (last.corrected, last.spoiled, last.unchanged))]
        for name in last.corrected
    ]
    return "\n\n".join(
        [
            f"{curves.metric} by the number of concepts corrected, in each order:",
            text_table([["concepts", *orders], *rows, areas]),
            "Predictions with every concept corrected:",
            text_table([["class", "corrected", "spoiled", "unchanged"], *counts]),
        ]
    )


def describe_evaluation(evaluation: "Evaluation") -> str:
    rows = [
        [name, score_text(score.value), " to ".join(map(score_text, score.interval))]
        for name, score in evaluation.scores.items()
    ]
    lines = [f"{evaluation.subjects} subjects of the split '{evaluation.split}'.", ""]
    lines.append(text_table([["metric", "score", "95% interval"], *rows]))
    if evaluation.impurity is not None:
        lines.append(f"\nOracle impurity score: {evaluation.impurity:.3f} (0 is best)")
    if evaluation.seen:
        lines.append(
            f"\nThe model was trained on images of {evaluation.seen} of these subjects, "
            "so these scores are too good."
        )
    return "\n".join(lines)
