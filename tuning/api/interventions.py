"""`interventions`: how the answer changes as concepts are corrected, for a run or for a model."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cbmtune.cbm.evaluation.metrics import METRICS
from cbmtune.cbm.saved.model import Model
from cbmtune.cluster.errors import UserError, nearest
from cbmtune.datasets.shifts.shift import Shift
from cbmtune.tuning.api.site_data import (
    NameMaps,
    require_concepts,
    scored_data,
    scored_splits,
    subject_pixels,
)
from cbmtune.tuning.state.summary import Curves
from cbmtune.tuning.worker.intervention_curves import curves_of, winner_curves


@dataclass(frozen=True, kw_only=True)
class ModelCurves(Curves):
    """A saved model's curves, with what `Evaluation` says of the subjects."""

    split: str
    subjects: int
    unmatched: list[str]
    seen: int
    seen_left_out: bool


def interventions(
    source: Model | str | Path,
    data: str | Path | None = None,
    *,
    split: str | None = None,
    metric: str = "auroc",
    error: float = 0.0,
    mix: tuple[float, float, float] = (1.0, 1.0, 1.0),
    trust: bool = False,
    names: NameMaps | None = None,
) -> Curves:
    """Curves of a run's winner on its out-of-fold subjects, or of a model on `data`.

    `error` is how often the supervisor is wrong. `mix` weighs CUS, CWS and SCS when combined.
    `names` maps the data's classes, concepts and values onto the model's, as in `evaluate`.
    """
    if metric not in METRICS:
        raise UserError(f"There is no metric '{metric}'. {nearest(metric, METRICS)}")
    if not 0 <= error <= 1:
        raise UserError(f"The supervisor's error rate is {error}. Give one from 0 to 1.")
    if data is None:
        if split or names or isinstance(source, Model):
            raise UserError("A model, --split and the --map options need a data set. Give --data.")
        return winner_curves(str(source), trust, metric, error, mix)
    model = Model.open(source, trust)
    if not model.card.config.kind.competes:
        raise UserError(f"{model.card.config.model} predicts no concepts that could be corrected.")
    own = scored_data(model, scored_splits(data, split)[0], names, bool(split), Shift())
    dataset = own.dataset
    require_concepts(dataset, own.unmatched)
    subjects = subject_pixels(model, dataset)
    ensemble = model.encode_subjects(subjects, mc_dropout=True, variables=dataset.variables)
    folds = [(ensemble, np.arange(len(dataset)))]
    return ModelCurves(
        **vars(curves_of(dataset, folds, metric, error, mix)),
        split=dataset.split,
        subjects=len(dataset),
        unmatched=own.unmatched,
        seen=own.seen,
        seen_left_out=own.seen_left_out,
    )
