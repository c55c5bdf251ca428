"""One task's stack, from its first epoch or its checkpoint to its entries in the ledger."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.evaluation.scoring import Scorer, objective
from cbmtune.cbm.saved.model import serialise
from cbmtune.cbm.training.batches import Member
from cbmtune.cbm.training.features import FeatureCache
from cbmtune.cbm.training.stack import Stack
from cbmtune.tuning.search.pruners import HALVING, score_at
from cbmtune.tuning.search.tasks import Task
from cbmtune.tuning.state import artifacts
from cbmtune.tuning.state.ledger import Fit, Ledger, at_once, pack
from cbmtune.tuning.worker.checkpoints import Checkpoints, RunningFit
from cbmtune.tuning.worker.validation import Validation, validate


class FitLoop:
    """`entered` collects the keys that have reached the ledger.

    A finalist settles: out of time, it counts with the epochs that it has, until a resume.
    """

    def __init__(self, task: Task, inputs: FeatureCache, scorer: Scorer, entered: set[str]) -> None:
        self.task, self.scorer, self.entered = task, scorer, entered
        self.store, self.schema = task.run.store, inputs.dataset.schema
        self.ledger = Ledger(self.store)
        self.deadline = time.monotonic() + task.seconds_left
        self.live = [
            RunningFit(o, Fit(key=o.key, stage=task.stage, fold=o.fold)) for o in task.requests
        ]
        self.everyone = np.arange(len(inputs.dataset))
        self.wide = len(self.schema.classes) + len(self.schema.columns) > artifacts.WIDE
        self.stack = self._build(inputs)
        self.time_limited = task.run.is_finalist(task.requests[0].config)
        self.checkpoints = Checkpoints(self.store)
        self.checkpoints.restore(self.stack, self.live)
        self.saved = self.clock = time.monotonic()

    def run(self) -> int:
        """Train until done or out of time. Gives the number of parameters in a member's heads."""
        parameters = sum(p[0].numel() for p in self.stack.heads.parameters())
        while self.live:
            for _ in self.stack.steps():
                if not self._carry_on():
                    return parameters
            self._end_epoch()
            if self.live and not self._carry_on():
                return parameters
        self.checkpoints.clear()
        return parameters

    def _build(self, inputs: FeatureCache) -> Stack:
        task, run = self.task, self.task.run
        parts = {
            fold: run.read_split().training(fold)
            for fold in {request.fold for request in task.requests}
        }
        members = [Member(o.config, parts[o.fold], run.fold_seed(o.fold)) for o in task.requests]
        pretrained = run.pretrained(members[0].config)
        if task.stage != "target":
            return Stack.on_views(members, task.stage, inputs, pretrained)
        names = [f"logits.{request.config.concept_epochs}" for request in task.requests]
        keys = list({request.concept_key for request in task.requests})
        read = at_once(self.store, lambda key: self.ledger.arrays(key, names.__contains__), keys)
        concepts = [
            read[keys.index(o.concept_key)][n] for o, n in zip(task.requests, names, strict=True)
        ]
        return Stack.on_concepts(members, inputs, concepts)

    def _end_epoch(self) -> None:
        epoch, now, losses = self.stack.epoch, time.monotonic(), self.stack.losses()
        seconds, self.clock = (now - self.clock) / len(self.live), now
        for live, loss in zip(self.live, losses, strict=True):
            live.update(losses=(*live.fit.losses, loss), seconds=live.fit.seconds + seconds)
        sound = list(map(math.isfinite, losses))
        last = self.time_limited and now + seconds > self.deadline
        listed = last or epoch in self.task.epochs
        if listed or epoch in self.task.rungs:
            sound = [a and b for a, b in zip(sound, self._score(epoch), strict=True)]
        ended = [live for live, finite in zip(self.live, sound, strict=True) if not finite]
        for live in ended:
            live.update(status="diverged", cause=f"diverged in epoch {epoch}. Lower the rate")
        folds: defaultdict[str, list[RunningFit]] = defaultdict(list)
        for live in self.live:
            if all(live.request.config_id != diverged.request.config_id for diverged in ended):
                folds[live.request.config_id].append(live)
        if listed and self.stack.plan.config.recipe.competes:
            self._keep(epoch, list(folds.values()))
        if epoch in self.task.rungs:
            for config_id in self._halve(epoch, folds):
                for live in folds.pop(config_id):
                    live.update(status="pruned")
                    ended.append(live)
        if epoch == self.task.epochs[-1]:
            ended += [live for config_id in list(folds) for live in folds.pop(config_id)]
        at_once(self.store, self._enter, ended)
        self._continue_with(
            [i for i, live in enumerate(self.live) if live.request.config_id in folds]
        )
        if last:
            self.deadline = now

    def _score(self, epoch: int) -> list[bool]:
        """Record every member's answers, and say whose are finite."""
        if self.task.stage == "concepts":
            answers = self.stack.predict([self.everyone] * len(self.live))
            for live, logits in zip(self.live, answers, strict=True):
                live.arrays[f"logits.{epoch}"] = np.hstack([logits.concepts, logits.side])
                live.update(epochs=(*live.fit.epochs, epoch))
            return [logits.finite for logits in answers]
        folds = [live.request.fold for live in self.live]
        validations = validate(self.stack, folds, self.scorer, self.task.run.spec)
        for live, validation in zip(self.live, validations, strict=True):
            if validation:
                self._record(live, validation, epoch)
        return list(map(bool, validations))

    def _record(self, live: RunningFit, validation: Validation, epoch: int) -> None:
        spec, prediction, measured = self.task.run.spec, validation.prediction, validation.measured
        goal, fit = objective(measured, spec.metric, spec.concept_weight), live.fit
        live.update(
            epochs=(*fit.epochs, epoch),
            objective=(*fit.objective, float(goal.value)),
            scores={n: (*fit.scores.get(n, ()), float(m.value)) for n, m in measured.items()},
        )
        if self.wide:
            self._forget_predictions(live)
        live.arrays |= {
            f"metric.{epoch}": measured[spec.metric].influence.astype(np.float32),
            f"objective.{epoch}": goal.influence.astype(np.float32),
            f"classes.{epoch}": prediction.classes,
            f"concepts.{epoch}": prediction.concepts,
        }

    def _forget_predictions(self, live: RunningFit) -> dict[str, Array]:
        names = [name for name in live.arrays if name.startswith(("classes.", "concepts."))]
        return {name: live.arrays.pop(name) for name in names}

    def _keep(self, epoch: int, configurations: Sequence[list[RunningFit]]) -> None:
        """Store the weights of every fit whose configuration could lead at this epoch."""
        files = {}
        for folds in configurations:
            if self.task.stage != "concepts" and len(folds) == self.task.run.folds:
                means = _fold_means(folds)
                earlier = (mean for at, mean in means.items() if at in self.task.epochs)
                if means[epoch] < max(self.task.keep_threshold, *earlier):
                    continue
            for live in folds:
                key, member = (
                    live.request.key,
                    next(i for i, x in enumerate(self.live) if x is live),
                )
                files[artifacts.weights_name(key, epoch)] = serialise(self.stack.weights(member))
                if self.wide and self.task.stage != "concepts":
                    files[artifacts.predictions_name(key, epoch)] = pack(
                        "{}", self._forget_predictions(live)
                    )
        at_once(self.store, lambda file: self.store.write(*file), files.items())

    def _halve(self, epoch: int, configurations: dict[str, list[RunningFit]]) -> list[str]:
        """The configurations that stop at this rung."""
        entrants = {
            config_id: score_at(epoch, _fold_means(folds), self.task.epochs)
            for config_id, folds in configurations.items()
            if len(folds) == self.task.run.folds
        }
        everyone = [*self.task.rungs[epoch], *entrants.values()]
        return [
            config_id
            for config_id, own in entrants.items()
            if configurations[config_id][0].request.prunable and not HALVING.survives(own, everyone)
        ]

    def _enter(self, live: RunningFit) -> None:
        if self.wide:
            self._forget_predictions(live)
        self.ledger.enter(live.fit, {} if live.fit.cause else live.arrays)
        self.entered.add(live.request.key)

    def _continue_with(self, members: list[int]) -> None:
        self.live = [self.live[member] for member in members]
        if members:
            self.stack = self.stack.only(members)

    def _carry_on(self) -> bool:
        """Write a checkpoint if one is due, and say whether there is time for another step."""
        now = time.monotonic()
        if now > min(self.deadline, self.saved + self.task.run.spec.checkpoint_seconds):
            self.checkpoints.save(self.stack, self.live)
            self.saved = time.monotonic()
        if now > self.deadline and self.time_limited:
            for live in (live for live in self.live if live.fit.epochs):
                live.update(status="stopped")
                self._enter(live)
        return now <= self.deadline


def _fold_means(folds: Sequence[RunningFit]) -> dict[int, float]:
    """A configuration's mean objective at each epoch scored so far."""
    in_order = sorted(folds, key=lambda live: live.request.fold)
    by_epoch = zip(*(live.fit.objective for live in in_order), strict=True)
    return {e: float(np.mean(v)) for e, v in zip(folds[0].fit.epochs, by_epoch, strict=True)}
