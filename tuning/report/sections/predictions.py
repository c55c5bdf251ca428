"""The winner's out-of-fold predictions: curves for the label, and a table of the concepts."""

from collections.abc import Iterator
from itertools import starmap

import numpy as np

from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.evaluation.pooling import pool
from cbmtune.cbm.evaluation.ranking import Ranking
from cbmtune.cbm.evaluation.scoring import Scorer, continuous_columns
from cbmtune.datasets.dataset import Dataset
from cbmtune.tuning.report import plots
from cbmtune.tuning.report.blocks import (
    NO_WINNER,
    Block,
    Cell,
    Figure,
    Figures,
    Section,
    Table,
    Text,
    score,
    share,
    spread,
)
from cbmtune.tuning.report.sections import confusion
from cbmtune.tuning.report.source import HeldOut, Source

_GRID = np.linspace(0, 1, 201)
_BINS, _FEWEST_IN_BIN = 10, 20
_FLATTERED = (
    "The winner was chosen on these out-of-fold predictions, so they are flattered by selection."
)


def roc_and_precision(truth: Array, scores: Array) -> Array:
    """[2, 201] sensitivity by false positive rate, and precision by sensitivity."""
    called = np.unique(-scores, return_inverse=True)[1]
    hits, false = (np.bincount(called, members).cumsum() for members in (truth, ~truth))
    recall, alarms = hits / hits[-1], false / false[-1]
    reached = np.searchsorted(recall, _GRID.clip(1e-9) - 1e-12)
    return np.stack(
        [np.interp(_GRID, [0, *alarms], [0, *recall]), (hits / (hits + false))[reached]]
    )


def curves(source: Source) -> Section:
    held_out = source.held_out
    blocks = _curves(held_out) if held_out else [source.missing() if source.winner else NO_WINNER]
    return Section("curves", "ROC, calibration and confusion", list(blocks))


def _curves(held_out: HeldOut) -> Iterator[Block]:
    classes, labels = held_out.classes, np.concatenate(held_out.labels)
    sizes, binary = np.bincount(labels, minlength=len(classes)), len(classes) == 2
    shown = [1] if binary else sorted(np.argsort(-sizes, kind="stable")[: len(plots.COLOURS)])
    roc = [_diagonal()]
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
    figures = [
        _square("ROC", roc, "1 − specificity", "Sensitivity"),
        _square("Precision-recall", precision, "Sensitivity (recall)", "Precision"),
        _calibration(labels, held_out.probabilities),
    ]
    yield Text(_FLATTERED)
    calibration = (
        "The calibration curve pools the folds, before a trained model's own calibration. On its "
        "diagonal, probabilities mean what they say."
    )
    yield Figures(figures, f"{what} {calibration}", 3, () if binary else key)
    yield from confusion.blocks(held_out)


def _calibration(labels: Array, probabilities: Array) -> Figure:
    binary = probabilities.shape[1] == 2
    said = probabilities[:, 1] if binary else probabilities.max(1)
    right = labels == (1 if binary else probabilities.argmax(1))
    count = int(np.clip(len(said) // _FEWEST_IN_BIN, 2, _BINS))
    bins = np.digitize(said, np.quantile(said, np.arange(1, count) / count))
    parts = [bins == each for each in np.unique(bins)]
    x, y = ([values[part].mean() for part in parts] for values in (said, right))
    tips = (f"{right[part].sum()} of {part.sum()} predictions" for part in parts)
    data = [_diagonal(), plots.dots(x, y, "", plots.BLUE, tips) | {"mode": "lines+markers"}]
    across = "Predicted probability" if binary else "Probability of the answer given"
    return _square("Calibration", data, across, "Observed share" if binary else "Share right")


def _diagonal() -> plots.Json:
    return plots.line([0, 1], [0, 1], "", plots.GREY, dash="dot", width=1)


def _square(title: str, data: list[plots.Json], x: str, y: str) -> Figure:
    ends = {"range": [-0.02, 1.02], "dtick": 0.2}
    layout = {"xaxis": plots.axis(x, **ends), "yaxis": plots.axis(y, **ends)}
    return Figure(title, data, {**layout, "showlegend": False}, 300)


def concepts(source: Source) -> Section:
    blocks: list[Block] = [source.missing() if source.winner else NO_WINNER]
    if source.dataset and source.held_out:
        scorer = Scorer(source.dataset, source.run.read_folds(), source.run.pools_concepts)
        rows = _concept_rows(source.dataset, scorer, source.held_out)
        caption = (
            "Best first. Mean ± standard deviation over the folds, and a bar from guessing to "
            "perfect. A score that rests on few cases, with or without the finding, is uncertain."
        )
        if continuous_columns(source.dataset.schema).any():
            caption += (
                " A number counts as present above its median, and its error is the mean absolute "
                "error in its own unit."
            )
        blocks = [
            Text(f"How well the winner reads each finding from the images. {_FLATTERED}"),
            Table("concepts", caption, rows, shown=40, flattered=True),
        ]
    return Section("concepts", "Concepts", blocks)


def _concept_rows(dataset: Dataset, scorer: Scorer, held_out: HeldOut) -> list[dict[str, Cell]]:
    """Each column as the mean concept AUROC counts it."""
    truth, continuous = scorer.truth, continuous_columns(dataset.schema)
    pairs = list(
        zip(scorer.subjects, (each.concepts for each in held_out.predictions), strict=True)
    )
    rankings = (Ranking(truth[:, own] == 1, truth[:, own] == 0, said.T) for own, said in pairs)
    by_fold = np.stack([(each.auroc, each.average_precision) for each in rankings], -1)
    scores = {column: by_fold[:, column] for column in scorer.columns.tolist()}
    if sketches := [*filter(None, starmap(scorer.sketch, enumerate(held_out.predictions)))]:
        pooled = pool(sketches)
        together = np.stack([pooled.auroc, pooled.average_precision], 1)[..., None]
        scores |= zip(scorer.sparse.tolist(), together, strict=True)
    errors = np.concatenate([abs(dataset.concepts[subjects] - said) for subjects, said in pairs])
    held = truth[:, np.unique(np.concatenate(scorer.subjects))]

    def row(column: int) -> dict[str, Cell]:
        cells: dict[str, Cell] = {"concept": dataset.schema.columns[column]}
        if column in scores:
            auroc, aupr = scores[column]
            cells["AUROC"] = spread(auroc, bar=max(0.0, 2 * float(auroc.mean()) - 1))
            cells["AUPR"] = spread(aupr)
            cells["error"] = float(np.nanmean(errors[:, column])) if continuous[column] else None
        else:
            cells |= {"AUROC": score(np.nan), "AUPR": score(np.nan), "error": None}
        cases, known = int((held[column] == 1).sum()), int((~np.isnan(held[column])).sum())
        cells |= {
            "cases": cases,
            "subjects": known,
            "present": share(cases / known) if known else None,
        }
        note = (
            "folds pooled" if column in scorer.sparse else "" if column in scores else "not scored"
        )
        return cells | {"note": note}

    order = sorted(range(len(truth)), key=lambda at: -scores[at][0].mean() if at in scores else 1)
    return list(map(row, order))
