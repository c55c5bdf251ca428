"""Where each configuration stands, derived from the ledger's entries alone."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, get_args

import numpy as np

from cbmtune.cbm.config import Config
from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.tuning.state.ledger import Fit, Ledger, Proposal
from cbmtune.tuning.state.run import Run

Status = Literal["complete", "running", "pruned", "failed"]
STATUSES: tuple[Status, ...] = get_args(Status)
LEADERS = 3
"""So many of the best configurations keep their fold weights and whole predictions."""


@dataclass(frozen=True)
class TrialResult:
    proposal: Proposal
    keys: tuple[str, ...]
    """The fit that gives each fold's score."""
    concept_keys: tuple[str, ...]
    """The concept stage under each of those; empty in joint training."""
    listed: tuple[int, ...]
    """The epoch counts that it may choose from."""
    fits: tuple[Fit, ...]
    """Those of `keys` that have scores."""
    cause: str
    """Why it failed, if it did."""
    finalist: bool

    @property
    def config(self) -> Config:
        return self.proposal.config

    @property
    def name(self) -> str:
        """Its row's, or else its variant's."""
        return self.proposal.row or self.config.variant + " (fine-tuned)" * self.finalist

    @cached_property
    def status(self) -> Status:
        if self.cause:
            return "failed"
        if self.proposal.raced_out or any(fit.status == "pruned" for fit in self.fits):
            return "pruned"
        return "complete" if len(self.fits) == len(self.keys) else "running"

    @property
    def may_go_on(self) -> bool:
        return self.status == "running" or any(fit.status == "stopped" for fit in self.fits)

    @property
    def ranks(self) -> bool:
        return self.status == "complete" and self.config.recipe.competes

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
        """[folds done]"""
        return np.array([fit.objective[fit.epochs.index(epoch)] for fit in self.fits])

    def scores(self, metric: str, epoch: int | None = None) -> Array:
        """[folds done] at an epoch; by default, at the chosen one."""
        return np.array([f.scores[metric][f.epochs.index(epoch or self.epoch)] for f in self.fits])


class Leaderboard:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.all: dict[str, TrialResult] = {}
        self.open: dict[str, TrialResult] = {}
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
        """Count these fits, and give the running configurations that they touch."""
        touched: set[str] = set()
        for fit in fits:
            self.fits[fit.key] = fit
            touched |= self._users[fit.key]
        before = sorted((self.all[id_] for id_ in touched), key=lambda s: s.proposal.number)
        after = [self._derive(s.proposal, s.keys, s.concept_keys) for s in before]
        return [new for old, new in zip(before, after, strict=True) if old.status == "running"]

    def ranked(self) -> list[TrialResult]:
        """Those that rank, best first. References follow, and then partial means."""
        return sorted(
            self.all.values(), key=lambda s: (not s.ranks, STATUSES.index(s.status), *_rank(s))
        )

    def count(self, status: Status) -> int:
        return sum(result.status == status for result in self.all.values())

    def _derive(
        self, proposal: Proposal, keys: tuple[str, ...], concept_keys: Sequence[str]
    ) -> TrialResult:
        entries = [self.fits[key] for key in (*concept_keys, *keys) if key in self.fits]
        cause = next((f"fold {fit.fold}: {fit.cause}" for fit in entries if fit.cause), "")
        fits = tuple(fit for fit in entries if fit.stage != "concepts" and not fit.cause)
        listed = self.run.listed_epochs(proposal.config, proposal.row)
        finalist = self.run.is_finalist(proposal.config)
        result = TrialResult(proposal, keys, tuple(concept_keys), listed, fits, cause, finalist)
        self.all[proposal.id] = result
        if result.status == "running":
            self.open[proposal.id] = result
        else:
            self.open.pop(proposal.id, None)
        if result.ranks:
            others = [leader for leader in self.leaders if leader.proposal.id != proposal.id]
            self.leaders = sorted([*others, result], key=_rank)[:LEADERS]
        return result


def read_leaderboard(run: Run, retry: bool = False) -> Leaderboard:
    """Rebuild the standings from the ledger. A `retry` reopens what failed or was stopped."""
    ledger, leaderboard = Ledger(run.store), Leaderboard(run)
    for fit in ledger.fits():
        if retry and fit.status in ("failed", "stopped"):
            ledger.forget(fit.key)
        else:
            leaderboard.enter([fit])
    for proposal in ledger.proposals():
        leaderboard.propose(proposal)
    return leaderboard


def _rank(result: TrialResult) -> tuple[float, int]:
    return -result.objective if result.status == "complete" else 0, result.proposal.number
