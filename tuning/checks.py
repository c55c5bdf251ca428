"""Everything about a new run that can be settled, or refused, before a cluster starts."""

import os
from dataclasses import dataclass

import numpy as np

from cbmtune.cbm.config import digest
from cbmtune.cbm.hardware import Precision
from cbmtune.cbm.metrics import METRICS, Array
from cbmtune.cbm.pretrained import Pretrained, find_pretrained
from cbmtune.cluster.connect import Cluster
from cbmtune.cluster.errors import UserError
from cbmtune.datasets.dataset import Dataset
from cbmtune.datasets.folds import draw_folds
from cbmtune.tuning.defaults import default_space
from cbmtune.tuning.proposer import grid_points
from cbmtune.tuning.run import Run
from cbmtune.tuning.space import Space
from cbmtune.tuning.spec import Spec

_FOLDS = 5


@dataclass(frozen=True)
class Checked:
    spec: Spec
    dataset: Dataset
    space: Space
    folds: Array
    weights: dict[str, Pretrained]

    def start(self, cluster: Cluster, precision: Precision) -> Run:
        """Fix the rest from the hardware, and store the run."""
        dataset, grid = self.dataset, self.spec.sampler == "grid"
        run = Run(
            spec=self.spec,
            defaults=default_space(dataset, grid, cluster.cpus, cluster.gpus),
            fingerprint=dataset.fingerprint,
            classes=len(dataset.schema.classes),
            folds=self.folds.max() + 1,
            folds_digest=digest(self.folds.tolist()),
            precision=precision,
            encoders={n: w.model_copy(update={"location": ""}) for n, w in self.weights.items()},
        )
        run.create(dataset, self.folds, self.weights)
        return run


def check(spec: Spec, dataset: Dataset) -> Checked:
    grid = spec.sampler == "grid"
    defaults = default_space(dataset, grid, os.cpu_count() or 1, 0)
    space = Space(spec.space, defaults, len(dataset.schema.classes))
    if grid:
        grid_points(space)
    weights = {name: find_pretrained(name) for name in space.listed("encoder")}
    folds = draw_folds(dataset, spec.folds or _FOLDS, spec.seed)
    if spec.folds not in (None, folds.max() + 1):
        raise UserError(
            f"folds is {spec.folds}, but {dataset.uri} brings {folds.max() + 1} of its own. "
            "Leave `folds` out, or import without --fold."
        )
    _require_defined(spec.metric, dataset, folds)
    return Checked(spec, dataset, space, folds, weights)


def _require_defined(metric: str, dataset: Dataset, folds: Array) -> None:
    classes = dataset.schema.classes
    for fold in range(folds.max() + 1):
        labels = dataset.labels[folds == fold]
        if absent := set(range(len(classes))) - set(labels.tolist()):
            uniform = np.full((len(labels), len(classes)), 1 / len(classes))
            if np.isnan(METRICS[metric](labels, uniform).value):
                raise UserError(
                    f"{metric} is undefined on fold {fold}, which has no subject of class "
                    f"'{classes[min(absent)]}'. Use other folds, or metric=accuracy or log_loss."
                )
