"""Writing the files that people read. All of them derive from the ledger."""

import io
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cbmtune import __version__
from cbmtune.cbm.config import SETTINGS, Value
from cbmtune.cbm.metrics import METRICS, Measured
from cbmtune.cbm.scoring import CONCEPT_AUROC
from cbmtune.cbm.tables import to_csv
from cbmtune.cluster.documents import dump_yaml
from cbmtune.datasets.dataset import Dataset
from cbmtune.tuning import kept
from cbmtune.tuning.correction import Estimate, FoldScores, corrected_score
from cbmtune.tuning.ledger import Ledger, at_once
from cbmtune.tuning.standings import STATUSES, Standing, Standings
from cbmtune.tuning.summary import BEST, LEADERBOARD, PREDICTIONS, SUMMARY, Best, State, Summary

_SCORES = (*METRICS, CONCEPT_AUROC)
_COLUMNS = (
    *("rank", "id", "number", "status", "folds", "variant", "objective"),
    *(f"{name}{suffix}" for name in _SCORES for suffix in ("", "_sd")),
    *SETTINGS,
    *("seconds", "cause"),
)


def settings_of(standing: Standing) -> dict[str, Value]:
    """With the epoch count that the fold mean chose."""
    return standing.config.settings() | ({"epochs": standing.epoch} if standing.fits else {})


class Publisher:
    def __init__(self, standings: Standings, dataset: Dataset) -> None:
        self.standings, self.dataset, self.run = standings, dataset, standings.run
        self._rows: dict[str, tuple[Standing, dict[str, object]]] = {}

    def publish(self, state: State, planned: int) -> None:
        """Bring the run's files up to date. The corrected score waits for the search to end."""
        standings, run, store = self.standings, self.run, self.run.store
        rows = [
            self._row(standing) | ({"rank": rank} if standing.status == "complete" else {})
            for rank, standing in enumerate(standings.ranked(), 1)
        ]
        store.write(LEADERBOARD, to_csv(rows, _COLUMNS))
        summary = Summary(
            state=state,
            updated=datetime.now(UTC),
            metric=run.spec.metric,
            counts={status: standings.count(status) for status in STATUSES}
            | {"planned": planned, "fits": len(standings.fits), "folds": run.folds}
            | {"subjects": len(self.dataset)},
            left_out=self.dataset.left_out,
            data=run.spec.data,
            fingerprint=run.fingerprint,
            precision=run.precision,
            versions=_versions(),
        )
        if standings.leaders:
            winner = standings.leaders[0]
            settings = settings_of(winner)
            best = Best(
                data=run.spec.data,
                fingerprint=run.fingerprint,
                seed=run.spec.seed,
                settings=settings,
            )
            store.write(BEST, dump_yaml(best.model_dump()).encode())
            raw = float(winner.scores(run.spec.metric).mean())
            found: dict[str, object] = {"raw": raw, "best": settings, "best_id": winner.proposal.id}
            if state in ("finished", "out of time"):
                store.write(PREDICTIONS, self._predictions(winner))
                estimate = self._corrected()
                found |= {"corrected": estimate.value, "interval": estimate.interval}
            else:  # It would be those of an earlier winner.
                store.delete(PREDICTIONS)
            summary = summary.model_copy(update=found)
        store.write(SUMMARY, summary.model_dump_json(indent=2).encode())
        kept.tidy(standings)

    def _row(self, standing: Standing) -> dict[str, object]:
        known, row = self._rows.get(standing.proposal.id, (None, {}))
        if known is standing:
            return row
        row = {"id": standing.proposal.id, "number": standing.proposal.number}
        row |= {"status": standing.status, "folds": len(standing.fits), "cause": standing.cause}
        row |= {"variant": standing.config.variant, **settings_of(standing)}
        if standing.fits and not standing.cause:
            row["objective"] = standing.objective
            row["seconds"] = round(sum(fit.seconds for fit in standing.fits), 2)
            for name in standing.fits[0].scores:
                scores = standing.scores(name)
                row[name] = float(scores.mean())
                row[f"{name}_sd"] = float(scores.std(ddof=1)) if len(scores) > 1 else ""
        self._rows[standing.proposal.id] = standing, row
        return row

    def _predictions(self, winner: Standing) -> bytes:
        dataset, folds = self.dataset, self.run.read_folds()
        parts = kept.read_predictions(self.run, winner)
        places = np.argsort(np.argsort(folds, kind="stable"))
        classes = np.concatenate([part.classes for part in parts])[places].T
        concepts = np.concatenate([part.concepts for part in parts])[places].T
        columns = {"id": dataset.ids, "group": dataset.groups, "fold": folds}
        columns["label"] = np.array(dataset.schema.classes)[dataset.labels]
        columns |= {f"p_{n}": p for n, p in zip(dataset.schema.classes, classes, strict=True)}
        columns |= {f"c_{n}": c for n, c in zip(dataset.schema.columns, concepts, strict=True)}
        pq.write_table(pa.table(columns), file := io.BytesIO())
        return file.getvalue()

    def _corrected(self) -> Estimate:
        spec = self.run.spec
        return corrected_score(self._fold_scores(), spec.seed, METRICS[spec.metric].ceiling)

    def _fold_scores(self) -> Iterator[FoldScores]:
        """The candidates are all pairs of configuration and epoch that every fold has scored."""
        run, ledger, folds = self.run, Ledger(self.run.store), self.run.read_folds()
        whole = [s for s in self.standings.ranked() if len(s.fits) == run.folds and not s.cause]
        pairs = [(standing, epoch) for standing in whole for epoch in standing.candidates]
        objectives = np.stack([standing.objectives(epoch) for standing, epoch in pairs])
        metrics = np.stack([standing.scores(run.spec.metric, epoch) for standing, epoch in pairs])

        def read(fit: tuple[Standing, int]) -> np.ndarray:
            standing, fold = fit
            names = [f"{kind}.{e}" for e in standing.candidates for kind in ("objective", "metric")]
            arrays = ledger.arrays(standing.keys[fold], names.__contains__)
            return np.stack([arrays[name] for name in names])

        for fold in range(run.folds):
            shares = np.concatenate(at_once(run.store, read, [(s, fold) for s in whole]))
            yield FoldScores(
                self.dataset.groups[folds == fold],
                Measured(objectives[:, fold], shares[0::2]),
                Measured(metrics[:, fold], shares[1::2]),
            )


@cache
def _versions() -> dict[str, str]:
    libraries = ("torch", "timm", "ray", "optuna")
    return {"cbm-tune": __version__} | {name: version(name) for name in libraries}
