"""Intervention curves, from the file in which a run keeps its winner's."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from pydantic import ValidationError

from cbmtune.cluster.errors import StorageError, UserError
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
from cbmtune.tuning.report.sections.confusion import confusion, rule_text
from cbmtune.tuning.report.source import HeldOut, Source
from cbmtune.tuning.report.words import metric_name
from cbmtune.tuning.state.leaderboard import read_leaderboard
from cbmtune.tuning.state.summary import INTERVENTIONS, Curves, FiledCurves

_ORDERS = {
    "random": "at random",
    "cus": "least certain first (CUS)",
    "cws": "most influential first (CWS)",
    "scs": "the person's surest first (SCS)",
    "combined": "combined",
}


def read_curves(source: Source) -> Curves | None:
    """The stored curves, if they are this winner's."""
    try:
        file = source.curves or FiledCurves.model_validate_json(
            source.run.store.read(INTERVENTIONS)
        )
    except (FileNotFoundError, ValidationError):
        return None
    return file.curves if source.winner and file.id == source.winner.proposal.id else None


def with_curves(source: Source, trust: bool) -> Source:
    """Compute the curves where they are missing, and keep them in the run if it can be written."""
    stored = read_curves(source)
    if not source.winner or not source.dataset or (stored and stored.effects):
        return source
    from cbmtune.tuning.worker.intervention_curves import winner_curves

    run, id_ = source.run, source.winner.proposal.id
    try:
        curves = winner_curves(run.store.uri, trust)
    except UserError as error:
        return replace(source, trouble=str(error))
    if [leader.proposal.id for leader in read_leaderboard(run).leaders[:1]] != [id_]:
        return replace(source, trouble="Another configuration took the lead meanwhile.")
    filed = FiledCurves(id=id_, curves=curves)
    with suppress(StorageError):
        filed.save(run.store)
    return replace(source, curves=filed)


def section(source: Source) -> Section:
    return Section("interventions", "Interventions", list(_blocks(source)))


def _blocks(source: Source) -> Iterator[Block]:
    if not source.winner:
        yield NO_WINNER
    elif curves := read_curves(source):
        yield from _drawn(curves, source.held_out)
    elif not source.dataset:
        yield source.missing()
    else:
        why = f"The winner's curves have not been computed. {source.trouble} To add them:"
        yield Text(why, source.command("report"), "note")


def _drawn(curves: Curves, held_out: HeldOut | None) -> Iterator[Block]:
    yield Text(
        "A person can correct the findings, and the model then answers again. Here the recorded "
        "values play that person. The curves use the winner's out-of-fold predictions, so they "
        "are flattered by selection."
    )
    data = [
        plots.line(curves.steps, curve.scores, _ORDERS.get(name, name), colour)
        for (name, curve), colour in zip(
            curves.orders.items(), (plots.GREY, *plots.COLOURS), strict=False
        )
    ]
    across = plots.axis("Concepts corrected", dtick=1 if curves.steps[-1] <= 12 else None)
    layout = {"xaxis": across, "yaxis": plots.axis(metric_name(curves.metric))}
    yield Figures([Figure("", data, layout, 340)], "The fold mean, for each order of correction.")
    last, rows = curves.orders["combined"], []
    answers = confusion(held_out) if held_out else None
    for at, name in enumerate(last.corrected):
        mended, spoiled = last.corrected[name][-1], last.spoiled[name][-1]
        counts = {"turned right": mended, "turned wrong": spoiled}
        counts["unchanged"] = last.unchanged[name][-1]
        if answers is not None:
            wrong = float(answers[at].sum() - answers[at, at])
            counts = {"wrong before": wrong, **counts, "wrong after": wrong - mended + spoiled}
        cells: dict[str, Cell] = {k: Number(f"{n:,.0f}", {"": n}) for k, n in counts.items()}
        rows.append({"class": name, **cells})
    caption = "How out-of-fold answers change once every concept is corrected."
    caption += f" {rule_text(held_out)}" if held_out else ""
    yield Table("interventions", caption, rows, flattered=True)
