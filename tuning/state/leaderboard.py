"""Each configuration's status and scores, derived from the ledger's entries alone."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, get_args

import numpy as np

from cbmtune.cbm.config import Config
from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.evaluation.scoring import gap_penalty
from cbmtune.cbm.registry import Value
from cbmtune.tuning.state.ledger import Fit, Ledger, Proposal, Role
from cbmtune.tuning.state.pooled_scores import with_pooled_concepts
from cbmtune.tuning.state.run import Run

Status = Literal["complete", "running", "pruned", "failed"]
STATUSES: tuple[Status, ...] = get_args(Status)
LEADERS = 3
"""How many of the best configurations keep their fold weights and whole predictions."""


def merit(fits: Sequence[Fit], epoch: int) -> float:
    """What ranks a configuration and picks its epoch: the fold mean objective, less any penalty."""
    objective = np.mean([fit.objective[fit.epochs.index(epoch)] for fit in fits])
    return float(objective - gap_penalty(sum(fit.gap(epoch) for fit in fits) / len(fits)))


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
        given_up = self.proposal.raced_out or self.proposal.shelved
        return "pruned" if given_up and self.fits else "running"

    @property
    def may_go_on(self) -> bool:
        """Whether it would train further if there were more time."""
        stopped = not self.cause and any(fit.status == "stopped" for fit in self.fits)
        return self.status == "running" or stopped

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
        return max(self.candidates, key=lambda epoch: merit(self.fits, epoch))

    @cached_property
    def objective(self) -> float:
        return float(self.objectives(self.epoch).mean())

    @cached_property
    def merit(self) -> float:
        return merit(self.fits, self.epoch)

    @property
    def fails_corrections(self) -> bool:
        """Whether its answers with every concept set are too poor for it to win."""
        return self.merit < self.objective - 1

    def objectives(self, epoch: int) -> Array:
        """The objective of each finished fold at this epoch."""
        return np.array([fit.objective[fit.epochs.index(epoch)] for fit in self.fits])

    def scores(self, metric: str, epoch: int | None = None) -> Array:
        """A metric of each finished fold, at the chosen epoch unless another is given.

        It is NaN for a fit that an earlier version made without it.
        """
        each = (dict(zip(f.epochs, f.scores.get(metric, ()), strict=False)) for f in self.fits)
        return np.array([own.get(epoch or self.epoch, np.nan) for own in each])


class Leaderboard:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.all: dict[str, TrialResult] = {}
        self.open: dict[str, TrialResult] = {}
        """The configurations that have fits to train, by id like `all`."""
        self.leaders: list[TrialResult] = []
        self.fits: dict[str, Fit] = {}
        self.due: set[str] = set()
        """The keys of those `fits` that are to train again. They count until they are replaced."""
        self._users: defaultdict[str, set[str]] = defaultdict(set)

    def proposal(self, config: Config, role: Role = "sampled", row: str = "") -> Proposal:
        """A configuration as the run's present search proposes it."""
        run, own = self.run, self.run.space(self.run.search, row).listed("epochs")
        usual = config.kind.solver or own == run.space(0, row).listed("epochs")
        epochs = () if usual else own
        return Proposal(config=config, role=role, row=row, search=run.search, epochs=epochs)

    def wants(self, proposal: Proposal) -> bool:
        """Whether the present search made this proposal, or has it in its space."""
        config, space = proposal.config, self.run.spaces.get(proposal.row)
        return proposal.search == self.run.search or (
            space is not None
            and config in space
            and proposal.epochs == self.proposal(config, row=proposal.row).epochs
        )

    def propose(self, proposal: Proposal) -> TrialResult:
        """Add a configuration, or replace its record."""
        config, folds = proposal.config, range(self.run.folds)
        *concept_keys, keys = (
            tuple(self.run.key(config, s, f, proposal.epochs) for f in folds) for s in config.stages
        )
        for key in sum(concept_keys, keys):
            self._users[key].add(proposal.id)
        return self._derive(proposal, keys, concept_keys[0] if concept_keys else ())

    def enter(self, fits: Iterable[Fit]) -> list[TrialResult]:
        """Count these fits, and give the configurations that were open and use one of them."""
        self.fits |= (new := {fit.key: fit for fit in fits})
        self.due -= new.keys()
        return self._update(new)

    def reopen(self, keys: Iterable[str]) -> None:
        """Have these fits train again."""
        self.due.update(keys := list(keys))
        self._update(keys)

    def has(self, key: str) -> bool:
        """Whether a fit needs no more training."""
        return key in self.fits and key not in self.due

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
        touched = {id_ for key in keys for id_ in self._users[key] if id_ in self.all}
        before = sorted((self.all[id_] for id_ in touched), key=lambda s: s.proposal.number)
        were_open = touched & self.open.keys()
        after = [self._derive(s.proposal, s.keys, s.concept_keys) for s in before]
        return [result for result in after if result.proposal.id in were_open]

    def _derive(
        self, proposal: Proposal, keys: tuple[str, ...], concept_keys: tuple[str, ...]
    ) -> TrialResult:
        entries = [self.fits[key] for key in (*concept_keys, *keys) if key in self.fits]
        cause = next((f"fold {fit.fold}: {fit.cause}" for fit in entries if fit.cause), "")
        fits = tuple(fit for fit in entries if fit.stage != "concepts" and not fit.cause)
        fits = with_pooled_concepts(fits, self.run.spec.concept_weight)
        result = TrialResult(proposal, keys, concept_keys, self._listed(proposal), fits, cause)
        self.all[proposal.id] = result
        reopened = result.status == "complete" and not self.due.isdisjoint(keys)
        if result.status == "running" or reopened:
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
        if config.kind.solver:
            return (1,)
        return proposal.epochs or self.run.space(proposal.search, proposal.row).listed("epochs")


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
    for id_ in [id_ for id_, result in leaderboard.open.items() if result.proposal.shelved]:
        del leaderboard.all[id_], leaderboard.open[id_]  # It was set aside before any score.
    return leaderboard


def _earlier_role(run: Run, config: Config, first_of_variant: bool) -> Role:
    """The role of a proposal that was stored before roles were."""
    first = run.searches[0]
    if first.finalists and config.finetune != "none":
        return "finalist"
    if any(changes["model"] == config.model for changes in first.references):
        return "reference"
    return "paper" if first_of_variant and first.spec.sampler != "grid" else "sampled"


def _rank(result: TrialResult) -> tuple[float, int]:
    return -result.merit if result.status == "complete" else 0, result.proposal.number
