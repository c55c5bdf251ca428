"""`frames`: a run as pandas data frames."""

import io
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from cbmtune.cbm.config import Config
from cbmtune.cbm.evaluation.scoring import SCORES
from cbmtune.cbm.table_formats import csv_text
from cbmtune.tuning.state.leaderboard import Leaderboard, read_leaderboard
from cbmtune.tuning.state.run import read_run
from cbmtune.tuning.state.summary import PREDICTIONS, status

_TYPES: dict[str, type] = (
    dict.fromkeys(("rank", "number", "folds"), int)
    | dict.fromkeys(("objective", "seconds", *SCORES, *(f"{name}_sd" for name in SCORES)), float)
    | {name: type(value) for name, value in Config().model_dump(by_alias=True).items()}
)
_DTYPES = {int: "Int64", float: "float64", bool: "boolean", str: "str"}


@dataclass(frozen=True, eq=False)
class Frames:
    leaderboard: pd.DataFrame
    """A row for each configuration, as in leaderboard.csv."""
    scores: pd.DataFrame
    """A row for each configuration, fold and scored epoch. `chosen` marks the leaderboard's."""
    predictions: pd.DataFrame | None
    """The winner's out-of-fold rows, once the search has ended."""


def frames(run: str | Path) -> Frames:
    """A run's leaderboard, its scores by fold and epoch, and its out-of-fold predictions."""
    rows, stored = status(run).leaderboard, read_run(run)
    names = rows[0] if rows else ()
    leaderboard = pd.DataFrame({n: _column(n, [row[n] for row in rows]) for n in names})
    try:
        predictions = pd.read_parquet(io.BytesIO(stored.store.read(PREDICTIONS)))
    except FileNotFoundError:
        predictions = None
    return Frames(leaderboard, _scores(read_leaderboard(stored)), predictions)


def _column(name: str, cells: list[str]) -> "pd.Series":
    """Typed by its name and never by its look: an id or a row's name may be all digits."""
    kind = _TYPES.get(name, str)
    read = {str: csv_text, bool: "True".__eq__}.get(kind, kind)
    return pd.Series([read(cell) if cell else None for cell in cells], dtype=_DTYPES[kind])


def _scores(leaderboard: Leaderboard) -> pd.DataFrame:
    rows = [
        {"id": id_, "fold": fit.fold, "epoch": epoch, "objective": fit.objective[at]}
        | {
            "chosen": epoch == result.epoch,
            "training_loss": dict(enumerate(fit.losses, 1)).get(epoch),
        }
        | {name: values[at] for name, values in fit.scores.items()}
        for id_, result in leaderboard.all.items()
        for fit in result.fits
        for at, epoch in enumerate(fit.epochs)
    ]
    found = set().union(*rows)
    names = ["id", "fold", "epoch", "chosen", "objective", "training_loss"]
    return pd.DataFrame(rows, columns=[*names, *(name for name in SCORES if name in found)])
