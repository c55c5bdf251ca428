"""`compare`: two runs on the same folds, or two models on the same subjects."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cbmtune.cbm.evaluation.metrics import METRICS
from cbmtune.cbm.evaluation.scoring import CORRECTION_GAP, GOALS
from cbmtune.cluster.errors import UserError
from cbmtune.cluster.storage.uris import open_store
from cbmtune.tuning.outputs.comparisons import fold_overlap, paired_test
from cbmtune.tuning.outputs.corrected_scores import candidates, design_of, why_no_score
from cbmtune.tuning.outputs.differences import Compared, Difference
from cbmtune.tuning.state.leaderboard import Leaderboard, read_leaderboard
from cbmtune.tuning.state.run import RUN, read_run
from cbmtune.tuning.stats.bootstrap import corrected_rounds
from cbmtune.tuning.stats.intervals import paired_interval

if TYPE_CHECKING:
    from cbmtune.cbm.saved.model import Model
    from cbmtune.tuning.api.site_data import NameMaps


def compare(
    a: "Model | str | Path",
    b: "Model | str | Path",
    data: str | Path | None = None,
    split: str | None = None,
    *,
    names: "NameMaps | None" = None,
    trust: bool = False,
) -> Compared:
    """How much higher each score of `b` is than that of `a`, with a paired 95% interval.

    Two runs are compared on their folds. Two models are compared on `data`, for which `split` and
    `names` mean what they do for `evaluate`.
    """
    runs = [x for x in (a, b) if isinstance(x, str | Path) and open_store(x).exists(RUN)]
    if len(runs) == 1:
        raise UserError(f"Only {runs[0]} is a run. Give two runs, or two models from `train`.")
    if not runs:
        from cbmtune.tuning.api.compare_models import compare_models  # Runs need no torch.

        return compare_models(a, b, data, split, names, trust)
    if data or split or names:
        raise UserError("Runs are compared on their folds. To use other data, `train` each first.")
    return _compare_runs(*(read_leaderboard(read_run(run)) for run in runs))


def _compare_runs(a: Leaderboard, b: Leaderboard) -> Compared:
    run, dataset, other = a.run, a.run.dataset(), b.run.dataset()
    one, two = (str(each.run.spec.out) for each in (a, b))
    for each in (a, b):
        if not each.leaders:
            raise UserError(f"No concept model of {each.run.spec.out} is complete.")
    facts = {
        name: (getattr(dataset, name), getattr(other, name)) for name in ("ids", "labels", "groups")
    }
    facts["classes"] = dataset.schema.classes, other.schema.classes
    facts["folds"] = run.folds_digest, b.run.folds_digest
    if unlike := next((name for name in facts if not np.array_equal(*facts[name])), None):
        raise UserError(
            f"{one} and {two} differ in their {unlike.replace('ids', 'subjects')}, so their scores "
            "cannot be paired. `train` each, and compare the models on subjects that neither saw."
        )
    if (metric := run.spec.metric) != b.run.spec.metric:
        raise UserError(
            f"{one} chose its winner by {metric}, and {two} by {b.run.spec.metric}. Run one's "
            "sweep again with the other's `metric`, which scores its fits anew."
        )
    design, scores = design_of(run, dataset), {}
    notes = [f"{each.run.spec.out} has not finished." for each in (a, b) if each.open]
    if why := why_no_score(design):
        notes.append(why)
    else:
        (first, x), (second, y) = (
            corrected_rounds(candidates(each, design), GOALS[metric], design, run.spec.seed)
            for each in (a, b)
        )
        ends = paired_interval(first, second, x, y)
        scores[f"corrected_{metric}"] = Difference(first.value, second.value, ends)
    same_concepts = dataset.schema.concepts == other.schema.concepts and np.array_equal(
        dataset.concepts, other.concepts, equal_nan=True
    )
    scores |= _fold_means(a, b, fold_overlap(run.read_folds(), len(dataset)), same_concepts)
    notes.append("The fold means are the winners', and selection flatters the larger search more.")
    return Compared(one, two, len(dataset), scores, notes)


def _fold_means(
    a: Leaderboard, b: Leaderboard, overlap: float, same_concepts: bool
) -> Iterator[tuple[str, Difference]]:
    winners = a.leaders[0], b.leaders[0]
    for name in winners[0].fits[0].scores:
        if name in winners[1].fits[0].scores and (same_concepts or name in METRICS):
            first, second = (winner.scores(name) for winner in winners)
            ceiling = math.inf if name.endswith(("log_loss", CORRECTION_GAP)) else 1.0
            ends = math.nan, math.nan
            if len(first) > 1:
                ends = paired_test(second - first, overlap, ceiling).interval
            yield name, Difference(float(first.mean()), float(second.mean()), ends)
