"""The inputs of a target stage: its concept stage's logits and side values, for all subjects.

With a frozen encoder they are computed anew from the stage's weights, which takes one pass over
cached features and spares the run an array of subjects × concepts for every fold and epoch count.
With a trained encoder that pass would be slow, so they are stored while a target stage needs them.
"""

from collections.abc import Sequence
from contextlib import suppress

from safetensors import SafetensorError
from safetensors.torch import load

from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.stages import restore, target_inputs
from cbmtune.cbm.training.features import FeatureCache
from cbmtune.tuning.search.tasks import FitRequest
from cbmtune.tuning.state import artifacts
from cbmtune.tuning.state.ledger import DamagedError, Ledger, unpack
from cbmtune.tuning.state.run import Run
from cbmtune.tuning.worker.fold_models import fold_member


def concept_logits(run: Run, requests: Sequence[FitRequest], inputs: FeatureCache) -> list[Array]:
    """The inputs of each of these target fits. Those on one concept stage get the same array."""
    names = [artifacts.weights_name(r.concept_key, r.config.concept_epochs) for r in requests]
    distinct = dict(zip(names, requests, strict=True))
    logits = {name: _logits(run, request, name, inputs) for name, request in distinct.items()}
    return [logits[name] for name in names]


def _logits(run: Run, request: FitRequest, weights: str, inputs: FeatureCache) -> Array:
    config = request.config
    if config.finetune != "none":
        with suppress(FileNotFoundError, DamagedError):
            name = artifacts.predictions_name(request.concept_key, config.concept_epochs)
            return unpack(run.store, name)[1]["logits"]
    member = fold_member(run, config, request.fold)
    try:
        stored = load(run.store.read(weights))
    except (FileNotFoundError, SafetensorError):
        Ledger(run.store).forget(request.concept_key)
        raise DamagedError(
            f"{run.spec.out}/{weights} is missing or damaged. Run the sweep again to redo it."
        ) from None
    return target_inputs(restore(member, "concepts", inputs, run.pretrained(config), [stored]))[0]
