"""`train`: from a run's winner, or a configuration file, to a saved model."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cbmtune.cbm.config import ENGINE, digest
from cbmtune.cbm.evaluation.calibration import Aim
from cbmtune.cbm.plugins import code_digest, is_import_path
from cbmtune.cbm.precision import native_precision
from cbmtune.cbm.saved.place import model_store
from cbmtune.cluster.documents import validate
from cbmtune.cluster.errors import StorageError, UserError
from cbmtune.cluster.storage.uris import Store
from cbmtune.datasets.dataset import BUILTIN
from cbmtune.datasets.in_use import in_use
from cbmtune.tuning.api.configuration import Configuration, Source, resolve
from cbmtune.tuning.execution.gpu_job import ran_on_gpu
from cbmtune.tuning.outputs.progress import phases, say
from cbmtune.tuning.spec.sweep_spec import Spec
from cbmtune.tuning.state.leaderboard import LEADERS
from cbmtune.tuning.state.run import read_run

if TYPE_CHECKING:
    from cbmtune.cbm.saved.model import Model
    from cbmtune.tuning.worker.fold_models import CrossValidatedModel


def train(
    source: Source,
    out: str | Path,
    overwrite: bool = False,
    trust: bool = False,
    *,
    ensemble: bool = False,
    sensitivity: float | None = None,
    specificity: float | None = None,
    id: str | None = None,
    variant: str | None = None,
    point: int | None = None,
    **overrides: Any,
) -> "Model":
    """Refit on all development subjects, or take the `ensemble` of the folds, and save the model.

    `source` is a run, what `best` returns, or a YAML file as `best` prints it; `id`, `variant` and
    `point` choose as they do there. The threshold is set to reach `sensitivity` or `specificity`
    out of fold. Other keywords override `data`, `seed` or any setting. `trust` lets a run import
    its own code. A training that was stopped goes on from its checkpoint in `out`.
    """
    aim = _aim(sensitivity=sensitivity, specificity=specificity)
    own = resolve(source, trust, id, variant, point, overrides)
    if aim and len(own.dataset.schema.classes) > 2:
        raise UserError(
            f"--{aim.rate} needs two classes, and {own.dataset.uri} has more. Leave it out."
        )
    validated, untested = _cross_validated(own)
    if not validated and (aim or ensemble):
        raise UserError(
            f"--{aim.rate if aim else 'ensemble'} needs this configuration's folds, and there are "
            f"none, because {untested}. Leave it out, or run a sweep of the configuration."
        )
    if validated and ensemble:
        _require_fold_models(validated, own.chosen.seed)
    store = model_store(out, overwrite)
    found: dict[str, object] = {"ensemble": ensemble, "untested": untested}
    if validated:
        found["decision"], found["evidence"] = validated.decision(aim)
    work = partial(_train, own, validated, found, store)
    gpus = own.run.spec.resources.gpus if own.run else None
    with in_use(own.dataset.uri):
        if gpus == 0 or not ran_on_gpu(work, _places(own, store), wait=bool(gpus)):
            return work()
    from cbmtune.cbm.saved.model import Model

    return Model.load(store.uri, trust=True)


def _places(own: Configuration, out: Store) -> dict[str, str]:
    """What a node must see to train."""
    places = {"out": out.uri, "data": own.dataset.uri, "The run": own.run and own.run.store.uri}
    places["encoder"] = own.pretrained.location.rpartition("/")[0]
    return {name: uri for name, uri in places.items() if uri and uri != BUILTIN}


def _aim(**rates: float | None) -> Aim | None:
    given = [{"rate": rate, "value": value} for rate, value in rates.items() if value is not None]
    if len(given) > 1:
        raise UserError("One threshold has one aim. Give --sensitivity or --specificity.")
    return validate(Aim, given[0], f"--{given[0]['rate']}") if given else None


def _cross_validated(own: Configuration) -> tuple["CrossValidatedModel | None", str]:
    """The run's record of exactly this configuration, or else why there is none."""
    from cbmtune.tuning.worker.fold_models import CrossValidatedModel

    chosen = own.chosen
    if not (chosen.run and chosen.id):
        return None, "its configuration names no run"
    try:
        validated = CrossValidatedModel.of(read_run(chosen.run), chosen.id, own.dataset)
    except StorageError:
        raise
    except UserError as error:
        say(str(error))
        return None, "the run, or this configuration in it, was not found"
    difference = validated.difference(own.config, own.pretrained)
    return None if difference else validated, difference


def _require_fold_models(validated: "CrossValidatedModel", seed: int) -> None:
    run = validated.run
    if seed != run.spec.seed:
        raise UserError(f"The folds were trained with seed {run.spec.seed}. Leave out seed={seed}.")
    if not validated.has_weights:
        raise UserError(
            f"{run.spec.out} has no fold weights of {validated.result.proposal.id}: a run keeps "
            f"those of its {LEADERS} best concept models. Choose one, or leave out --ensemble."
        )


def _train(
    own: Configuration,
    validated: "CrossValidatedModel | None",
    found: Mapping[str, object],
    store: Store,
) -> "Model":
    """Make and save the ensemble or the refit, with `found` on its card."""
    from cbmtune.cbm.devices import default_device
    from cbmtune.cbm.saved.refit import assemble, refit, with_effects
    from cbmtune.cbm.training.features import FeatureCache
    from cbmtune.tuning.worker.resumable_refit import ResumableRefit

    config, dataset, pretrained, seed = own.config, own.dataset, own.pretrained, own.chosen.seed
    device = default_device()
    # The threshold was learnt in the run's precision.
    precision = validated.run.precision if validated else native_precision(device.type == "cuda")
    inputs = FeatureCache(dataset, precision, device)
    code = is_import_path(config.model) and code_digest(config.model)
    weights = [pretrained.architecture, pretrained.digest, code]
    key = digest([ENGINE, dataset.fingerprint, seed, config.settings(), weights])
    with phases() as show:
        inputs.on_progress, folds = show, []
        for fold in validated.folds(inputs) if validated and validated.has_weights else ():
            folds.append(fold)
            show("fold models", len(folds), own.run.folds if own.run else 0)
        seconds = (own.run.spec if own.run else Spec()).checkpoint_seconds
        trainer = ResumableRefit(store, key, seconds, show)
        if found["ensemble"]:
            members = [(fold.weights, fold.bottleneck.scale) for fold in folds]
            model = assemble(config, inputs, pretrained, members)
        else:
            moments = [fold.moments for fold in folds]
            model = refit(config, dataset, pretrained, seed, trainer, precision, show, moments)
    model = replace(model, card=model.card.model_copy(update=found))
    model = with_effects(model, dataset, [fold.bottleneck for fold in folds])
    model.save(store)
    trainer.clear()
    return model
