"""What a trial actor does with a task. It keeps the run's data warm between tasks."""

import logging

import numpy as np
import torch

from cbmtune.cbm.evaluation.scoring import Scorer
from cbmtune.cbm.training.features import FeatureCache
from cbmtune.cbm.training.stack import default_device
from cbmtune.cluster.errors import StorageError, UserError
from cbmtune.tuning.api.interventions import store_curves
from cbmtune.tuning.search.tasks import FitTask, InterventionTask, Outcome, Task
from cbmtune.tuning.state.run import Run
from cbmtune.tuning.worker.fit_loop import FitLoop
from cbmtune.tuning.worker.fold_models import CrossValidatedModel

_CUDA_CONTEXT_BYTES = 2**30
_warm: dict[object, tuple[FeatureCache, Scorer]] = {}


def run_task(task: Task) -> Outcome:
    """Make the task's fits and enter them in the ledger. An error ends only the task."""
    device = default_device() if task.share.gpus else torch.device("cpu")
    torch.set_num_threads(task.share.cpus)
    try:
        if isinstance(task, InterventionTask):
            return _intervene(task, device)
        assert isinstance(task, FitTask)
        return _attempt(task, device)
    except StorageError as error:
        return Outcome(fatal=str(error))


def _intervene(task: InterventionTask, device: torch.device) -> Outcome:
    """The report says how to get curves that could not be made here."""
    inputs, _ = _data(task.run, device)
    try:
        store_curves(CrossValidatedModel.of(task.run, task.config_id, inputs.dataset), inputs)
    except Exception:
        logging.getLogger(__name__).exception("%r failed", task)
    return Outcome()


def _attempt(task: FitTask, device: torch.device) -> Outcome:
    if device.type == "cuda":
        # Ray's fractions do not limit memory. With this, the trial that overruns is what fails.
        torch.cuda.set_per_process_memory_fraction(task.share.gpus)
        torch.cuda.reset_peak_memory_stats()
    try:
        parameters, images = _fit(task, *_data(task.run, device))
    except torch.OutOfMemoryError:
        return Outcome(out_of_memory=True)
    except StorageError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        if not isinstance(error, UserError):
            logging.getLogger(__name__).exception("%r failed", task)
            cause = f"{type(error).__name__}: {cause}"
        return Outcome(error=cause)
    if device.type == "cpu":
        return Outcome(parameters, images=images)
    held = torch.cuda.max_memory_reserved() + _CUDA_CONTEXT_BYTES
    return Outcome(parameters, held / torch.cuda.get_device_properties(device).total_memory, images)


def _fit(task: FitTask, inputs: FeatureCache, scorer: Scorer) -> tuple[int, int]:
    """Gives the parameters in a member's heads, and the views that all members trained on."""
    fitting = FitLoop(task, inputs, scorer)
    members, restored = list(fitting.running), fitting.stack.epoch
    parameters, views = fitting.run(), np.diff(inputs.dataset.offsets)
    split = task.run.read_split()
    images = sum(
        (len(each.fit.losses) - restored) * views[split.training(each.fit.fold)].sum()
        for each in members
    )
    return parameters, 0 if task.stage == "target" else int(images)


def _data(run: Run, device: torch.device) -> tuple[FeatureCache, Scorer]:
    key = (
        run.spec.data,
        run.fingerprint,
        run.folds_digest,
        run.pools_concepts,
        run.precision,
        device,
    )
    if key not in _warm:
        try:
            dataset, folds = run.dataset(), run.read_folds()
        except UserError as error:  # No fault of a configuration's, so it must fail none.
            raise StorageError(str(error)) from error
        _warm.clear()
        scorer = Scorer(dataset, folds, run.pools_concepts)
        _warm[key] = FeatureCache(dataset, run.precision, device), scorer
    return _warm[key]
