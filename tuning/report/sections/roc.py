"""ROC, precision-recall and calibration curves of the winner's out-of-fold predictions."""

from collections.abc import Iterator

import numpy as np

from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.tuning.report import plots
from cbmtune.tuning.report.blocks import (
    NO_WINNER,
    Block,
    Figure,
    Figures,
    Section,
    Text,
)
from cbmtune.tuning.report.sections import confusion
from cbmtune.tuning.report.source import HeldOut, Source

_GRID = np.linspace(0, 1, 201)
_BINS, _FEWEST_IN_BIN = 10, 20
FLATTERED = (
    "The winner was chosen on these out-of-fold predictions, so they are flattered by selection."
)


def steps(truth: Array, scores: Array) -> tuple[Array, Array, Array]:
    """The false positive rate, sensitivity and precision at each threshold, from the highest."""
    called = np.unique(-scores, return_inverse=True)[1]
    hits, false = (np.bincount(called, members).cumsum() for members in (truth, ~truth))
    return false / false[-1], hits / hits[-1], hits / (hits + false)


def roc_and_precision(truth: Array, scores: Array) -> Array:
    """[2, 201] sensitivity by false positive rate, and precision by sensitivity."""
    alarms, recall, precision = steps(truth, scores)
    reached = np.searchsorted(recall, _GRID.clip(1e-9) - 1e-12)
    return np.stack([np.interp(_GRID, [0, *alarms], [0, *recall]), precision[reached]])


def section(source: Source) -> Section:
    held_out = source.held_out
    blocks = _curves(held_out) if held_out else [source.missing() if source.winner else NO_WINNER]
    return Section("curves", "ROC, calibration and confusion", list(blocks))


def _curves(held_out: HeldOut) -> Iterator[Block]:
    classes, labels = held_out.classes, np.concatenate(held_out.labels)
    sizes, binary = np.bincount(labels, minlength=len(classes)), len(classes) == 2
    shown = [1] if binary else sorted(np.argsort(-sizes, kind="stable")[: len(plots.COLOURS)])
    roc = [diagonal()]
    precision: list[plots.Json] = []
    key = [(classes[place], colour) for place, colour in zip(shown, plots.COLOURS, strict=False)]
    for place, (name, colour) in zip(shown, key, strict=True):
        folds = [
            roc_and_precision(own == place, prediction.classes[:, place])
            for own, prediction in zip(held_out.labels, held_out.predictions, strict=True)
            if 0 < (own == place).sum() < len(own)
        ]
        for data, each in zip((roc, precision), np.stack(folds, 1) if folds else (), strict=False):
            data += plots.banded(_GRID, each, name, colour)[0 if binary else 1 :]
    if binary:
        precision.append(
            plots.line([0, 1], [labels.mean()] * 2, "", plots.GREY, dash="dot", width=1)
        )
        what = f"For “{classes[1]}”: the fold mean, in a band from the lowest fold to the highest."
    else:
        some = (
            "Each class"
            if len(shown) == len(classes)
            else f"Each of the {len(shown)} largest classes"
        )
        what = f"{some} against the rest, as a mean over the folds."
    figures = [*squares(roc, precision), calibration(labels, held_out.probabilities)]
    yield Text(FLATTERED)
    about_calibration = (
        "The calibration curve pools the folds, before a trained model's own calibration. On its "
        "diagonal, probabilities mean what they say."
    )
    yield Figures(figures, f"{what} {about_calibration}", 3, () if binary else key)
    yield from confusion.blocks(held_out)


def squares(roc: list[plots.Json], precision: list[plots.Json]) -> list[Figure]:
    return [
        _square("ROC", roc, "1 − specificity", "Sensitivity"),
        _square("Precision-recall", precision, "Sensitivity (recall)", "Precision"),
    ]


def calibration(labels: Array, probabilities: Array) -> Figure:
    binary = probabilities.shape[1] == 2
    said = probabilities[:, 1] if binary else probabilities.max(1)
    right = labels == (1 if binary else probabilities.argmax(1))
    count = int(np.clip(len(said) // _FEWEST_IN_BIN, 2, _BINS))
    bins = np.digitize(said, np.quantile(said, np.arange(1, count) / count))
    parts = [bins == each for each in np.unique(bins)]
    x, y = ([values[part].mean() for part in parts] for values in (said, right))
    tips = (f"{right[part].sum()} of {part.sum()} predictions" for part in parts)
    data = [diagonal(), plots.dots(x, y, "", plots.BLUE, tips) | {"mode": "lines+markers"}]
    across = "Predicted probability" if binary else "Probability of the answer given"
    return _square("Calibration", data, across, "Observed share" if binary else "Share right")


def diagonal() -> plots.Json:
    return plots.line([0, 1], [0, 1], "", plots.GREY, dash="dot", width=1)


def _square(title: str, data: list[plots.Json], x: str, y: str) -> Figure:
    ends = {"range": [-0.02, 1.02], "dtick": 0.2}
    layout = {"xaxis": plots.axis(x, **ends), "yaxis": plots.axis(y, **ends)}
    return Figure(title, data, {**layout, "showlegend": False}, 300)
