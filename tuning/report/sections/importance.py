"""Which settings mattered: their importance, and the objective against each."""

from collections.abc import Iterator, Sequence

import numpy as np

from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.registry import Value
from cbmtune.tuning.report import plots
from cbmtune.tuning.report.blocks import Block, Figure, Figures, Section, Text
from cbmtune.tuning.report.sections.history import KEY, markers
from cbmtune.tuning.report.source import Source
from cbmtune.tuning.report.words import listing, setting_name, value_text
from cbmtune.tuning.spec.space import Range
from cbmtune.tuning.state.leaderboard import TrialResult

_FEWEST = 8
"""Configurations with a setting, below which its importance is not estimated."""
_LOSS_WEIGHTS = {
    "alpha": "α weighs the concept loss against the label loss",
    "beta": "β weighs coop-CBM's auxiliary label loss",
    "gamma": "γ weighs the concept orthogonal loss (COL)",
    "lambda": "λ weighs the part of COL that keeps unlike subjects apart",
}


def importance(values: Sequence[Value], objectives: Array, ordered: bool) -> float:
    """The share of the variance in the objective's ranks that one setting explains.

    An `ordered` setting is cut into a few bins. The share is Kelley's ε², which takes away what
    so many groups would explain by chance.
    """
    _, place, ties = np.unique(objectives, return_inverse=True, return_counts=True)
    ranks = (ties.cumsum() - ties / 2)[place] - len(values) / 2
    groups = np.array(values)
    if ordered:
        bins = int(np.clip(len(values) // 6, 2, 5))
        groups = np.digitize(groups, np.quantile(groups, np.arange(1, bins) / bins))
    groups = np.unique(groups, return_inverse=True)[1]
    sizes = np.bincount(groups)
    if not ranks.any() or len(sizes) == len(values):
        return 0.0
    rest = ranks - (np.bincount(groups, ranks) / sizes)[groups]
    return max(0.0, float(1 - rest.var(ddof=len(sizes)) / ranks.var(ddof=1)))


def section(source: Source) -> Section:
    return Section("settings", "Which settings mattered", list(_settings(source)))


def _settings(source: Source) -> Iterator[Block]:
    shares, slices, seldom = {}, [], []
    for name in dict.fromkeys((*_LOSS_WEIGHTS, *source.searched.values)):
        chosen = source.searched.values.get(name, {})
        own = [s for s in source.tried if s.proposal.id in chosen]
        values = [chosen[s.proposal.id] for s in own]
        if chosen and (len(own) < _FEWEST or len(set(values)) < 2):
            seldom.append(setting_name(name))
        if len(set(values)) < 2:
            continue
        slices.append(_slice(source, name, own, values))
        if len(own) >= _FEWEST:
            ordered = isinstance(source.searched.dimensions[name], Range)
            share = importance(values, np.array([s.objective for s in own]), ordered)
            shares[f"{setting_name(name)}, n = {len(own)}"] = share
    if not slices:
        yield Text("No setting has been tried at more than one value.", style="note")
        return
    if meanings := [text for name, text in _LOSS_WEIGHTS.items() if name in source.searched.values]:
        yield Text(f"{listing(meanings)}.")
    if shares:
        names = sorted(shares, key=lambda name: -shares[name])
        bars = plots.trace(map(shares.get, names), names, type="bar", orientation="h")
        bars |= {"marker": {"color": plots.BLUE}, "texttemplate": "%{x:.0%}", "hoverinfo": "skip"}
        bars |= {"textposition": "outside", "cliponaxis": False}
        across = plots.axis("Share explained", range=[0, 1], tickformat=".0%")
        layout = {"xaxis": across, "yaxis": plots.rows_axis() | {"showgrid": False}}
        yield Figures(
            [Figure("Importance", [bars], layout, 70 + 26 * len(names))],
            "How much of the ranking each setting alone explains, among the n configurations in "
            "which it was searched, less what chance would. "
            "Settings move together in a search, so the shares overlap and "
            "are a rough guide: a short search can miss a real effect. Pruned configurations "
            "count with their score where they stopped.",
        )
    if seldom:
        yield Text(
            f"Importance needs {_FEWEST} configurations with a setting, at two values or more. "
            f"These were tried too seldom to say whether they matter: {listing(seldom)}.",
            style="note",
        )
    yield Figures(slices, f"The objective against each setting. {KEY}", across=3)


def _slice(source: Source, name: str, own: list[TrialResult], values: list[Value]) -> Figure:
    dimension = source.searched.dimensions[name]
    if isinstance(dimension, Range):
        across = plots.axis(tickformat="~g")
        if dimension.log:
            low, high = np.log10([dimension.low, dimension.high]).tolist()
            across |= {"type": "log", "dtick": "D2" if high - low < 1.3 else 1 + (high - low) // 4}
            across["range"] = [low - 0.06 * (high - low), high + 0.06 * (high - low)]
    else:
        names = [plots.plain(value_text(value)) for value in dimension.values]
        across = plots.axis(tickvals=list(range(len(names))), ticktext=names)
        across |= {"range": [-0.5, len(names) - 0.5], "showgrid": False}
        sideways = np.random.default_rng(0).uniform(-0.15, 0.15, len(own))
        values = (sideways + [dimension.values.index(value) for value in values]).tolist()
    low, high = (end(s.objective for s in source.tried) for end in (min, max))
    room = 0.08 * (high - low) + 1e-3
    layout = {"xaxis": across, "yaxis": plots.axis(range=[low - room, high + room])}
    return Figure(setting_name(name), [markers(source, own, values, "", plots.BLUE)], layout, 180)
