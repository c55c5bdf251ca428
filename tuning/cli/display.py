"""A model's answers and scores as plain text."""

import math
import textwrap
from collections.abc import Mapping
from typing import TYPE_CHECKING

from cbmtune.datasets.words import printable
from cbmtune.tuning.outputs.evaluation import (
    MAPS_NOTE,
    Evaluation,
    Scores,
    caveats,
    main_scores,
    remarks,
    rule_text,
)
from cbmtune.tuning.outputs.text import score_text, text_table

if TYPE_CHECKING:
    from cbmtune.tuning.api.predict import Answer
    from cbmtune.tuning.state.summary import Curves
    from cbmtune.tuning.stats.intervals import Estimate


def describe_answer(answer: "Answer") -> str:
    """With the answer before any corrections beside the one after them."""
    both = {" before": answer.before, "": answer} if answer.before else {"": answer}
    likeliest = sorted(answer.probabilities, key=lambda name: -answer.probabilities[name])[:5]
    rows = [
        [name, *(score_text(a.probabilities[name]) for a in both.values())] for name in likeliest
    ]
    was = f" (before your corrections: {answer.before.label})" if answer.before else ""
    parts = [
        f"Prediction: {answer.label}{was}\n{_reason(answer)}",
        text_table([["class", *(f"probability{when}" for when in both)], *rows]),
    ]
    if answer.concepts:
        parts.append(_contributions(answer, both))
    parts += [own.note for own in answer.inputs.values() if own.note]
    if answer.check_first:
        parts.append(f"Check first: {answer.check_first}")
    return _paragraphs(parts)


def _contributions(answer: "Answer", both: Mapping[str, "Answer"]) -> str:
    names = sorted(answer.contributions, key=lambda name: -abs(answer.contributions[name]))
    columns = [["concept", *names, "(baseline)", "(total)"]]
    for when, own in both.items():
        shares = [*(own.contributions[name] for name in names), own.baseline or 0]
        columns.append([f"value{when}", *(_value(own, name) for name in names), "", ""])
        columns.append([f"for {own.explained}", *(f"{x:+.2f}" for x in (*shares, sum(shares)))])
    table = text_table(list(map(list, zip(*columns, strict=True))))
    return f"Reasons, in log-odds: + argues for the class, and - against it.\n{table}"


def _value(answer: "Answer", name: str) -> str:
    if name in answer.inputs:
        given = answer.inputs[name].value
        text = f"{given:g}" if isinstance(given, float) else given or "missing"
        return f"{text} (input)"
    concept = answer.concepts[name]
    value = concept.value if isinstance(concept.value, str) else f"{concept.value:.4g}"
    if concept.corrected:
        return f"{value} (set by you)"
    return value if concept.probability is None else f"{value} ({score_text(concept.probability)})"


def _paragraphs(parts: list[str]) -> str:
    return "\n".join(map(printable, "\n\n".join(parts).split("\n")))


def _reason(answer: "Answer") -> str:
    if answer.threshold is None:
        state = "calibrated" if answer.calibrated else "not calibrated"
        return f"It is the likeliest class. Probabilities are {state}."
    positive, probability = list(answer.probabilities.items())[-1]
    side = "reaches" if answer.label == positive else "is below"
    return (
        f"The calibrated probability of {positive}, {probability:.3f}, {side} the model's "
        f"threshold of {answer.threshold:.3f}."
    )


def describe_curves(curves: "Curves") -> str:
    from cbmtune.tuning.api.interventions import ModelCurves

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
    about = []
    if isinstance(curves, ModelCurves):
        about = [f"{curves.subjects} subjects of the split '{curves.split}'.", *caveats(curves)]
    return _paragraphs(
        [
            *about,
            f"{curves.metric} by the number of concepts corrected, in each order:",
            text_table([["concepts", *orders], *rows, areas]),
            "Labels with every concept corrected:",
            text_table([["class", "corrected", "spoiled", "unchanged"], *counts]),
        ]
    )


def describe_evaluation(evaluation: Evaluation) -> str:
    rule = rule_text(evaluation)
    scores = [[name, _estimate(score)] for name, score in evaluation.scores.items()]
    at = f"sensitivity at specificity {evaluation.specificity:g}"
    rates = {name: _rates(own, at) for name, own in evaluation.rates.items()}
    parts = [
        f"{evaluation.subjects} subjects of the split '{evaluation.split}'. {rule}",
        *caveats(evaluation),
        text_table([["metric", "score (95% interval)"], *scores]),
        _grid("class", rates),
    ]
    if evaluation.concepts:
        parts.append(_grid("concept", evaluation.concepts))
    if evaluation.maps:
        rows = [
            [name, str(m.subjects), _estimate(m.peak_in_mask), f"{m.area:.3f}", f"{m.swapped:.3f}"]
            for name, m in evaluation.maps.items()
        ]
        header = ["map", "subjects", "peak in mask", "area", "swapped"]
        parts.append(f"{text_table([header, *rows])}\n{textwrap.fill(MAPS_NOTE, 100)}")
    for column, values in evaluation.by.items():
        parts.append(_grid(column, {_part(v, own): main_scores(own) for v, own in values.items()}))
    if evaluation.impurity is not None:
        parts.append(f"Oracle impurity score: {evaluation.impurity:.3f} (0 is best)")
    own = _paragraphs([*parts, *remarks(evaluation)])
    return "\n\n".join([own, *map(describe_evaluation, evaluation.others.values())])


def _rates(rates: Mapping[str, "Estimate"], at: str) -> dict[str, "Estimate"]:
    return {at if name == "sensitivity_at_specificity" else name: r for name, r in rates.items()}


def _part(value: str, own: Scores) -> str:
    return f"{value or '(missing)'} (n={own.subjects})"


def _grid(title: str, rows: Mapping[str, Mapping[str, "Estimate"]]) -> str:
    header = [title, *next(iter(rows.values()))]
    return text_table([header, *([n, *map(_estimate, own.values())] for n, own in rows.items())])


def _estimate(score: "Estimate") -> str:
    if math.isnan(score.value):
        return score_text(score.value)
    if math.isnan(score.interval[0]):
        return f"{score_text(score.value)} (too few for an interval)"
    return f"{score_text(score.value)} ({' to '.join(map(score_text, score.interval))})"
