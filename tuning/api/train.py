"""`train`: from a run's winner, or a configuration file, to a saved model."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cbmtune.cbm.config import Config, complete
from cbmtune.cbm.encoders.pretrained import Pretrained, find_for, find_pretrained
from cbmtune.cbm.evaluation.calibration import Aim
from cbmtune.cbm.plugins import is_import_path, require_consent
from cbmtune.cluster.documents import validate
from cbmtune.cluster.errors import StorageError, UserError
from cbmtune.cluster.storage.paths import resolve_output
from cbmtune.cluster.storage.uris import open_store
from cbmtune.datasets.dataset import Dataset, open_dataset
from cbmtune.datasets.in_use import in_use
from cbmtune.datasets.shifts.shift import Shift, shifted
from cbmtune.tuning.outputs.choice import choose
from cbmtune.tuning.outputs.progress import progress, say
from cbmtune.tuning.spec.sweep_spec import read_yaml
from cbmtune.tuning.state.leaderboard import LEADERS
from cbmtune.tuning.state.run import read_run
from cbmtune.tuning.state.summary import Best

if TYPE_CHECKING:
    from cbmtune.cbm.saved.model import Model
    from cbmtune.tuning.worker.fold_models import CrossValidatedModel


def train(
    source: str | Path,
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

    `source` is a run, or a YAML file as `best` prints it; `id`, `variant` and `point` choose as
    they do there. The threshold is set to reach `sensitivity` or `specificity` out of fold. Other
    keywords override `data`, `seed` or any setting. `trust` lets a run import its own code.
    """
    aim = _aim(sensitivity=sensitivity, specificity=specificity)
    run = None if Path(source).suffix in (".yaml", ".yml") else read_run(source)
    if not run and (id, variant, point) != (None, None, None):
        raise UserError(f"{source} is one configuration. Give a run to choose from.")
    chosen = (
        choose(run, id, variant, point) if run else validate(Best, read_yaml(source), str(source))
    )
    overrides = {key.removeprefix("space."): value for key, value in overrides.items()}
    chosen = _overridden(chosen, overrides, str(source))

    store = open_store(resolve_output(str(out)))
    if not overwrite and store.exists("model.json"):
        raise UserError(f"{store.uri} already holds a model. Choose another, or pass --overwrite.")
    dataset = _dataset(chosen, str(source))
    config = complete(chosen.settings, len(dataset.schema.classes))
    if aim and len(dataset.schema.classes) > 2:
        raise UserError(
            f"--{aim.rate} needs two classes, and {dataset.uri} has more. Leave it out."
        )
    if run:
        require_consent([config.model, config.encoder], trust, str(source))
    staged = run is not None and not overrides.keys() & {"model", "encoder"}
    pretrained = run.pretrained(config) if run and staged else find_for(config)
    if staged and is_import_path(code := pretrained.architecture):
        require_consent([code], trust, str(source))
        # A run holds no copy of the user's own encoder, which may have changed since.
        pretrained = pretrained.model_copy(update={"digest": find_pretrained(code).digest})

    validated, untested = _cross_validated(chosen, config, dataset, pretrained)
    if not validated and (aim or ensemble):
        raise UserError(
            f"--{aim.rate if aim else 'ensemble'} needs this configuration's folds, and there are "
            f"none, because {untested}. Leave it out, or run a sweep of the configuration."
        )
    if validated and ensemble:
        _require_fold_models(validated, chosen.seed)
    found: dict[str, object] = {"ensemble": ensemble, "untested": untested}
    if validated:
        found["decision"], found["evidence"] = validated.decision(aim)
    with in_use(dataset.uri):
        model = _model(config, dataset, pretrained, chosen.seed, validated, found)
    model.save(store)
    return model


def _aim(**rates: float | None) -> Aim | None:
    given = [{"rate": rate, "value": value} for rate, value in rates.items() if value is not None]
    if len(given) > 1:
        raise UserError("One threshold has one aim. Give --sensitivity or --specificity.")
    return validate(Aim, given[0], f"--{given[0]['rate']}") if given else None


def _overridden(chosen: Best, overrides: Mapping[str, Any], source: str) -> Best:
    own: dict[str, Any] = {key: overrides[key] for key in ("data", "seed") if key in overrides}
    settings = chosen.settings | {key: overrides[key] for key in overrides if key not in own}
    if "data" in own:
        own |= {"data": str(own["data"]), "fingerprint": None}
    if "seed" in own and chosen.shift:  # The seed draws the shift.
        own["fingerprint"] = None
    checked = validate(Config, settings, source).model_dump(by_alias=True)
    own["settings"] = {name: checked[name] for name in settings}
    return validate(Best, chosen.model_dump() | own, "train")


def _dataset(chosen: Best, source: str) -> Dataset:
    dataset = shifted(open_dataset(chosen.data), validate(Shift, chosen.shift, source), chosen.seed)
    if chosen.fingerprint not in (None, dataset.fingerprint):
        raise UserError(
            f"{dataset.uri} has changed since the sweep. "
            f"To train on it as it is, add data={dataset.uri}"
        )
    return dataset


def _cross_validated(
    chosen: Best, config: Config, dataset: Dataset, pretrained: Pretrained
) -> tuple["CrossValidatedModel | None", str]:
    """The run's record of exactly this configuration, or else why there is none."""
    from cbmtune.tuning.worker.fold_models import CrossValidatedModel

    if not (chosen.run and chosen.id):
        return None, "its file names no run"
    try:
        validated = CrossValidatedModel.of(read_run(chosen.run), chosen.id, dataset)
    except StorageError:
        raise
    except UserError as error:
        say(str(error))
        return None, "the run, or this configuration in it, was not found"
    difference = validated.difference(config, pretrained)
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


def _model(
    config: Config,
    dataset: Dataset,
    pretrained: Pretrained,
    seed: int,
    validated: "CrossValidatedModel | None",
    found: Mapping[str, object],
) -> "Model":
    """The ensemble or the refit, with `found` on its card."""
    from cbmtune.cbm.devices import default_device
    from cbmtune.cbm.saved.refit import assemble, refit, with_effects
    from cbmtune.cbm.training.features import FeatureCache

    # The threshold was learnt in the run's precision.
    precision = validated.run.precision if validated else None
    inputs = FeatureCache(dataset, precision or "float32", default_device())
    folds = list(validated.folds(inputs)) if validated and validated.has_weights else []
    if found["ensemble"]:
        members = [(fold.weights, fold.bottleneck.scale) for fold in folds]
        model = assemble(config, inputs, pretrained, members)
    else:
        total = config.epochs + config.concept_epochs * (config.stages[0] == "concepts")
        with progress("epochs") as update:
            done = iter(range(1, total + 1))
            update(0, total)

            def on_progress(phase: str, rows: int, of: int) -> None:
                update(0, total, f"{phase} {rows / of:.0%}")

            def on_epoch() -> None:
                update(next(done), total)

            moments = [fold.moments for fold in folds]
            model = refit(
                config, dataset, pretrained, seed, on_epoch, precision, on_progress, moments
            )
    model = replace(model, card=model.card.model_copy(update=found))
    return with_effects(model, dataset, [fold.bottleneck for fold in folds])
