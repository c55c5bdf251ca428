"""The report's opening: the corrected score and what it means, in plain words."""

import math
from collections.abc import Iterator

import numpy as np

from cbmtune.cbm.evaluation.metrics import METRICS
from cbmtune.cbm.evaluation.scoring import CONCEPT_AUROC, GOALS
from cbmtune.cbm.registry import INPUTS_ONLY
from cbmtune.tuning.outputs.status_text import concept_notes, images_worth, origin_notes
from cbmtune.tuning.outputs.text import counted, some_names
from cbmtune.tuning.report import plots
from cbmtune.tuning.report.blocks import Block, Figure, Figures, Points, Section, Text
from cbmtune.tuning.report.sections import interventions
from cbmtune.tuning.report.source import Source
from cbmtune.tuning.report.words import capital, metric_name
from cbmtune.tuning.state.leaderboard import TrialResult

_MEANINGS = {
    "auroc": "Given one subject {one} and one without, the model gives the first the higher "
    "probability about {percent} times in 100.",
    "aupr": "Of the subjects that the model flags as {flagged}, about {percent} in 100 really "
    "are, on average over all thresholds.",
    "accuracy": "The model gives the right label to about {percent} subjects in 100.",
    "balanced_accuracy": "The model recognises about {percent} in 100 subjects of each class, on "
    "average over the classes.",
    "macro_f1": "It weighs missed subjects against false alarms in each class, and 1 is perfect.",
    "log_loss": "It measures how far the model's probabilities are from the truth. Lower is "
    "better, and 0 is perfect.",
    "intervention_area": "It is the mean AUROC as a person corrects the findings one by one, and 1 "
    "is perfect.",
}


def section(source: Source) -> Section:
    blocks = _with_winner(source, source.winner) if source.winner else _without_winner(source)
    return Section("answer", "The answer", list(blocks))


def _without_winner(source: Source) -> Iterator[Block]:
    leaderboard, metric = source.leaderboard, source.summary.metric
    complete = [s for s in source.ranked if s.status == "complete"]
    if source.summary.state != "finished":
        yield Text("There is no answer yet", style="headline")
        why = "No concept model has been scored on all its folds."
    else:
        yield Text("This run has no winner", style="headline")
        failed = counted(leaderboard.count("failed"), "configuration")
        why = "Only reference models are complete, and those cannot win."
        why = why if complete else f"{failed} failed. The causes are under Failures."
    yield Text(why, style="lead")
    if complete:
        yield Text(
            f"The best reference, {complete[0].name}, has a fold mean {metric_name(metric)} "
            f"of {complete[0].scores(metric).mean():.3f}, which is not corrected for selection."
        )


def _with_winner(source: Source, winner: TrialResult) -> Iterator[Block]:
    summary, goal = source.summary, GOALS[source.summary.metric]
    name, raw = metric_name(summary.metric), float(winner.scores(summary.metric).mean())
    named = f"{'an' if name[0] in 'aAi' else 'a'} {name}"
    tried, guess = counted(len(source.tried), "configuration"), _guessing(source)
    if summary.no_score:
        yield Text(f"These data are too few to give {named}", style="headline")
        yield Text(summary.no_score, style="lead")
        yield Text(
            f"The search chose a winner among {tried}, and that choice may be pure luck. Do not "
            "quote any score on this page.",
            style="warning",
        )
    elif summary.corrected is None or summary.interval is None:
        yield Text(f"So far, the best model shows {named} of {raw:.2f}", style="headline")
        yield Text(_meaning(source, raw), style="lead")
        yield Text(
            f"Do not quote this number. The search has not ended, and the best of {tried} owes "
            "part of its score to luck. The score corrected for that comes at the end.",
            style="warning",
        )
    else:
        expected, (low, high) = summary.corrected, summary.interval
        digits = next((n for n in (2, 3) if round(low, n) < round(high, n)), 4)
        about, least, most = (f"{value:.{digits}f}" for value in (expected, low, high))
        unproven = guess is not None and min(goal.sign * (end - guess) for end in (low, high)) <= 0
        headline = f"Expect {named} of about {about} on new subjects"
        if unproven:
            headline = f"The {name} on new subjects could be anywhere from {least} to {most}"
        yield Text(headline, style="headline")
        yield Text(
            f"The estimate is {about}. "
            * unproven
            + f"{_meaning(source, expected, digits)} The true value is likely to lie between "
            f"{least} and {most} (95% interval). This holds for subjects like the "
            f"{summary.counts['subjects']:,} studied here; another site or scanner may differ.",
            style="lead",
        )
        if unproven:
            yield Text(
                f"Guessing would score {guess:.2f}. This run does not show that the model does "
                "better than that.",
                style="warning",
            )
    if not summary.no_score:
        yield _scale(source, raw, guess)
    yield Points(list(_points(source, winner, raw)))
    yield Text("To train this model for use:", f"{source.command('train')} --out model")


def _meaning(source: Source, value: float, digits: int = 2) -> str:
    classes = source.held_out.classes if source.held_out else ()
    label = f"“{classes[1]}”" if len(classes) == 2 else ""
    return _MEANINGS.get(source.summary.metric, "").format(
        one=f"with the label {label}" if label else "with a given label",
        flagged=label or "being in a class",
        percent=f"{100 * value:.{digits - 2}f}",
    )


def _guessing(source: Source) -> float | None:
    """The score of an answer that knows only how common each class is."""
    metric = source.summary.metric
    if GOALS[metric] is METRICS["auroc"]:
        return 0.5
    if not source.held_out:
        return None
    labels = np.concatenate(source.held_out.labels)
    shares = np.bincount(labels, minlength=source.run.classes) / len(labels)
    if metric == "macro_f1":  # Naming classes at their own rates beats always naming the commonest.
        return 1 / len(shares)
    value = float(GOALS[metric](labels, np.tile(shares, (len(labels), 1))).value)
    return value if math.isfinite(value) else None


def _scale(source: Source, raw: float, guess: float | None) -> Figures:
    summary = source.summary
    estimates: list[tuple[str, float, tuple[float, float] | None, str]]
    estimates = [("Flattered by luck", raw, None, plots.GREY)]
    if summary.corrected is not None:
        estimates.insert(0, ("Corrected", summary.corrected, summary.interval, plots.BLUE))
    if summary.nested:
        estimates.insert(1, ("Nested", summary.nested.score, summary.nested.interval, plots.GREEN))
    data = [
        plots.dots([value], [name], "", colour, [f"{value:.3f}"], size=13, opacity=1)
        | {"mode": "markers+text", "text": [f"{value:.3f}"], "textposition": "top center"}
        | {"cliponaxis": False}
        | ({"error_x": plots.whiskers([value], [ends], colour)} if ends else {})
        for name, value, ends, colour in estimates
    ]
    marks = [v for _, value, ends, _ in estimates for v in (value, *(ends or ()))]
    marks += [v for v in (guess, GOALS[summary.metric].ceiling) if v and math.isfinite(v)]
    layout = {
        "xaxis": plots.axis(
            capital(metric_name(summary.metric)), range=[min(marks) - 0.03, max(marks) + 0.03]
        ),
        "yaxis": plots.rows_axis() | {"autorange": False, "range": [len(data) - 0.5, -0.8]},
        **({} if guess is None else plots.rule(guess, "guessing")),
        "margin": {"t": 24},
    }
    return Figures([Figure("", data, layout, 90 + 44 * len(data))])


def _points(source: Source, winner: TrialResult, raw: float) -> Iterator[tuple[str, str]]:
    summary, metric, count = source.summary, source.summary.metric, len(source.tried)
    findings = counted(len(source.dataset.schema.concepts), "finding") if source.dataset else ""
    outlines = " and their masks' outlines" * winner.config.silhouette
    variables = [own.name for own in source.dataset.schema.variables] if source.dataset else []
    side = "side" in winner.config.kind.reads or winner.config.kind.parts == "residual"
    yield (
        "The model",
        f"{winner.name} did best of {counted(count, 'configuration')}. It reads "
        f"{findings or 'findings'} (concepts) from the images{outlines}, and decides from those"
        + f" and the clinical variables ({some_names(variables)})" * bool(variables)
        + ", and from a side channel that no one can check" * side
        + ".",
    )
    if summary.corrected is not None:
        luck = GOALS[metric].sign * (raw - summary.corrected)
        verdict = f"about {luck:.3f} of that is luck" if luck >= 0.0005 else "little of it is luck"
        yield (
            "Luck",
            f"In the search the winner scored {raw:.3f}. It was chosen on the same subjects, and "
            f"{verdict}. Quote the corrected {summary.corrected:.3f}.",
        )
    yield from (("An earlier run", note) for note in origin_notes(summary))
    if nested := summary.nested:
        yield (
            "A second check",
            f"Repeating the whole search without each fold, and scoring it there, gave "
            f"{nested.score:.3f} (95% interval {nested.interval[0]:.3f} to "
            f"{nested.interval[1]:.3f}).",
        )
    notes = concept_notes(summary)
    if CONCEPT_AUROC in winner.fits[0].scores:
        mean = winner.scores(CONCEPT_AUROC).mean()
        words = f"It recognises the findings with a mean AUROC of {mean:.2f} (not corrected)"
        notes.insert(0, f"{words}, where 0.5 is guessing and 1 is perfect.")
    if notes:
        yield "The findings", " ".join(notes)
    if summary.no_score:
        return
    if curves := interventions.read_curves(source):
        scores = curves.orders["random"].scores
        yield (
            "With a person's help",
            f"When every finding is set to its recorded value, {metric_name(curves.metric)} goes "
            f"from {scores[0]:.3f} to {scores[-1]:.3f} (fold means, not corrected).",
        )
    if worth := images_worth(summary):
        yield "What the images add", worth
    complete = (s for s in source.ranked if s.status == "complete")
    boxes = (s for s in complete if s.config.model not in ("random", INPUTS_ONLY))
    if box := next((s for s in boxes if not s.config.kind.has_concepts), None):
        edge = "The winner may have had more tries."
        edge = "Only the winner's encoder was trained." if winner.finalist else edge
        yield (
            "Against a black box",
            f"{box.name}, which shows no findings, scored {box.scores(metric).mean():.3f} on "
            f"the folds where the winner scored {raw:.3f}. {edge}",
        )
    if tied := set(summary.tied) - {winner.proposal.id}:
        yield (
            "Close seconds",
            f"The data cannot tell {counted(len(tied), 'other configuration')} from the winner, "
            "so do not read much into its exact settings.",
        )
