"""The subjects that a server shows, and the model that answers for each."""

from dataclasses import dataclass, replace

import numpy as np

from cbmtune.cbm.config import Config
from cbmtune.cbm.devices import default_device
from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.evaluation.scoring import Prediction
from cbmtune.cbm.interventions.bottleneck import Ensemble
from cbmtune.cbm.plugins import require_consent
from cbmtune.cbm.saved.model import Model
from cbmtune.cbm.saved.refit import assemble
from cbmtune.cbm.training.features import FeatureCache
from cbmtune.cluster.errors import UserError
from cbmtune.datasets.dataset import Dataset, open_dataset
from cbmtune.datasets.shifts.shift import Shift
from cbmtune.tuning.api import site_data
from cbmtune.tuning.api.site_data import NameMaps
from cbmtune.tuning.state.leaderboard import LEADERS
from cbmtune.tuning.state.run import Run
from cbmtune.tuning.worker.fold_models import CrossValidatedModel


@dataclass(frozen=True)
class Subjects:
    """A data set in the model's terms, with the calibrated prediction for each subject."""

    dataset: Dataset
    shown: Array
    """[n] whether the subject is served. The others have no prediction."""
    prediction: Prediction
    notes: list[str]
    """What a reader must know to judge these answers."""
    folds: Array | None = None
    """[n] the member of the model that answers for each subject. If None, all do."""


def open_run(run: Run, id: str | None, trust: bool) -> tuple[Model, Subjects]:
    """The ensemble of a configuration's fold models, and the subjects that they held out."""
    validated = CrossValidatedModel.of(run, id, dataset := run.dataset())
    config = validated.result.config
    pretrained = run.pretrained(config)
    require_consent([config.model, pretrained.architecture], trust, run.store.uri)
    require_images(config)
    if not validated.has_weights:
        raise UserError(
            f"{run.spec.out} has no fold weights of {id}: a run keeps those of its {LEADERS} best "
            "concept models. Choose one, or `train` this one and serve the model."
        )
    decision, _ = validated.decision()
    inputs = FeatureCache(dataset, run.precision, default_device())
    trained = list(validated.folds(inputs))
    members = [(fold.weights, fold.bottleneck.scale) for fold in trained]
    model = assemble(config, inputs, pretrained, members)
    card = model.card.model_copy(update={"decision": decision, "ensemble": True})

    schema, folds = dataset.schema, np.full(len(dataset), -1)
    classes = np.zeros((len(dataset), len(schema.classes)))
    concepts = np.zeros((len(dataset), trained[0].bottleneck.logits.concepts.shape[1]), np.float32)
    # Repeated cross-validation holds a subject out several times, and the first one counts.
    for number, fold in reversed(list(enumerate(trained))):
        own, held = Ensemble([fold.bottleneck], decision).predict(), fold.subjects
        folds[held], classes[held], concepts[held] = number, own.classes, own.concepts
    notes = ["Each subject is answered by the fold model that did not train on it."]
    if hidden := (folds < 0).sum():
        notes.append(f"{hidden:,} subjects that no fold held out are not shown.")
    held_out = Subjects(dataset, folds >= 0, Prediction(classes, concepts), notes, folds)
    # A case then gets the answer that the gallery lists, which is the run's own.
    return replace(model, card=card).in_training_precision(), held_out


def out_of_fold(held_out: Subjects, data: str, split: str | None) -> Subjects | None:
    """The held-out subjects in a split of the run's own data. None for other or sealed data."""
    asked, own = _open_split(data, split), held_out.dataset
    is_own = asked.uri == own.uri or asked.fingerprint == own.fingerprint
    if not is_own or split in asked.sealed_splits:
        return None
    if not (shown := held_out.shown & np.isin(own.ids, asked.ids)).any():
        raise UserError(f"No fold held out a subject of the {split} split. Choose another.")
    return replace(held_out, dataset=replace(own, split=asked.split), shown=shown)


def _open_split(data: str, split: str | None) -> Dataset:
    dataset = open_dataset(data, split or "development")
    if split == "all" and dataset.sealed_splits:
        raise UserError(
            f"--split all would show sealed subjects of {data}. Ask for those by name, as in "
            f"--split {dataset.sealed_splits[0]}."
        )
    return dataset


def open_subjects(model: Model, data: str, split: str | None, names: NameMaps | None) -> Subjects:
    """The development subjects of a data set, or the split that is named, answered by `model`."""
    scored = site_data.scored_data(model, _open_split(data, split), names, True, Shift())
    notes = []
    if scored.seen_left_out:
        notes.append(f"{scored.seen:,} subjects whose images the model trained on are not shown.")
    elif scored.seen:
        notes.append(
            f"The model trained on the images of {scored.seen:,} of these subjects, so it does "
            "better here than on new ones. For held-out answers, serve its run with its own data."
        )
    if scored.unlike:
        notes.append(f"{scored.unlike:,} subjects have masks or views unlike the training data's.")
    prediction = site_data.predictions(model, scored.dataset)
    return Subjects(
        scored.dataset, np.ones(len(scored.dataset), bool), prediction, notes + scored.unmatched
    )


def training_data(model: Model) -> str | None:
    """Where the model's training data is, if it is on this machine and unchanged."""
    data = model.card.data
    try:
        local = not data.uri.startswith("s3://")
        return (
            data.uri if local and open_dataset(data.uri).fingerprint == data.fingerprint else None
        )
    except UserError:
        return None


def require_images(config: Config) -> None:
    if config.kind.oracle:
        raise UserError(
            f"{config.model} reads recorded concepts and no image. Serve another model."
        )


def fold_model(model: Model, fold: int) -> Model:
    """One member of an ensemble, as a model of its own."""
    card = model.card.model_copy(update={"scales": model.card.scales[fold : fold + 1]})
    return replace(model, card=card, members=model.members[fold : fold + 1])
