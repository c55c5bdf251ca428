"""One task's stack, from its first epoch or its checkpoint to its entries in the ledger."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from functools import partial

import numpy as np

from cbmtune.cbm.evaluation.scoring import Scorer
from cbmtune.cbm.saved.model import serialise
from cbmtune.cbm.stages import start_stage, target_inputs
from cbmtune.cbm.training.features import FeatureCache
from cbmtune.cbm.training.stack import Stack
from cbmtune.cluster.runtime.preemption import checkpoint_requested
from cbmtune.tuning.search.pruners import Curve
from cbmtune.tuning.search.rescoring import scored
from cbmtune.tuning.search.tasks import FitTask
from cbmtune.tuning.state import artifacts
from cbmtune.tuning.state.leaderboard import merit
from cbmtune.tuning.state.ledger import Fit, Ledger, at_once, pack
from cbmtune.tuning.state.pooled_scores import with_pooled_concepts
from cbmtune.tuning.worker.background_writer import BackgroundWriter, snapshot
from cbmtune.tuning.worker.checkpoints import Checkpoints, RunningFit
from cbmtune.tuning.worker.concept_logits import concept_logits
from cbmtune.tuning.worker.fold_models import fold_member
from cbmtune.tuning.worker.validation import Validation, validate


class FitLoop:
    """Trains, scores, prunes and checkpoints a stack. `running` has a fit for each member."""

    def __init__(self, task: FitTask, inputs: FeatureCache, scorer: Scorer) -> None:
        self.task, self.scorer, self.store = task, scorer, task.run.store
        self.deadline = time.monotonic() + min(task.seconds_left, task.turn_seconds)
        self.running = [
            RunningFit(request, Fit(key=request.key, stage=task.stage, fold=request.fold))
            for request in task.requests
        ]
        self.wide = artifacts.is_wide(inputs.dataset)
        self.unwritten: dict[RunningFit, dict[str, Callable[[], bytes]]] = {}
        """Each fit's files from its best epoch so far. A better epoch spares writing them."""
        self.stack = self._build(inputs)
        self.writer = BackgroundWriter()
        self.checkpoints = Checkpoints(self.store, self.writer)
        self.checkpoints.restore(self.stack, self.running)
        self.saved = self.clock = time.monotonic()

    def run(self, report: Callable[[str], None]) -> int:
        """Train until done or out of time. Gives the number of parameters in a member's heads."""
        parameters = sum(p[0].numel() for p in self.stack.heads.parameters())
        with closing(self.writer):
            self._train(report)
            self.writer.wait()
        return parameters

    def _train(self, report: Callable[[str], None]) -> None:
        name = repr(self.task)
        while self.running:
            epoch = f"{name}: epoch {self.stack.epoch + 1}/{self.task.epochs[-1]}"
            report(epoch)
            for _ in self.stack.steps():
                report(f"{epoch}, step {self.stack.step}/{max(self.stack.lengths)}")
                if not self._carry_on():
                    return
            self._end_epoch()
            if self.running and not self._carry_on():
                return
        self.checkpoints.clear()

    def _build(self, inputs: FeatureCache) -> Stack:
        task, run = self.task, self.task.run
        members = [fold_member(run, request.config, request.fold) for request in task.requests]
        concepts = partial(concept_logits, run, task.requests, inputs)
        return start_stage(members, task.stage, inputs, run.pretrained(members[0].config), concepts)

    def _end_epoch(self) -> None:
        task, epoch, now = self.task, self.stack.epoch, time.monotonic()
        seconds, self.clock = (now - self.clock) / len(self.running), now
        for each, loss in zip(self.running, self.stack.losses(), strict=True):
            each.update(losses=(*each.fit.losses, loss), seconds=each.fit.seconds + seconds)
        out_of_time = task.time_limited and now + seconds > self.deadline
        listed = out_of_time or epoch in task.epochs
        ended = [each for each in self.running if not math.isfinite(each.fit.losses[-1])]
        if scores := listed or epoch in task.rungs.earlier:
            ended = list(dict.fromkeys(ended + self._score(epoch)))
        for each in ended:
            each.update(status="diverged", cause=f"diverged in epoch {epoch}. Lower the rate")
        folds: defaultdict[str, list[RunningFit]] = defaultdict(list)
        for each in self.running:
            if all(each.request.config_id != other.request.config_id for other in ended):
                folds[each.request.config_id].append(each)
        whole = (id_ for id_, own in folds.items() if len(own) == task.run.folds)
        ranked = scores and task.stage != "concepts"
        pooled = {id_: self._pooled(folds[id_]) for id_ in whole} if ranked else {}
        curves = {id_: _objectives(fits) for id_, fits in pooled.items()}
        for id_ in task.rungs.losers(epoch, curves, task.epochs):
            for each in folds.pop(id_):
                each.update(status="pruned")
                self.unwritten.pop(each, None)
                ended.append(each)
        if out_of_time:  # After resuming, this epoch no longer counts, and an earlier one may win.
            self._write_files(self.running)
        for id_, own in folds.items() if listed else ():
            self._store_weights(epoch, own, pooled.get(id_, ()))
        going_on = [i for i, each in enumerate(self.running) if each.request.config_id in folds]
        if epoch == task.epochs[-1]:
            ended, going_on = ended + [self.running[member] for member in going_on], []
        self._enter(ended)
        self.running = [self.running[member] for member in going_on]
        if going_on:
            self.stack = self.stack.only(going_on)
        if out_of_time:
            self.deadline = now

    def _score(self, epoch: int) -> list[RunningFit]:
        """Record every member's scores, and give the fits whose predictions are not finite."""
        if self.task.stage == "concepts":
            finite = []
            for each, logits in zip(self.running, target_inputs(self.stack), strict=True):
                each.update(epochs=(*each.fit.epochs, epoch))
                finite.append(bool(np.isfinite(logits).all()))
                if each.request.config.finetune != "none":
                    name = artifacts.predictions_name(each.fit.key, epoch)
                    self.writer.submit(
                        partial(self.store.write, name, pack("{}", {"logits": logits}))
                    )
        else:
            folds = [each.fit.fold for each in self.running]
            validations = validate(self.stack, folds, self.scorer, self.task.run)
            finite = list(map(bool, validations))
            for each, validation in zip(self.running, validations, strict=True):
                if validation:
                    self._record(each, validation, epoch)
        return [each for each, sound in zip(self.running, finite, strict=True) if not sound]

    def _record(self, running: RunningFit, validation: Validation, epoch: int) -> None:
        measured, fit = validation.measured, running.fit
        goal, arrays = scored(measured, self.task.run, running.request.config, epoch)
        gaps = (math.nan,) * len(fit.epochs)  # An earlier version's checkpoint may lack a score.
        running.update(
            epochs=(*fit.epochs, epoch),
            objective=(*fit.objective, goal),
            scores={n: (*fit.scores.get(n, gaps), float(m.value)) for n, m in measured.items()},
            sketches=(*fit.sketches, validation.sketch) if validation.sketch else (),
        )
        running.arrays |= arrays
        predictions = {f"{n}.{epoch}": a for n, a in vars(validation.prediction).items()}
        if self.wide:
            running.wide_predictions = predictions
        else:
            running.arrays |= predictions

    def _store_weights(self, epoch: int, folds: Sequence[RunningFit], whole: Sequence[Fit]) -> None:
        """Store one configuration's weights, unless it is known that they will not be needed.

        That can be known only from its `whole` scores, if all its folds are in this stack.
        """
        task = self.task
        if not (task.stage == "concepts" or folds[0].request.config.kind.competes):
            return
        if curve := {at: merit(whole, at) for fit in whole[:1] for at in fit.epochs}:
            earlier = (mean for at, mean in curve.items() if at < epoch and at in task.epochs)
            if curve[epoch] < task.keep_threshold or any(curve[epoch] <= mean for mean in earlier):
                return
        for each in folds:
            key, weights = each.fit.key, snapshot(self.stack.weights(self.running.index(each)))
            files = {artifacts.weights_name(key, epoch): partial(serialise, weights)}
            if each.wide_predictions:
                files[artifacts.predictions_name(key, epoch)] = partial(
                    pack, "{}", each.wide_predictions
                )
            self.unwritten[each] = dict(files)
        if not curve:
            self._write_files(folds)

    def _write_files(self, fits: Iterable[RunningFit]) -> None:
        files = {name: make for x in fits for name, make in self.unwritten.pop(x, {}).items()}

        def write(name: str) -> None:
            self.store.write(name, files[name]())

        if files:
            self.writer.submit(partial(at_once, self.store, write, files))

    def _enter(self, fits: Sequence[RunningFit]) -> None:
        """Write these fits to the ledger, after the files that belong to them."""
        if not fits:
            return
        self._write_files(fits)
        self.writer.wait()
        ledger = Ledger(self.store)
        at_once(self.store, lambda x: ledger.enter(x.fit, {} if x.fit.cause else x.arrays), fits)

    def _carry_on(self) -> bool:
        """Write a checkpoint if one is due, and say whether there is time for another step."""
        now = time.monotonic()
        due = min(self.deadline, self.saved + self.task.run.spec.checkpoint_seconds)
        if now > due or checkpoint_requested(self.saved):
            self._write_files(self.running)
            self.checkpoints.save(self.stack, self.running)
            self.saved = time.monotonic()
        if now > self.deadline and self.task.time_limited:
            stopped = [each for each in self.running if each.fit.epochs]
            for each in stopped:
                each.update(status="stopped", seconds=each.fit.seconds + now - self.clock)
            self._enter(stopped)
        return now <= self.deadline

    def _pooled(self, folds: Sequence[RunningFit]) -> tuple[Fit, ...]:
        in_order = sorted((each.fit for each in folds), key=lambda fit: fit.fold)
        return with_pooled_concepts(in_order, self.task.run.spec.concept_weight)


def _objectives(fits: Sequence[Fit]) -> Curve:
    by_epoch = zip(*(fit.objective for fit in fits), strict=True)
    return {e: float(np.mean(v)) for e, v in zip(fits[0].epochs, by_epoch, strict=True)}
