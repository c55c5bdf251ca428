"""Everything about a new run that can be settled, or refused, before a cluster starts."""

import os
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cbmtune.cbm.config import Config, digest
from cbmtune.cbm.encoders.pretrained import CLIP, Pretrained, find_clip, find_pretrained
from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.evaluation.scoring import GOALS
from cbmtune.cbm.gpu_probe import has_nvidia_driver
from cbmtune.cbm.plugins import code_digest, is_import_path
from cbmtune.cbm.precision import Precision, cpu_precision
from cbmtune.cbm.registry import INPUTS_ONLY, model_kind
from cbmtune.cbm.suitability import require_suited
from cbmtune.cluster.errors import UserError
from cbmtune.datasets.dataset import Dataset
from cbmtune.datasets.folds import Folds, given_validation, validation_sets
from cbmtune.datasets.groups import USUAL_FOLDS
from cbmtune.tuning.api.origin import FEATURES, read_origin
from cbmtune.tuning.search.first import inherited, named
from cbmtune.tuning.search.grid_sampler import named_points
from cbmtune.tuning.spec.defaults import Defaults, defaults_for
from cbmtune.tuning.spec.space import Choice, Space
from cbmtune.tuning.spec.sweep_spec import Spec
from cbmtune.tuning.state.run import Run
from cbmtune.tuning.state.searches import Origin


@dataclass(frozen=True)
class Checked:
    spec: Spec
    dataset: Dataset
    first: Config
    precision: Precision
    """Like `first`, a guess from this machine alone, which holds if it trains on its CPUs."""
    folds: Folds
    weights: dict[str, Pretrained]
    origin: Origin | None
    features: dict[str, Any]
    """How the run that `from` names read its images."""

    def start(self, cpus: int, gpus: int, precision: Precision) -> Run:
        """Fix the rest from the hardware, and store the run."""
        spec, dataset = self.spec, self.dataset
        defaults = defaults_for(spec, dataset, cpus, gpus, precision, len(self.folds.validation))
        defaults = _with_features(defaults, self.features)
        weights = _weights(spec, defaults, dataset, self.origin, self.weights)
        run = Run(
            commanded=True,
            origin=self.origin,
            began_on_gpus=gpus > 0,
            spec=spec,
            defaults=defaults.space,
            finalists=defaults.finalists,
            references=defaults.references,
            fingerprint=dataset.fingerprint,
            classes=len(dataset.schema.classes),
            folds=len(self.folds.validation),
            folds_digest=digest(self.folds.plain()),
            precision=precision,
            encoders={n: w.model_copy(update={"location": ""}) for n, w in weights.items()},
        )
        run.create(dataset, self.folds, weights)
        return run


def check(spec: Spec, dataset: Dataset) -> Checked:
    gpus = has_nvidia_driver() if spec.resources.gpus is None else spec.resources.gpus > 0
    origin, features = read_origin(spec, dataset) if spec.from_ else (None, {})
    defaults = _with_features(guess_defaults(spec, dataset, gpus), features)
    folds = _folds(spec, dataset)
    weights = check_search(spec, dataset, defaults, folds, origin, {})
    spaces = spec.spaces(defaults.space, len(dataset.schema.classes))
    first = Config.model_validate(next(next(iter(spaces.values())).points()))
    return Checked(spec, dataset, first, _precision(spec), folds, weights, origin, features)


def guess_defaults(spec: Spec, dataset: Dataset, gpu: bool) -> Defaults:
    """The defaults on a cluster like this machine."""
    return defaults_for(spec, dataset, os.cpu_count() or 1, gpu, _precision(spec))


def check_search(
    spec: Spec,
    dataset: Dataset,
    defaults: Defaults,
    folds: Folds,
    origin: Origin | None,
    known: dict[str, Pretrained],
) -> dict[str, Pretrained]:
    """Refuse a search that cannot run on these folds, and find the weights that it needs."""
    if spec.sampler == "grid":
        named_points(spec.spaces(defaults.space, len(dataset.schema.classes)))
    spaces = spec.spaces(defaults.space, len(dataset.schema.classes)).values()
    if not dataset.schema.variables and any(INPUTS_ONLY in s.listed("model") for s in spaces):
        raise UserError(
            f"{INPUTS_ONLY} reads clinical variables, and {dataset.uri} has none. Import it with "
            "--inputs."
        )
    _require_defined(spec.metric, dataset, folds.validation)
    for fold in range(len(folds.validation) if spec.nested else 0):
        inner = folds.inner(dataset, fold, spec.folds or USUAL_FOLDS, spec.seed)
        _require_defined(spec.metric, dataset, inner.validation)
    return _weights(spec, defaults, dataset, origin, known)


def _precision(spec: Spec) -> Precision:
    return cpu_precision() if spec.precision == "auto" else spec.precision


def _with_features(defaults: Defaults, features: dict[str, Any]) -> Defaults:
    """Read images as the earlier run did, whose features are cached."""
    if not features:
        return defaults
    others = {name: each for name, each in defaults.space.items() if name not in FEATURES}
    return replace(defaults, space=others | features)


def _folds(spec: Spec, dataset: Dataset) -> Folds:
    silent = spec.folds is None and spec.holdout is None and spec.repeats == 1
    if silent and (given := given_validation(dataset)):
        return given
    count = spec.folds or USUAL_FOLDS
    folds = validation_sets(dataset, count, spec.seed, spec.repeats, spec.holdout)
    if spec.folds not in (None, len(folds) // spec.repeats):
        raise UserError(
            f"folds is {spec.folds}, but {dataset.uri} brings {len(folds)} of its own. "
            "Leave `folds` out, or import without --fold."
        )
    return Folds.of(len(dataset), folds)


def _weights(
    spec: Spec,
    defaults: Defaults,
    dataset: Dataset,
    origin: Origin | None,
    known: dict[str, Pretrained],
) -> dict[str, Pretrained]:
    """Every encoder and every piece of the user's own code that the search may use."""
    names = {changes["encoder"] for changes in defaults.finalists if "encoder" in changes}
    needs_clip, code, classes = False, {}, len(dataset.schema.classes)
    whole = Space(spec.space, defaults.space, classes)
    asked = ((name, whole.dimensions[name]) for name in (*spec.space, "encoder"))
    require_suited(
        {n: d.values if isinstance(d, Choice) else (d.low, d.high) for n, d in asked}, dataset
    )
    for settings in spec.first:
        require_suited({name: [value] for name, value in settings.items()}, dataset)
    given = [named(settings, whole) for settings in spec.first]
    given += inherited(origin, whole)
    spaces = [Space(config.settings(), {}, classes) for config in given]
    for space in (*spec.spaces(defaults.space, classes).values(), *spaces):
        require_suited({name: space.listed(name) for name in ("silhouette", "pooling")}, dataset)
        for model in (*space.listed("model"), *(each["model"] for each in defaults.references)):
            kind = model_kind(str(model))
            own = kind.fixed.get("encoder")
            names |= {*([own] if own else space.listed("encoder"))}
            if is_import_path(path := str(model)):
                code[path] = Pretrained(architecture=path, digest=code_digest(path))
            needs_clip |= kind.solver == "label-free"
    weights = {name: known.get(name) or find_pretrained(name) for name in sorted(map(str, names))}
    return weights | code | ({CLIP: known.get(CLIP) or find_clip()} if needs_clip else {})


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
