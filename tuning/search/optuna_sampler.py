"""Sampling configurations through Optuna's ask and tell. The study is rebuilt from the ledger."""

import math
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterator

import optuna
from optuna.trial import TrialState

from cbmtune.cbm.config import VARIANT, Config
from cbmtune.cbm.evaluation.scoring import sign_of
from cbmtune.cbm.registry import Settings, Value
from cbmtune.tuning.search.followups import FollowUps, leads_to_finalist
from cbmtune.tuning.spec.space import Choice, Dimension
from cbmtune.tuning.state.leaderboard import Leaderboard, TrialResult
from cbmtune.tuning.state.ledger import Proposal, Role

TARGETS_PER_STAGE = 3
"""How many target stages are tried on each sampled concept stage. They cost next to nothing."""
_REPEATS = 20
"""After drawing this many known configurations in a row, walk the space to find a new one."""
_EVEN_FRACTION = 0.5
"""The fraction of the trials that is split evenly among the variants, to compare them fairly."""
_PATIENCE = {False: 32, True: 12}
"""Without `trials`, sampling ends so many configurations after the last clear gain: sooner if the
closed-form model has set the mark."""
_CLEAR_GAIN = 0.002
_FAILING = 0.05
"""Taken from the objective that the study is told, to steer it from what cannot win."""

_SAMPLERS: dict[str, Callable[[int], optuna.samplers.BaseSampler]] = {
    "tpe": lambda seed: optuna.samplers.TPESampler(
        seed=seed, multivariate=True, group=True, constant_liar=True
    ),
    "gp": lambda seed: optuna.samplers.GPSampler(seed=seed),
    "random": optuna.samplers.RandomSampler,
}


class OptunaSampler:
    def __init__(self, leaderboard: Leaderboard) -> None:
        run, spec = leaderboard.run, leaderboard.run.spec
        earlier = [s for s in leaderboard.all.values() if not s.proposal.is_followup]
        self.leaderboard, self.space = leaderboard, run.spaces[""].split()[1]
        self.followups = FollowUps(leaderboard)
        self.aims = spec.aims if spec.objectives else ()
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            # With the same seed, a resumed search would propose its first configurations again.
            sampler = _SAMPLERS[spec.sampler](spec.seed + len(earlier))
        directions = [optuna.study.StudyDirection.MAXIMIZE] * max(1, len(self.aims))
        self.study = optuna.create_study(directions=directions, sampler=sampler)
        self._trials: dict[str, optuna.Trial | None] = {}
        self._tried: Counter[str] = Counter()
        papers = [self.space.paper(point) for point in self.space.points(VARIANT)]
        self._patience = _PATIENCE[run.spaces[""].begins_with_ridge] + len(papers)
        self._worthwhile = self._worth_sampling()
        for result in earlier:
            self._add(result.config, result.proposal.id)
            self._tell_study(result)
        # One that was chosen beforehand is none of its variant's equal share of the trials.
        self._tried -= Counter(
            s.config.variant for s in earlier if s.proposal.role in ("named", "inherited")
        )
        self._variants = {
            paper.variant: {n: value for n, value in paper.settings().items() if n in VARIANT}
            for paper in papers
        }
        own = len(self._own())
        self._before, self._wanted = len(earlier) - own, len(earlier) - own + spec.budget
        self._quota = max(1, int(_EVEN_FRACTION * self._wanted / len(papers)))
        untried = [paper for paper in papers if paper.variant not in self._tried]
        untried = [paper for paper in untried if self._id(paper) not in self._trials]
        self._planned = deque(untried[: max(0, (spec.budget + 1) // 2 - own)])
        self._unvisited: Iterator[Settings] = self.space.points()

    @property
    def left(self) -> int:
        return self._unsampled + self.followups.left

    def stop_sampling(self) -> None:
        """Sample no more, if finalists are to follow and there is one to base them on."""
        if self.followups.finalists and any(map(leads_to_finalist, self.leaderboard.all.values())):
            self._wanted = 0

    def propose(self) -> list[Proposal]:
        """The next configuration. In sequential training, several that share a concept stage."""
        role: Role = "paper" if self._planned else "sampled"
        first = self._next() if self._unsampled else None
        if first is None:
            self._wanted *= not self._unsampled  # Otherwise the space has no new point.
            return self.followups.propose()
        others: list[Config] = []
        if first.stages[0] == "concepts" and first in self.space:
            for _ in range(min(TARGETS_PER_STAGE - 1, self._unsampled - len(self._planned))):
                others += filter(None, [self._ask(first.settings("concepts"))])
        return [self.leaderboard.proposal(first, role), *map(self.leaderboard.proposal, others)]

    def tell(self, result: TrialResult) -> None:
        """Learn of a configuration that may have ended."""
        if result.ranks and self.leaderboard.run.spec.trials is None:
            self._worthwhile = self._worth_sampling()
        self._tell_study(result)

    def _tell_study(self, result: TrialResult) -> None:
        """Report a configuration's end once. One that is running is left open."""
        if result.status == "running" or (trial := self._trials.get(result.proposal.id)) is None:
            return
        self._trials[result.proposal.id] = None
        if result.status == "complete" and not result.config.kind.competes:
            # A reference cannot win, so the sampler must not be drawn to its score.
            self.study.tell(trial, state=TrialState.PRUNED)
        elif result.status == "complete":
            scores = [sign_of(name) * result.scores(name).mean() for name in self.aims]
            objective = result.objective - _FAILING * result.fails_corrections
            self.study.tell(trial, scores or objective)
        elif result.status == "pruned":
            trial.report(result.objective, len(result.fits) * result.scored[-1])
            self.study.tell(trial, state=TrialState.PRUNED)
        else:
            self.study.tell(trial, state=TrialState.FAIL)

    @property
    def _unsampled(self) -> int:
        return max(0, min(self._wanted, self._before + self._worthwhile) - len(self._trials))

    def _own(self) -> list[TrialResult]:
        """What this search's sampler has proposed, in order."""
        search, results = self.leaderboard.run.search, self.leaderboard.all.values()
        own = (s for s in results if s.proposal.role in ("paper", "sampled"))
        return [result for result in own if result.proposal.search == search]

    def _worth_sampling(self) -> int:
        """All of `trials`, or else some more than it took to find the last clear gain."""
        spec, own = self.leaderboard.run.spec, self._own()
        if spec.trials or spec.objectives:
            return spec.budget
        ids, results = {each.proposal.id for each in own}, self.leaderboard.all.values()
        others = [s for s in results if s.ranks and not s.finalist and s.proposal.id not in ids]
        best, found = max((each.merit for each in others), default=-math.inf), 0
        for count, result in enumerate(own, 1):
            if result.ranks and result.merit > best + _CLEAR_GAIN:
                best, found = result.merit, count
        return found + self._patience

    def _next(self) -> Config | None:
        if self._planned:
            return self._add(self._planned.popleft())
        for variant in sorted(self._variants, key=self._tried.__getitem__):
            if self._tried[variant] < self._quota and (
                config := self._ask(self._variants[variant])
            ):
                return config
        for _ in range(_REPEATS):
            if config := self._ask({}):
                return config
        unvisited = (p for p in self._unvisited if self._id(Config(**p)) not in self._trials)
        return next(map(self._ask, unvisited), None)

    def _id(self, config: Config) -> str:
        return self.leaderboard.proposal(config).id

    def _add(self, config: Config, id_: str = "") -> Config | None:
        """Count a given configuration. The study learns only from those within its space."""
        if (alike := self.space.with_its_epochs(config)) in self.space:
            return self._ask(alike.settings(), id_)
        self._trials[id_ or self._id(config)] = None
        self._tried[config.variant] += 1
        return config

    def _ask(self, fixed: Settings, id_: str = "") -> Config | None:
        """A configuration with these settings and sampled others, or None if it is not new."""
        if fixed:
            self.study.enqueue_trial({self._name(n, fixed): value for n, value in fixed.items()})
        trial = self.study.ask()

        def suggest(name: str, dimension: Dimension, earlier: Settings) -> Value:
            name = self._name(name, earlier)
            if isinstance(dimension, Choice):
                value = trial.suggest_categorical(name, dimension.values)
                assert value is not None
                return value
            if isinstance(dimension.low, int):
                return trial.suggest_int(
                    name, dimension.low, int(dimension.high), log=dimension.log
                )
            return trial.suggest_float(name, dimension.low, dimension.high, log=dimension.log)

        config = self.space.draw(suggest)
        if self._trials.setdefault(id_ or self._id(config), trial) is trial:
            self._tried[config.variant] += 1
            return config
        self.study.tell(trial, state=TrialState.FAIL)
        return None

    def _name(self, setting: str, chosen: Settings) -> str:
        """Optuna needs another name for a setting wherever its choices differ."""
        own = self.space.is_models_own(setting, chosen)
        return f"{chosen['model']}.{setting}" if own else setting
