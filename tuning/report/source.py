"""The inputs of a report: a run's leaderboard and summary, and its data if that can be read."""

import io
import shlex
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow.parquet as pq

from cbmtune.cbm.evaluation.calibration import Calibrator
from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.evaluation.scoring import Prediction
from cbmtune.cluster.errors import UserError
from cbmtune.datasets.dataset import Dataset
from cbmtune.tuning.outputs.searched_settings import Searched
from cbmtune.tuning.report.blocks import Text
from cbmtune.tuning.state import artifacts
from cbmtune.tuning.state.leaderboard import Leaderboard, TrialResult
from cbmtune.tuning.state.ledger import DamagedError
from cbmtune.tuning.state.run import Run
from cbmtune.tuning.state.summary import PREDICTIONS, FiledCurves, Summary

_OF_THE_RUN = ("seconds", "pooled_concepts", "unscored_concepts")


@dataclass(frozen=True)
class HeldOut:
    """The winner's out-of-fold predictions. Lists have an item for each fold."""

    classes: tuple[str, ...]
    labels: list[Array]
    predictions: list[Prediction]
    fades: bool
    """That of its `Calibrator`."""

    @cached_property
    def probabilities(self) -> Array:
        """[n, C] of all folds together."""
        return np.concatenate([each.classes for each in self.predictions])

    @cached_property
    def calibrator(self) -> Calibrator:
        """The one that `train` gives the winner by default."""
        return Calibrator.fit(self.probabilities, np.concatenate(self.labels), None, self.fades)


@dataclass(frozen=True)
class Source:
    leaderboard: Leaderboard
    published: Summary
    dataset: Dataset | None
    trouble: str = ""
    """Why the data, or else the intervention curves, could not be had."""
    curves: FiledCurves | None = None
    """Intervention curves that were just computed."""

    @classmethod
    def read(cls, leaderboard: Leaderboard, published: Summary) -> "Source":
        try:
            return cls(leaderboard, published, leaderboard.run.dataset())
        except UserError as error:
            return cls(leaderboard, published, None, str(error))

    @property
    def run(self) -> Run:
        return self.leaderboard.run

    @property
    def winner(self) -> TrialResult | None:
        return next(iter(self.leaderboard.leaders), None)

    @cached_property
    def summary(self) -> Summary:
        """A live run's summary lags its ledger, and may be about an earlier winner."""
        if self.published.best_id == (self.winner and self.winner.proposal.id):
            return self.published
        facts = (name for name, field in Summary.model_fields.items() if field.is_required())
        return Summary(**{name: getattr(self.published, name) for name in (*facts, *_OF_THE_RUN)})

    @cached_property
    def ranked(self) -> list[TrialResult]:
        return self.leaderboard.ranked()

    @cached_property
    def tried(self) -> list[TrialResult]:
        """The concept models that have ended with a score, in the order of their proposal."""
        ended = (s for s in self.ranked if s.ranks or s.status == "pruned")
        return sorted(ended, key=lambda result: result.proposal.number)

    @cached_property
    def searched(self) -> Searched:
        return Searched(self.leaderboard)

    @cached_property
    def held_out(self) -> HeldOut | None:
        if not self.winner:
            return None
        try:
            return (
                self._from_ledger(self.winner, self.dataset) if self.dataset else self._from_file()
            )
        except (FileNotFoundError, DamagedError):
            return None

    def command(self, name: str) -> str:
        return f"cbm-tune {name} {shlex.quote(self.run.store.uri)}"

    def missing(self) -> Text:
        """What stands in the place of a section that needs the data and the predictions."""
        if self.dataset:
            why = "The winner's predictions could not be read. Write the report again:"
            return Text(why, self.command("report"), "note")
        return Text(f"This needs the data, which could not be read. {self.trouble}", style="note")

    def _from_ledger(self, winner: TrialResult, dataset: Dataset) -> HeldOut:
        labels = [dataset.labels[subjects] for subjects in self.run.read_folds()]
        predictions = artifacts.read_predictions(self.run, winner)
        return HeldOut(dataset.schema.classes, labels, predictions, self._fades)

    @property
    def _fades(self) -> bool:
        return self.winner is not None and self.run.fades_calibration(self.winner.config)

    def _from_file(self) -> HeldOut | None:
        """A finished run's own file has the labels, and so stands in for data that has moved."""
        if not self.summary.best_id:
            return None
        table = pq.ParquetFile(io.BytesIO(self.run.store.read(PREDICTIONS))).read()
        names, folds = table.column_names, np.array(table["fold"].to_pylist())
        classes = tuple(name[2:] for name in names if name.startswith("p_"))
        labels = np.array([*map(classes.index, table["label"].to_pylist())])
        p, c = (np.array([table[n] for n in names if n.startswith(k)]).T for k in ("p_", "c_"))
        parts = [folds == fold for fold in range(self.run.folds)]
        predictions = [Prediction(p[part], c[part]) for part in parts]
        return HeldOut(classes, [labels[part] for part in parts], predictions, self._fades)
