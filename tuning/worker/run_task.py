"""What a trial actor does with a task. It keeps the run's data in memory between tasks."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from cbmtune.cbm.devices import CPU, cuda_device, is_gpu_busy, is_out_of_memory
from cbmtune.cbm.evaluation.scoring import Scorer
from cbmtune.cbm.training.features import FeatureCache
from cbmtune.cluster.errors import StorageError, UserError
from cbmtune.tuning.search.tasks import FeatureTask, FitTask, InterventionTask, Outcome, Task
from cbmtune.tuning.state.run import Run
from cbmtune.tuning.worker import gpu_memory
from cbmtune.tuning.worker.fit_loop import FitLoop
from cbmtune.tuning.worker.fold_models import CrossValidatedModel
from cbmtune.tuning.worker.intervention_curves import store_curves

_WAY_OUT = "Mend or remove that node, or keep the sweep on CPUs with resources.gpus=0."
_warm: dict[object, tuple[FeatureCache, dict[object, Scorer]]] = {}


class _OutOfTimeError(Exception):
    """Ends a task that is still preparing its inputs. What it has cached stays."""


def run_task(task: Task, report: Callable[[str], None] = lambda _: None) -> Outcome:
    """Do a task, and `report` its progress now and then. An error ends only the task.

    It raises only if the GPU can no longer be used, which makes Tune replace the actor.
    """
    torch.set_num_threads(task.resources.threads)
    try:
        device = cuda_device() if task.resources.gpus else CPU
    except (RuntimeError, AssertionError) as error:
        if is_gpu_busy(error) and task.resources.gpus < 1:
            return Outcome(out_of_memory=True)
        return Outcome(fatal=f"torch cannot use the GPU: {_one_line(error)}. {_WAY_OUT}")
    gpu_memory.limit(device, task.resources.gpus)
    try:
        outcome = _do(task, device, report)
        return replace(outcome, gpu_memory=gpu_memory.peak(device))
    except _OutOfTimeError:
        return Outcome()
    except StorageError as error:
        return Outcome(fatal=str(error))
    except Exception as error:
        gpu_memory.require_alive(device)
        if is_out_of_memory(error):
            outcome = Outcome(out_of_memory=True)
        elif isinstance(error, UserError):
            return Outcome(error=_one_line(error))
        else:
            logging.getLogger(__name__).exception("%r failed", task)
            return Outcome(error=f"{type(error).__name__}: {_one_line(error)}")
    _warm.clear()  # Only now has the traceback let go of the task's tensors.
    gpu_memory.release(device)
    return outcome


def _do(task: Task, device: torch.device, report: Callable[[str], None]) -> Outcome:
    deadline = time.monotonic() + task.seconds_left

    def on_progress(phase: str, done: int, total: int) -> None:
        report(f"{phase} {done / total:.0%}")
        if time.monotonic() > deadline:
            raise _OutOfTimeError

    inputs, scorer = _data(task.run, device)
    inputs.on_progress = on_progress
    inputs.shared = task.run.shared_features if task.shares_features else None
    if isinstance(task, FeatureTask):
        size = inputs.extract(task.config, task.run.pretrained(task.config), task.part, task.parts)
        return Outcome(row_size=size, columns=len(inputs.dataset.schema.columns))
    if isinstance(task, InterventionTask):
        report("intervention curves")
        store_curves(CrossValidatedModel.of(task.run, task.config_id, inputs.dataset), inputs)
    return _fit(task, inputs, scorer, report) if isinstance(task, FitTask) else Outcome()


def _fit(
    task: FitTask, inputs: FeatureCache, scorer: Scorer, report: Callable[[str], None]
) -> Outcome:
    loop = FitLoop(task, inputs, scorer)
    members, restored = list(loop.running), loop.stack.epoch
    parameters, views = loop.run(report), np.diff(inputs.dataset.offsets)
    split = task.run.read_split()
    images = sum(
        (len(each.fit.losses) - restored) * views[split.training(each.fit.fold)].sum()
        for each in members
    )
    return Outcome(parameters, images=0 if task.stage == "target" else int(images))


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300].rstrip(".")


def _data(run: Run, device: torch.device) -> tuple[FeatureCache, Scorer]:
    """The searches of a nested run share the features, and each has a scorer for its folds."""
    key = run.spec.data, run.fingerprint, run.precision, device
    try:
        if key not in _warm:
            _warm.clear()
            gpu_memory.release(device)
            _warm[key] = FeatureCache(run.dataset(), run.precision, device), {}
        (inputs, scorers), folds = _warm[key], (run.folds_digest, run.pools_concepts)
        if folds not in scorers:
            scorers.clear()
            scorers[folds] = Scorer(inputs.dataset, run.read_folds(), run.pools_concepts)
    except UserError as error:  # No fault of a configuration's, so it must fail none.
        raise StorageError(str(error)) from error
    return inputs, scorers[folds]
