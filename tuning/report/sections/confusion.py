"""The winner's answers as `train` would give them: a threshold, its rates and a confusion table."""

from collections.abc import Iterator, Sequence

import numpy as np

from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.tuning.report.blocks import Block, Cell, Table, Text, score
from cbmtune.tuning.report.source import HeldOut

_MOST_COLUMNS = 12
"""With more classes, the table names each class's commonest mistake in place of all columns."""


def rule_text(held_out: HeldOut) -> str:
    if (threshold := held_out.calibrator.threshold) is None:
        return "The answer is the likeliest class after calibration, as in a trained model."
    return (
        f"The answer is “{held_out.classes[1]}” from a calibrated probability of {threshold:.3f} "
        "up, which is a trained model's default threshold."
    )


def confusion(held_out: HeldOut) -> Array:
    """[C, C] out-of-fold predictions by their true class and their answer."""
    calibrator, classes = held_out.calibrator, len(held_out.classes)
    called = calibrator.labels(calibrator.calibrated(held_out.probabilities))
    return count(np.concatenate(held_out.labels), called, classes)


def count(labels: Array, called: Array, classes: int) -> Array:
    return np.bincount(labels * classes + called, minlength=classes**2).reshape(classes, classes)


def blocks(held_out: HeldOut) -> Iterator[Block]:
    classes, counts = held_out.classes, confusion(held_out)
    right, sizes = counts.diagonal(), counts.sum(1)
    recall = right / np.where(sizes, sizes, np.nan)
    rates = f"It is right for {right.sum():,} of {sizes.sum():,} out-of-fold predictions"
    if len(classes) == 2:
        rates += (
            f", with a sensitivity of {recall[1]:.3f} and a specificity of {recall[0]:.3f}. It "
            f"misses {counts[1, 0]:,} of the {sizes[1]:,} “{classes[1]}”"
        )
    yield Text(f"{rule_text(held_out)} {rates}.")
    caption = "The confusion table, with the folds pooled."
    yield Table("confusion", caption, rows(classes, counts), flattered=True)


def rows(classes: Sequence[str], counts: Array) -> list[dict[str, Cell]]:
    found, sizes = [], counts.sum(1)
    recall = counts.diagonal() / np.where(sizes, sizes, np.nan)
    for at, name in enumerate(classes):
        row: dict[str, Cell] = {"true class": name, "subjects": int(sizes[at])}
        if len(classes) <= _MOST_COLUMNS:
            row |= {f"called {own}": int(n) for own, n in zip(classes, counts[at], strict=True)}
        elif (wrong := np.where(np.arange(len(classes)) == at, 0, counts[at])).any():
            row |= {"most mistaken for": classes[int(wrong.argmax())], "times": int(wrong.max())}
        found.append(row | {"share right": score(float(recall[at]))})
    return found
