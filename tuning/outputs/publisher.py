"""Writing the files that people read. All of them derive from the ledger."""

import io
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache, partial
from importlib.metadata import version

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cbmtune import __version__
from cbmtune.cbm.config import SETTINGS
from cbmtune.cbm.evaluation.metrics import Measured
from cbmtune.cbm.evaluation.scoring import GOALS, SCORES
from cbmtune.cbm.registry import Value
from cbmtune.cbm.tables import to_csv
from cbmtune.cluster.documents import dump_yaml
from cbmtune.cluster.errors import UserError
from cbmtune.datasets.dataset import Dataset
from cbmtune.tuning.outputs.comparisons import Comparator, front_of
from cbmtune.tuning.state import artifacts
from cbmtune.tuning.state.leaderboard import STATUSES, Leaderboard, TrialResult
from cbmtune.tuning.state.ledger import Ledger, at_once
from cbmtune.tuning.state.summary import (
    BEST,
    LEADERBOARD,
    PREDICTIONS,
    SUMMARY,
    Best,
    Nested,
    State,
    Summary,
    read_summary,
)
from cbmtune.tuning.stats.bootstrap import Estimate, FoldScores, corrected_score, fold_counts

_SHARES = ("objective", "metric")
_COLUMNS = (
    *("rank", "id", "number", "row", "status", "folds", "variant", "objective"),
    *(f"{name}{suffix}" for name in SCORES for suffix in ("", "_sd")),
    *SETTINGS,
    *("seconds", "cause"),
)


def settings_of(standing: TrialResult) -> dict[str, Value]:
    """With the epoch count that the fold mean chose."""
    settings = standing.config.settings()
    return settings | ({"epochs": standing.epoch} if standing.fits and "epochs" in settings else {})


class Publisher:
    def __init__(self, leaderboard: Leaderboard, dataset: Dataset, started: float) -> None:
        self.leaderboard, self.dataset, self.run = leaderboard, dataset, leaderboard.run
        self.folds, self.started = self.run.read_folds(), started
        with suppress(UserError):
            self.started -= read_summary(self.run.store).seconds
        self._rows: dict[str, tuple[TrialResult, dict[str, object]]] = {}

    def publish(self, state: State, planned: int, nested: Nested | None = None) -> None:
        """Bring the run's files up to date. The corrected score waits for the search to end."""
        leaderboard, run, store = self.leaderboard, self.run, self.run.store
        rows = [
            self._row(standing) | ({"rank": rank} if standing.ranks else {})
            for rank, standing in enumerate(leaderboard.ranked(), 1)
        ]
        store.write(LEADERBOARD, to_csv(rows, _COLUMNS))
        summary = Summary(
            state=state,
            updated=datetime.now(UTC),
            metric=run.spec.metric,
            seconds=round(time.monotonic() - self.started, 1),
            counts={status: leaderboard.count(status) for status in STATUSES}
            | {"planned": planned, "fits": len(leaderboard.fits), "folds": run.folds}
            | {"subjects": len(self.dataset)},
            nested=nested,
            left_out=self.dataset.left_out,
            data=run.spec.data,
            fingerprint=run.fingerprint,
            precision=run.precision,
            versions=_versions(),
        )
        if leaderboard.leaders:
            winner = leaderboard.leaders[0]
            settings = settings_of(winner)
            best = Best(
                run=run.spec.out,
                id=winner.proposal.id,
                data=run.spec.data,
                fingerprint=run.fingerprint,
                seed=run.spec.seed,
                shift=run.spec.shift.model_dump(exclude_defaults=True),
                settings=settings,
            )
            store.write(BEST, dump_yaml(best.model_dump()).encode())
            raw = float(winner.scores(run.spec.metric).mean())
            found: dict[str, object] = {"raw": raw, "best": settings, "best_id": winner.proposal.id}
            aims = [name for name in run.spec.aims if name in winner.fits[0].scores]
            found |= {"objectives": tuple(aims), "front": front_of(leaderboard, aims)}
            ended = state in ("finished", "out of time")
            if ended or run.folds > 1:  # On a lone fold, they would read the whole ledger.
                comparator = Comparator(leaderboard, self.folds, self.dataset.groups)
                found |= {"variants": comparator.variants(), "paper": comparator.paper()}
                found["tied"] = comparator.tied()
            if ended:
                store.write(PREDICTIONS, self._predictions(winner))
                estimate = self._corrected()
                found |= {"corrected": estimate.value, "interval": estimate.interval}
            else:  # It would be those of an earlier winner.
                store.delete(PREDICTIONS)
            summary = summary.model_copy(update=found)
        store.write(SUMMARY, summary.model_dump_json(indent=2).encode())
        artifacts.tidy(leaderboard)

    def _row(self, standing: TrialResult) -> dict[str, object]:
        known, row = self._rows.get(standing.proposal.id, (None, {}))
        if known is standing:
            return row
        row = {"id": standing.proposal.id, "number": standing.proposal.number}
        row |= {"status": standing.status, "folds": len(standing.fits), "cause": standing.cause}
        row |= {
            "row": standing.proposal.row,
            "variant": standing.config.variant,
            **settings_of(standing),
        }
        if standing.fits and not standing.cause:
            row["objective"] = standing.objective
            row["seconds"] = round(sum(fit.seconds for fit in standing.fits), 2)
            for name in standing.fits[0].scores:
                scores = standing.scores(name)
                row[name] = float(scores.mean())
                row[f"{name}_sd"] = float(scores.std(ddof=1)) if len(scores) > 1 else ""
        self._rows[standing.proposal.id] = standing, row
        return row

    def _predictions(self, winner: TrialResult) -> bytes:
        dataset, folds = self.dataset, self.folds
        parts = artifacts.read_predictions(self.run, winner, redo=True)
        subjects = np.concatenate(folds)
        classes = np.concatenate([part.classes for part in parts]).T
        concepts = np.concatenate([part.concepts for part in parts]).T
        columns = {"id": dataset.ids[subjects], "group": dataset.groups[subjects]}
        columns["fold"] = np.repeat(np.arange(len(folds)), list(map(len, folds)))
        columns["label"] = np.array(dataset.schema.classes)[dataset.labels[subjects]]
        columns |= {f"p_{n}": p for n, p in zip(dataset.schema.classes, classes, strict=True)}
        columns |= {f"c_{n}": c for n, c in zip(dataset.schema.columns, concepts, strict=True)}
        pq.write_table(pa.table(columns), file := io.BytesIO())
        return file.getvalue()

    def _corrected(self) -> Estimate:
        spec = self.run.spec
        return corrected_score(self._fold_scores(), GOALS[spec.metric].ceiling)

    def _fold_scores(self) -> Iterator[FoldScores]:
        """The candidates are the pairs of configuration and epoch that selection has looked at."""
        ranked, run = self.leaderboard.ranked(), self.run
        ended = [s for s in ranked if s.ranks or s.status == "pruned"]
        for fold, counts in enumerate(fold_counts(self.dataset.groups, self.folds, run.spec.seed)):
            parts = at_once(run.store, partial(self._candidates, fold, counts.shape[1]), ended)
            values, shares = (
                np.concatenate(each, 1) for each in list(zip(*parts, strict=True))[:2]
            )
            yield FoldScores(counts, Measured(values[0], shares[0]), Measured(values[1], shares[1]))

    def _candidates(self, fold: int, subjects: int, standing: TrialResult) -> Measured:
        """One configuration's objective and metric: values [2, epochs], and their contributions."""
        epochs, metric = standing.candidates, self.run.spec.metric
        fit = next((fit for fit in standing.fits if fit.fold == fold), None)
        if fit is None:
            return Measured(
                np.full((2, len(epochs)), np.nan), np.zeros((2, len(epochs), subjects), "f4")
            )
        arrays = Ledger(self.run.store).arrays(fit.key, lambda name: name.startswith(_SHARES))
        places = [fit.epochs.index(epoch) for epoch in epochs]
        return Measured(
            np.array([fit.objective, fit.scores[metric]])[:, places],
            np.array([[arrays[f"{kind}.{epoch}"] for epoch in epochs] for kind in _SHARES]),
        )


@cache
def _versions() -> dict[str, str]:
    libraries = ("torch", "timm", "ray", "optuna")
    return {"cbm-tune": __version__} | {name: version(name) for name in libraries}
