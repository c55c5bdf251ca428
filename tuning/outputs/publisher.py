"""Writing a run's leaderboard, summary, best settings and predictions, all from its ledger."""

import io
import time
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cbmtune import __version__
from cbmtune.cbm.config import SETTINGS
from cbmtune.cbm.evaluation.scoring import SCORES, Scorer
from cbmtune.cbm.table_formats import to_csv
from cbmtune.cluster.documents import dump_yaml
from cbmtune.cluster.errors import UserError
from cbmtune.datasets.dataset import Dataset
from cbmtune.tuning.outputs.choice import as_best
from cbmtune.tuning.outputs.comparisons import Comparator, front_of
from cbmtune.tuning.outputs.corrected_scores import corrected, design_of, why_no_score
from cbmtune.tuning.state import artifacts
from cbmtune.tuning.state.leaderboard import STATUSES, Leaderboard, TrialResult
from cbmtune.tuning.state.summary import (
    BEST,
    LEADERBOARD,
    PREDICTIONS,
    SUMMARY,
    Nested,
    State,
    Summary,
    read_summary,
)

_COLUMNS = (
    *("rank", "id", "number", "row", "status", "folds", "variant", "objective"),
    *(f"{name}{suffix}" for name in SCORES for suffix in ("", "_sd")),
    *SETTINGS,
    *("seconds", "cause"),
)


class Publisher:
    def __init__(self, leaderboard: Leaderboard, dataset: Dataset, started: float) -> None:
        self.leaderboard, self.dataset, self.run = leaderboard, dataset, leaderboard.run
        self.folds, self.started = self.run.read_folds(), started
        with suppress(UserError):
            self.started -= read_summary(self.run.store).seconds
        scorer = Scorer(dataset, self.folds, self.run.pools_concepts)
        columns = dataset.schema.columns
        self._pooled, self._unscored = (
            tuple(columns[at] for at in own) for own in (scorer.sparse, scorer.unscored)
        )
        self._design = design_of(self.run, dataset)
        self._no_score = why_no_score(self._design)
        self._rows: dict[str, tuple[TrialResult, dict[str, object]]] = {}

    def publish(self, state: State, planned: int, nested: Nested | None = None) -> None:
        """Bring the run's files up to date. The corrected score waits for the search to end."""
        leaderboard, run, store = self.leaderboard, self.run, self.run.store
        rows = [
            self._row(result) | ({"rank": rank} if result.ranks else {})
            for rank, result in enumerate(leaderboard.ranked(), 1)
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
            started_from=run.origin.run if run.origin else None,
            shared_subjects=run.origin.shared if run.origin else 0,
            pooled_concepts=self._pooled,
            unscored_concepts=self._unscored,
            left_out=self.dataset.left_out,
            data=run.spec.data,
            fingerprint=run.fingerprint,
            precision=run.precision,
            versions=_versions(),
        )
        if leaderboard.leaders:
            winner = leaderboard.leaders[0]
            best = as_best(run, winner)
            store.write(BEST, dump_yaml(best.model_dump()).encode())
            raw = float(winner.scores(run.spec.metric).mean())
            found: dict[str, object] = {"raw": raw, "best": best.settings, "best_id": best.id}
            found["objectives"], found["front"] = front_of(leaderboard)
            ended = state in ("finished", "out of time")
            # On a lone fold, comparisons read the whole ledger, and rest on its groups alone.
            if run.folds > 1 or (ended and not self._no_score):
                comparator = Comparator(leaderboard, self.folds, self.dataset.groups)
                found |= {"variants": comparator.variants(), "paper": comparator.paper()}
                found["tied"] = comparator.tied()
            if ended:
                store.write(PREDICTIONS, self._predictions(winner))
                found |= self._corrected()
            else:  # The stored predictions may be those of an earlier winner.
                store.delete(PREDICTIONS)
            summary = summary.model_copy(update=found)
        store.write(SUMMARY, summary.model_dump_json(indent=2).encode())
        artifacts.tidy(leaderboard)

    def _corrected(self) -> dict[str, object]:
        if self._no_score:
            return {"no_score": self._no_score}
        estimate = corrected(self.leaderboard, self._design)
        comparator = Comparator(self.leaderboard, self.folds, self.dataset.groups)
        images = comparator.images_worth(estimate.value)
        return {"corrected": estimate.value, "interval": estimate.interval, "images": images}

    def _row(self, result: TrialResult) -> dict[str, object]:
        known, row = self._rows.get(result.proposal.id, (None, {}))
        if known is result:
            return row
        row = {"id": result.proposal.id, "number": result.proposal.number}
        row |= {"status": result.status, "folds": len(result.fits), "cause": result.cause}
        row |= {
            "row": result.proposal.row,
            "variant": result.config.variant,
            **result.settings,
        }
        if result.fits and not result.cause:
            row["objective"] = result.objective
            row["seconds"] = round(sum(fit.seconds for fit in result.fits), 2)
            for name in result.fits[0].scores:
                scores = result.scores(name)
                row[name] = float(scores.mean())
                row[f"{name}_sd"] = float(scores.std(ddof=1)) if len(scores) > 1 else ""
        self._rows[result.proposal.id] = result, row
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


@cache
def _versions() -> dict[str, str]:
    libraries = ("torch", "timm", "ray", "optuna")
    return {"cbm-tune": __version__} | {name: version(name) for name in libraries}
