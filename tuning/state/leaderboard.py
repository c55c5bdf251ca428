"""Each configuration's status and scores, derived from the ledger's entries alone."""

from collections import defaultdict
from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, get_args

import numpy as np

from cbmtune.cbm.config import Config
from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.registry import Value
from cbmtune.tuning.state.ledger import Fit, Ledger, Proposal, Role
from cbmtune.tuning.state.pooled_scores import with_pooled_concepts
from cbmtune.tuning.state.run import Run

Status = Literal["complete", "running", "pruned", "failed"]
STATUSES: tuple[Status, ...] = get_args(Status)
LEADERS = 3
"""How many of the best configurations keep their fold weights and whole predictions."""


@dataclass(frozen=True)
class TrialResult:
    """One configuration, with the fits that it has so far."""

    proposal: Proposal
    keys: tuple[str, ...]
    """The key of the fit that gives each fold's score."""
    concept_keys: tuple[str, ...]
    """The key of each fold's concept stage. Joint training has none."""
    listed: tuple[int, ...]
    """The epoch counts that it may choose from."""
    fits: tuple[Fit, ...]
    """The fits of `keys` that have ended with scores, in the order of their folds."""
    cause: str
    """Why it failed, if it did."""

    @property
    def finalist(self) -> bool:
        return self.proposal.role == "finalist"

    @property
    def config(self) -> Config:
        return self.proposal.config

    @property
    def name(self) -> str:
        """The name of its row in a table of settings, or else of its variant."""
        return self.proposal.row or self.config.variant + " (fine-tuned)" * self.finalist

    @property
    def settings(self) -> dict[str, Value]:
        """Its settings, with the epoch count that the fold mean chose."""
        settings = self.config.settings()
        return settings | ({"epochs": self.epoch} if self.fits and "epochs" in settings else {})

    @cached_property
    def status(self) -> Status:
        if self.cause:
            return "failed"
        if any(fit.status == "pruned" for fit in self.fits):
            return "pruned"
        if len(self.fits) == len(self.keys):
            return "complete"
        return "pruned" if self.proposal.raced_out and self.fits else "running"

    @property
    def may_go_on(self) -> bool:
        """Whether it would train further if there were more time."""
        return self.status == "running" or any(fit.status == "stopped" for fit in self.fits)

    @property
    def ranks(self) -> bool:
        """Whether it can win: it is a complete concept model."""
        return self.status == "complete" and self.config.kind.competes

    @cached_property
    def scored(self) -> tuple[int, ...]:
        """The epochs at which all its finished folds have a score."""
        return (
            tuple(sorted(set.intersection(*(set(f.epochs) for f in self.fits))))
            if self.fits
            else ()
        )

    @cached_property
    def candidates(self) -> tuple[int, ...]:
        """The listed epochs that it reached, and the one at which it was stopped."""
        return tuple(e for e in self.scored if e in self.listed or e == self.scored[-1])

    @cached_property
    def epoch(self) -> int:
        """The epoch count with the best fold mean, the same for all folds."""
        return max(self.candidates, key=lambda epoch: float(self.objectives(epoch).mean()))

    @cached_property
    def objective(self) -> float:
        return float(self.objectives(self.epoch).mean())

    def objectives(self, epoch: int) -> Array:
        """The objective of each finished fold at this epoch."""
        return np.array([fit.objective[fit.epochs.index(epoch)] for fit in self.fits])

    def scores(self, metric: str, epoch: int | None = None) -> Array:
        """A metric of each finished fold, at the chosen epoch unless another is given."""
        return np.array([f.scores[metric][f.epochs.index(epoch or self.epoch)] for f in self.fits])


class Leaderboard:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.all: dict[str, TrialResult] = {}
        self.open: dict[str, TrialResult] = {}
        """The configurations that have not ended, by id like `all`."""
        self.leaders: list[TrialResult] = []
        self.fits: dict[str, Fit] = {}
        self._users: defaultdict[str, set[str]] = defaultdict(set)

    def propose(self, proposal: Proposal) -> TrialResult:
        """Add a configuration, or replace its record."""
        config, folds = proposal.config, range(self.run.folds)
        *concept_keys, keys = (
            tuple(self.run.key(config, s, f) for f in folds) for s in config.stages
        )
        for key in sum(concept_keys, keys):
            self._users[key].add(proposal.id)
        return self._derive(proposal, keys, concept_keys[0] if concept_keys else ())

    def enter(self, fits: Iterable[Fit]) -> list[TrialResult]:
        """Count these fits, and give the configurations that were running and use one of them."""
        self.fits |= (new := {fit.key: fit for fit in fits})
        return self._update(new)

    def forget(self, keys: Iterable[str]) -> None:
        """Count these fits no longer."""
        self._update([self.fits.pop(key).key for key in keys])

    def snapshot(self) -> "Leaderboard":
        """A copy that another thread can read while the search goes on."""
        frozen = copy(self)
        frozen.all, frozen.open, frozen.fits = dict(self.all), dict(self.open), dict(self.fits)
        return frozen

    def ranked(self) -> list[TrialResult]:
        """Complete concept models, best first. References follow, and then all the others."""
        return sorted(
            self.all.values(), key=lambda s: (not s.ranks, STATUSES.index(s.status), *_rank(s))
        )

    def count(self, status: Status) -> int:
        return sum(result.status == status for result in self.all.values())

    def _update(self, keys: Iterable[str]) -> list[TrialResult]:
        touched = {id_ for key in keys for id_ in self._users[key]}
        before = sorted((self.all[id_] for id_ in touched), key=lambda s: s.proposal.number)
        after = [self._derive(s.proposal, s.keys, s.concept_keys) for s in before]
        return [new for old, new in zip(before, after, strict=True) if old.status == "running"]

    def _derive(
        self, proposal: Proposal, keys: tuple[str, ...], concept_keys: tuple[str, ...]
    ) -> TrialResult:
        entries = [self.fits[key] for key in (*concept_keys, *keys) if key in self.fits]
        cause = next((f"fold {fit.fold}: {fit.cause}" for fit in entries if fit.cause), "")
        fits = tuple(fit for fit in entries if fit.stage != "concepts" and not fit.cause)
        fits = with_pooled_concepts(fits, self.run.spec.concept_weight)
        result = TrialResult(proposal, keys, concept_keys, self._listed(proposal), fits, cause)
        self.all[proposal.id] = result
        if result.status == "running":
            self.open[proposal.id] = result
        else:
            self.open.pop(proposal.id, None)
        if any(leader.proposal.id == proposal.id for leader in self.leaders):
            self.leaders = [other for other in self.ranked()[:LEADERS] if other.ranks]
        elif result.ranks:
            self.leaders = sorted([*self.leaders, result], key=_rank)[:LEADERS]
        return result

    def _listed(self, proposal: Proposal) -> tuple[int, ...]:
        config = proposal.config
        if proposal.role == "finalist":  # From 1, so that stopped folds have an epoch in common.
            return tuple(sorted({round(n) for n in np.geomspace(1, config.epochs, 10)}))
        return (1,) if config.kind.solver else self.run.spaces[proposal.row].listed("epochs")


def read_leaderboard(run: Run, *, only: str | None = None, verify: bool = False) -> Leaderboard:
    """Build a run's leaderboard from its ledger.

    With `only`, the fits are read of just the configurations whose id starts so. `verify` is
    that of `Ledger.fits`.
    """
    ledger, leaderboard, variants = Ledger(run.store), Leaderboard(run), set()
    for proposal in ledger.proposals():
        if "role" not in proposal.model_fields_set:
            role = _earlier_role(run, proposal.config, proposal.config.variant not in variants)
            proposal = proposal.model_copy(update={"role": role})
        variants.add(proposal.config.variant)
        if proposal.id.startswith(only or ""):
            leaderboard.propose(proposal)
    keys = [key for result in leaderboard.all.values() for key in result.keys] if only else None
    leaderboard.enter(ledger.fits(keys, verify))
    return leaderboard


def _earlier_role(run: Run, config: Config, first_of_variant: bool) -> Role:
    """The role of a proposal that was stored before roles were."""
    if run.finalists and config.finetune != "none":
        return "finalist"
    if any(changes["model"] == config.model for changes in run.references):
        return "reference"
    return "paper" if first_of_variant and run.spec.sampler != "grid" else "sampled"


def _rank(result: TrialResult) -> tuple[float, int]:
    return -result.objective if result.status == "complete" else 0, result.proposal.number
