"""The report of `evaluate`: a page, and each of its tables and figures as files."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cluster.storage.store import Store
from cbmtune.datasets.dataset import Dataset
from cbmtune.tuning.outputs.evaluation import (
    MAPS_NOTE,
    Evaluation,
    caveats,
    main_scores,
    remarks,
    rule_text,
)
from cbmtune.tuning.outputs.text import counted, score_text
from cbmtune.tuning.report import plots
from cbmtune.tuning.report.blocks import Block, Cell, Figure, Figures, Number, Section, Table, Text
from cbmtune.tuning.report.figure_files import figure_files
from cbmtune.tuning.report.rendering import page
from cbmtune.tuning.report.sections import confusion, roc
from cbmtune.tuning.report.words import capital, metric_name
from cbmtune.tuning.stats.intervals import Estimate

_INTERVALS = "In brackets are 95% intervals, which allow for subjects that share a group."
_RATE_NAMES = {"ppv": "PPV", "npv": "NPV"}
_MOST_CELLS, _MOST_STEPS = 12, 2000


@dataclass(frozen=True)
class Scored:
    """One split's scores, and the answers that they rest on."""

    found: Evaluation
    dataset: Dataset
    probabilities: Array
    called: Array
    changes: Mapping[str, object]
    """The options that altered the data or the model on purpose."""


def write_evaluation(folder: Store, name: str, scored: Scored) -> None:
    found, dataset = scored.found, scored.dataset
    sections = [
        Section(key, title, blocks)
        for key, title, blocks in (
            ("score", "Score", list(_score(scored))),
            ("confusion", "Confusion matrix", list(_confusion(scored))),
            ("curves", "ROC and calibration", list(_curves(scored))),
            ("subgroups", "Subgroups", list(_subgroups(found))),
            ("concepts", "Concepts", list(_concepts(found))),
        )
        if blocks
    ]
    for block in (block for section in sections for block in section.blocks):
        for export in block.exports() if isinstance(block, Table) else ():
            folder.write(f"tables/{export.name}", export.content)
        for export in figure_files(block) if isinstance(block, Figures) else ():
            folder.write(f"figures/{export.name}", export.content)
    facts = [counted(found.subjects, "subject"), counted(len(set(dataset.groups)), "group")]
    content = page(name, found.split, facts, dataset.uri, dataset.fingerprint, sections)
    folder.write("report.html", content)


def _score(scored: Scored) -> Iterator[Block]:
    found, auroc = scored.found, _cell(scored.found.scores["auroc"])
    subjects = f"{counted(found.subjects, 'subject')} of the split “{found.split}”"
    yield Text(f"AUROC {auroc.text} on {subjects}", style="headline")
    yield Text(f"{rule_text(found)} {_INTERVALS}", style="lead")
    if changes := " ".join(f"{name}={value}" for name, value in scored.changes.items()):
        yield Text("The data or the model was altered on purpose:", changes, "warning")
    for warning in (*caveats(found), *remarks(found)):
        yield Text(warning, style="warning")
    rows: list[dict[str, Cell]] = [
        {"metric": capital(metric_name(name)), "score": _cell(score)}
        for name, score in found.scores.items()
    ]
    yield Table("scores", "The model's scores.", rows, shown=len(rows))
    at = {"sensitivity_at_specificity": f"sensitivity at specificity {found.specificity:g}"}
    rows = [{"class": name} | _cells(own, at) for name, own in found.rates.items()]
    yield Table("rates", "The rates of a diagnostic test, for a class against the rest.", rows)


def _confusion(scored: Scored) -> Iterator[Block]:
    classes = scored.dataset.schema.classes
    counts = confusion.count(scored.dataset.labels, scored.called, len(classes))
    yield Table("confusion", "Subjects by true class and answer.", confusion.rows(classes, counts))
    if len(classes) <= _MOST_CELLS:
        shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
        cells = plots.trace(classes, classes, type="heatmap", z=shares.tolist(), zmin=0, zmax=1)
        cells |= {"text": counts.tolist(), "texttemplate": "%{text}", "hoverinfo": "skip"}
        cells |= {"colorscale": [[0, "#f3f7fa"], [1, plots.BLUE]], "showscale": False}
        layout = {
            "xaxis": plots.axis("Answer", type="category", showline=False),
            "yaxis": plots.rows_axis() | plots.axis("True class"),
        }
        figure = Figure("Confusion matrix", [cells], layout, 180 + 36 * len(classes))
        yield Figures([figure], "The shade is the share of the true class.", 2)


def _curves(scored: Scored) -> Iterator[Block]:
    classes, labels = scored.dataset.schema.classes, scored.dataset.labels
    sizes, binary = np.bincount(labels, minlength=len(classes)), len(classes) == 2
    if np.count_nonzero(sizes) < 2:
        yield Text("All subjects have one class, so there are no curves.", style="note")
        return
    largest = np.argsort(-sizes, kind="stable")[: min(len(plots.COLOURS), np.count_nonzero(sizes))]
    curves, precision, key = [roc.diagonal()], [], []
    for place, colour in zip([1] if binary else sorted(largest), plots.COLOURS, strict=False):
        steps = np.stack(roc.steps(labels == place, scored.probabilities[:, place]))
        drawn = np.unique(np.linspace(0, steps.shape[1] - 1, _MOST_STEPS).round().astype(int))
        alarms, recall, ppv = steps[:, drawn]
        curves.append(plots.line([0, *alarms], [0, *recall], "", colour))
        precision.append(plots.line([0, *recall], [ppv[0], *ppv], "", colour, shape="vh"))
        key.append((classes[place], colour))
    what = f"Each of the {len(key)} largest classes against the rest."
    if binary:
        [rates] = scored.found.rates.values()
        point = [1 - rates["specificity"].value], [rates["sensitivity"].value]
        curves.append(plots.dots(*point, "", plots.ORANGE, ["The model's answers"], size=11))
        what = f"For “{classes[1]}”. The dot marks the model's answers."
    figures = [*roc.squares(curves, precision), roc.calibration(labels, scored.probabilities)]
    caption = f"{what} On the calibration curve's diagonal, probabilities mean what they say."
    yield Figures(figures, caption, 3, () if binary else key)


def _subgroups(found: Evaluation) -> Iterator[Block]:
    for number, (column, values) in enumerate(found.by.items(), 1):
        parts = {value or "(missing)": own for value, own in values.items()}
        rows: list[dict[str, Cell]] = [
            {"subgroup": value, "subjects": own.subjects, **_cells(main_scores(own))}
            for value, own in parts.items()
        ]
        scores = {f"{v} (n = {own.subjects:,})": own.scores["auroc"] for v, own in parts.items()}
        if scores := {name: own for name, own in scores.items() if np.isfinite(own.value)}:
            centres = [own.value for own in scores.values()]
            bars = plots.whiskers(centres, [own.interval for own in scores.values()], plots.BLUE)
            tips = (_cell(own).text for own in scores.values())
            dots = plots.dots(centres, scores, "", plots.BLUE, tips) | {"error_x": bars}
            layout = {"xaxis": plots.axis("AUROC"), "yaxis": plots.rows_axis()}
            layout |= plots.rule(found.scores["auroc"].value)
            figure = Figure(f"AUROC by {column}", [dots], layout, 90 + 30 * len(scores))
            yield Figures([figure], "With 95% intervals. The dotted line is all subjects' score.")
        yield Table(f"subgroups-{number}", f"Scores by {column}.", rows)


def _concepts(found: Evaluation) -> Iterator[Block]:
    if rows := [{"concept": name} | _cells(own) for name, own in found.concepts.items()]:
        yield Table("concepts", "How well each concept is predicted.", rows)
    rows = [
        {
            "concept": name,
            "subjects": own.subjects,
            **_cells({"peak in mask": own.peak_in_mask}),
            **_cells({"area": Estimate(own.area), "swapped": Estimate(own.swapped)}),
        }
        for name, own in found.maps.items()
    ]
    if rows:
        yield Table("maps", MAPS_NOTE, rows)


def _cells(scores: Mapping[str, Estimate], names: Mapping[str, str] = {}) -> dict[str, Cell]:
    names = _RATE_NAMES | dict(names)
    return {names.get(name) or metric_name(name): _cell(own) for name, own in scores.items()}


def _cell(score: Estimate) -> Number:
    low, high = score.interval
    if np.isnan(low):
        return Number(score_text(score.value), {"": score.value})
    text = f"{score_text(score.value)} ({score_text(low)} to {score_text(high)})"
    return Number(text, {"": score.value, " low": low, " high": high})
