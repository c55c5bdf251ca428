"""How well the winner predicts each concept."""

from itertools import starmap

import numpy as np

from cbmtune.cbm.evaluation.auroc_aupr import Ranking
from cbmtune.cbm.evaluation.scoring import Scorer, continuous_columns
from cbmtune.cbm.evaluation.sparse_concepts import pool
from cbmtune.datasets.dataset import Dataset
from cbmtune.tuning.report.blocks import (
    NO_WINNER,
    Block,
    Cell,
    Section,
    Table,
    Text,
    score,
    share,
    spread,
)
from cbmtune.tuning.report.sections.roc import FLATTERED
from cbmtune.tuning.report.source import HeldOut, Source


def section(source: Source) -> Section:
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
            Text(f"How well the winner reads each finding from the images. {FLATTERED}"),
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
