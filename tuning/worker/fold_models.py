"""What a run holds of one configuration: its fold models and its out-of-fold predictions."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from safetensors.torch import load

from cbmtune.cbm.config import Config
from cbmtune.cbm.encoders.pretrained import Pretrained
from cbmtune.cbm.evaluation.calibration import Aim, Calibrator
from cbmtune.cbm.evaluation.metrics import METRICS, Array
from cbmtune.cbm.interventions.bottleneck import Bottleneck
from cbmtune.cbm.plugins import code_digest, is_import_path
from cbmtune.cbm.saved.card import Evidence
from cbmtune.cbm.saved.model import Weights
from cbmtune.cbm.saved.rescaling import LogitMoments
from cbmtune.cbm.stages import restore
from cbmtune.cbm.training.batches import Member
from cbmtune.cbm.training.features import FeatureCache
from cbmtune.cluster.errors import UserError
from cbmtune.datasets.dataset import Dataset
from cbmtune.tuning.state import artifacts
from cbmtune.tuning.state.leaderboard import STATUSES, TrialResult, read_leaderboard
from cbmtune.tuning.state.ledger import Ledger
from cbmtune.tuning.state.run import Run
from cbmtune.tuning.state.summary import read_summary


def fold_member(run: Run, config: Config, fold: int) -> Member:
    """The stack member that is this configuration's model on a fold of the run."""
    return Member(config, run.read_split().training(fold), run.fold_seed(fold))


@dataclass(frozen=True)
class FoldModel:
    """One fold's model. `bottleneck` holds its logits for its validation `subjects`."""

    weights: Weights
    bottleneck: Bottleneck
    subjects: Array
    moments: LogitMoments


@dataclass(frozen=True)
class CrossValidatedModel:
    """A complete configuration of a run, with the run's own data."""

    run: Run
    result: TrialResult
    dataset: Dataset

    @classmethod
    def of(cls, run: Run, id: str | None, dataset: Dataset) -> "CrossValidatedModel":
        result = read_leaderboard(run, only=id).all.get(id) if id else None
        if result and result.status == "complete":
            return cls(run, result, dataset)
        raise UserError(
            f"{run.spec.out} has no complete configuration {id}. See `cbm-tune status`."
        )

    def difference(self, config: Config, pretrained: Pretrained) -> str:
        """Why what the run measured does not hold for this configuration; empty if it does."""
        run, result = self.run, self.result
        if self.dataset.fingerprint != run.fingerprint:
            return "its data are not those of the run"
        ours = config.settings()
        theirs = result.config.model_copy(update={"epochs": result.epoch}).settings()
        if changed := [name for name in theirs if ours.get(name) != theirs[name]]:
            return f"it differs from the run's configuration in {', '.join(changed)}"
        digests = {config.encoder: pretrained.digest}
        digests |= {path: code_digest(path) for path in [config.model] if is_import_path(path)}
        # A run of version 0.1 has only the first part of the digest of a user's encoder.
        if not all(
            digest.startswith(run.encoders[name].digest) for name, digest in digests.items()
        ):
            return "its encoder or its code has changed since the run"
        return "" if self.has_predictions else "the run did not keep those of such large data"

    @property
    def has_predictions(self) -> bool:
        """Whether the run has its out-of-fold predictions. With large data, only leaders do."""
        keys, epoch = self.result.keys, self.result.epoch
        names = [artifacts.predictions_name(key, epoch) for key in keys]
        in_ledger = Ledger(self.run.store).arrays(keys[0], f"classes.{epoch}".__eq__)
        return bool(in_ledger) or not artifacts.missing(self.run, names)

    @property
    def has_weights(self) -> bool:
        return not artifacts.missing(self.run, artifacts.weight_files(self.result))

    def folds(self, inputs: FeatureCache, mc_dropout: bool = False) -> Iterator[FoldModel]:
        run, config, everyone = self.run, self.result.config, np.arange(len(self.dataset))
        for fold, subjects in enumerate(run.read_folds()):
            member = fold_member(run, config, fold)
            stages = (
                load(artifacts.read(run, n)) for n in artifacts.weight_names(self.result, fold)
            )
            stack = restore(member, "joint", inputs, run.pretrained(config), stages)
            [logits] = stack.predict([everyone])
            if mc_dropout:  # Its many passes are needed only for the validation subjects.
                [own] = stack.predict([subjects], mc_dropout)
                dropped = np.zeros((len(everyone), own.dropped.shape[1]), np.float32)
                dropped[subjects] = own.dropped
                logits = replace(logits, dropped=dropped)
            weights = {name: tensor.cpu() for name, tensor in stack.weights(0).items()}
            moments = LogitMoments.of(logits.classes[member.subjects])
            yield FoldModel(weights, Bottleneck.of(stack, 0, logits, subjects), subjects, moments)

    def decision(self, aim: Aim | None = None) -> tuple[Calibrator, Evidence]:
        """The calibration and threshold that its out-of-fold predictions give, and its scores."""
        run, result = self.run, self.result
        raw = np.concatenate([own.classes for own in artifacts.read_predictions(run, result)])
        labels = self.dataset.labels[np.concatenate(run.read_folds())]
        decision = Calibrator.fit(raw, labels, aim, run.fades_calibration(result.config))
        calibrated, rates = decision.calibrated(raw), {}
        if decision.threshold is not None:
            right = decision.labels(calibrated) == labels
            rates = {"sensitivity": right[labels == 1], "specificity": right[labels == 0]}
        summary, mean = read_summary(run.store), result.scores(run.spec.metric).mean()
        won = summary.best_id == result.proposal.id
        before, after = (float(METRICS["log_loss"](labels, p).value) for p in (raw, calibrated))
        return decision, Evidence(
            run=run.store.uri,
            id=result.proposal.id,
            folds=run.folds,
            tried=sum(summary.counts[status] for status in STATUSES),
            metric=run.spec.metric,
            raw=None if np.isnan(mean) else float(mean),
            corrected=summary.corrected if won else None,
            interval=summary.interval if won else None,
            no_score=summary.no_score,
            rates={name: float(own.mean()) for name, own in rates.items()},
            log_loss=(before, after),
        )
