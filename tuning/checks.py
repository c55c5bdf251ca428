"""Everything about a new run that can be settled, or refused, before a cluster starts."""

import os
from dataclasses import dataclass

import numpy as np

from cbmtune.cbm.config import Config, digest
from cbmtune.cbm.hardware import Precision
from cbmtune.cbm.metrics import Array
from cbmtune.cbm.plugins import is_import_path
from cbmtune.cbm.pretrained import CLIP, Pretrained, find_clip, find_pretrained
from cbmtune.cbm.recipes import recipe_of
from cbmtune.cbm.scoring import GOALS
from cbmtune.cluster.connect import Cluster
from cbmtune.cluster.errors import UserError
from cbmtune.datasets.dataset import Dataset
from cbmtune.datasets.folds import validation_sets
from cbmtune.tuning.defaults import default_space
from cbmtune.tuning.grid import named_points
from cbmtune.tuning.run import Run
from cbmtune.tuning.space import Space
from cbmtune.tuning.spec import Spec

_FOLDS = 5


@dataclass(frozen=True)
class Checked:
    spec: Spec
    dataset: Dataset
    first: Config
    folds: list[Array]
    weights: dict[str, Pretrained]

    def start(self, cluster: Cluster, precision: Precision) -> Run:
        """Fix the rest from the hardware, and store the run."""
        dataset, grid = self.dataset, self.spec.sampler == "grid"
        run = Run(
            spec=self.spec,
            defaults=default_space(dataset, grid, cluster.cpus, cluster.gpus),
            fingerprint=dataset.fingerprint,
            classes=len(dataset.schema.classes),
            folds=len(self.folds),
            folds_digest=digest([fold.tolist() for fold in self.folds]),
            precision=precision,
            encoders={n: w.model_copy(update={"location": ""}) for n, w in self.weights.items()},
        )
        run.create(dataset, self.folds, self.weights)
        return run


def check(spec: Spec, dataset: Dataset) -> Checked:
    grid = spec.sampler == "grid"
    defaults = default_space(dataset, grid, os.cpu_count() or 1, 0)
    spaces = spec.spaces(defaults, len(dataset.schema.classes))
    if grid:
        named_points(spaces)
    weights = _weights(list(spaces.values()))
    folds = validation_sets(dataset, spec.folds or _FOLDS, spec.seed, spec.repeats, spec.holdout)
    if spec.folds not in (None, len(folds) // spec.repeats):
        raise UserError(
            f"folds is {spec.folds}, but {dataset.uri} brings {len(folds)} of its own. "
            "Leave `folds` out, or import without --fold."
        )
    _require_defined(spec.metric, dataset, folds)
    first = Config.model_validate(next(next(iter(spaces.values())).points()))
    return Checked(spec, dataset, first, folds, weights)


def _weights(spaces: list[Space]) -> dict[str, Pretrained]:
    """Every encoder and every piece of the user's own code that the search may use."""
    names, needs_clip = set(), False
    for space in spaces:
        for model in space.listed("model"):
            recipe = recipe_of(model)
            own = recipe.fixed.get("encoder")
            names |= {
                *([own] if own else space.listed("encoder")),
                *filter(is_import_path, [model]),
            }
            needs_clip |= recipe.solver == "label-free"
    weights = {name: find_pretrained(name) for name in sorted(map(str, names))}
    return weights | ({CLIP: find_clip()} if needs_clip else {})


def _require_defined(metric: str, dataset: Dataset, folds: list[Array]) -> None:
    classes = dataset.schema.classes
    for fold, subjects in enumerate(folds):
        labels = dataset.labels[subjects]
        if absent := set(range(len(classes))) - set(labels.tolist()):
            uniform = np.full((len(labels), len(classes)), 1 / len(classes))
            if np.isnan(GOALS[metric](labels, uniform).value):
                raise UserError(
                    f"{metric} is undefined on fold {fold}, which has no subject of class "
                    f"'{classes[min(absent)]}'. Use other folds, or metric=accuracy or log_loss."
                )
