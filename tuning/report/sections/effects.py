"""What the winner has learnt: each concept's effect on the answer, in each fold's model."""

from collections.abc import Iterator, Sequence

import numpy as np

from cbmtune.cbm.interventions.effects import EXPLANATION, Effect
from cbmtune.tuning.report import plots
from cbmtune.tuning.report.blocks import (
    NO_WINNER,
    Block,
    Cell,
    Figure,
    Figures,
    Number,
    Section,
    Table,
    Text,
)
from cbmtune.tuning.report.sections.interventions import read_curves
from cbmtune.tuning.report.source import Source

_MOST_DRAWN = 20


def section(source: Source) -> Section:
    return Section("effects", "What the model has learnt", list(_blocks(source)))


def _blocks(source: Source) -> Iterator[Block]:
    if not source.winner:
        yield NO_WINNER
    elif (curves := read_curves(source)) and curves.effects:
        yield Text(EXPLANATION)
        yield _figure(curves.effects[:_MOST_DRAWN])
        caption = "Each concept's effect, as the mean ± standard deviation over the folds' models."
        yield Table("effects", caption, list(map(_row, curves.effects)))
    else:
        yield Text("The effects are computed with the intervention curves, below.", style="note")


def _figure(effects: Sequence[Effect]) -> Figures:
    several = len({effect.towards for effect in effects}) > 1
    names = [f"{e.concept}: {e.change}" + f" ({e.towards})" * several for e in effects]
    folds = [(value, name) for e, name in zip(effects, names, strict=True) for value in e.folds]
    means = [effect.log_odds for effect in effects]
    data = [plots.dots(means, names, "mean", plots.BLUE, (f"{x:+.2f}" for x in means), size=11)]
    if folds:
        values, rows = zip(*folds, strict=True)
        tips = (f"{x:+.2f}" for x in values)
        data.append(plots.dots(values, rows, "one fold", plots.GREY, tips, size=5))
    across = f"Log-odds of {'the class in brackets' if several else effects[0].towards}"
    layout = {"xaxis": plots.axis(across), "yaxis": plots.rows_axis()} | plots.rule(0)
    figure = Figure("", data, layout, 130 + 26 * len(effects))
    return Figures([figure], "The largest effects. Trust one only if its folds agree on the sign.")


def _row(effect: Effect) -> dict[str, Cell]:
    rest = "" if effect.spread is None else f" ± {effect.spread:.2f}"
    agreeing = int((np.sign(effect.folds) == np.sign(effect.log_odds)).sum())
    return {
        "concept": effect.concept,
        "change": effect.change,
        "class": effect.towards,
        "log-odds": Number(
            f"{effect.log_odds:+.2f}{rest}", {"": effect.log_odds, " sd": effect.spread}
        ),
        "folds with this sign": agreeing if effect.folds else None,
    }
