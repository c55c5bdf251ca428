"""Choosing configurations, on Optuna's ask and tell. The study is rebuilt from the ledger."""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator

import optuna
from optuna.trial import TrialState

from cbmtune.cbm.config import VARIANT, Config, paper_value
from cbmtune.cbm.recipes import Settings, Value
from cbmtune.tuning.ledger import config_id
from cbmtune.tuning.space import Choice, Dimension, Space
from cbmtune.tuning.spec import Spec
from cbmtune.tuning.standings import Standing

TARGETS_PER_STAGE = 3
"""A sampled concept stage is tried under so many target settings, which cost next to nothing."""
_REPEATS = 20
"""After so many known configurations in a row, the space is searched in order for a new one."""

_SAMPLERS: dict[str, Callable[[int], optuna.samplers.BaseSampler]] = {
    "tpe": lambda seed: optuna.samplers.TPESampler(
        seed=seed, multivariate=True, group=True, constant_liar=True
    ),
    "gp": lambda seed: optuna.samplers.GPSampler(seed=seed),
    "random": optuna.samplers.RandomSampler,
}


class Proposer:
    def __init__(self, spec: Spec, space: Space, earlier: Iterable[Standing] = ()) -> None:
        earlier = list(earlier)
        self.space = space
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            # The first seed again would propose the first configurations again.
            sampler = _SAMPLERS[spec.sampler](spec.seed + len(earlier))
        self.study = optuna.create_study(direction="maximize", sampler=sampler)
        self._trials: dict[str, optuna.Trial] = {}
        for standing in earlier:
            self._ask(standing.config.settings())
            self.tell(standing)
        tried = {standing.config.variant for standing in earlier}
        variants = [self._paper_settings(point) for point in space.points(VARIANT)]
        self.budget = spec.budget
        self._planned = deque(v for v in variants if Config.model_validate(v).variant not in tried)
        self._unvisited: Iterator[Settings] = space.points()

    @property
    def left(self) -> int:
        return max(0, self.budget - len(self._trials))

    def propose(self) -> list[tuple[str, Config]]:
        """New configurations, of no row, which share a concept stage if there are several."""
        first = self._next() if self.left else None
        if first is None:
            self.budget = len(self._trials)
            return []
        configs = [first]
        if first.stages[0] == "concepts":
            for _ in range(min(TARGETS_PER_STAGE - 1, self.left - len(self._planned))):
                configs += filter(None, [self._ask(first.stage_settings("concepts"))])
        return [("", config) for config in configs]

    def tell(self, standing: Standing) -> None:
        """Report a configuration's end to the study; one that is running is left open."""
        trial = self._trials[standing.proposal.id]
        if standing.status == "complete" and not standing.config.recipe.competes:
            self.study.tell(trial, state=TrialState.PRUNED)  # However good, it is no place to look.
        elif standing.status == "complete":
            self.study.tell(trial, standing.objective)
        elif standing.status == "pruned":
            trial.report(standing.objective, len(standing.fits) * standing.scored[-1])
            self.study.tell(trial, state=TrialState.PRUNED)
        elif standing.status == "failed":
            self.study.tell(trial, state=TrialState.FAIL)

    def _next(self) -> Config | None:
        while self._planned:
            if config := self._ask(self._planned.popleft()):
                return config
        for _ in range(_REPEATS):
            if config := self._ask({}):
                return config
        unvisited = (p for p in self._unvisited if config_id(Config(**p)) not in self._trials)
        return next(map(self._ask, unvisited), None)

    def _ask(self, fixed: Settings) -> Config | None:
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
        if self._trials.setdefault(config_id(config), trial) is trial:
            return config
        self.study.tell(trial, state=TrialState.FAIL)
        return None

    def _name(self, setting: str, chosen: Settings) -> str:
        """Optuna needs another name for a setting wherever its choices differ."""
        own = self.space.is_models_own(setting, chosen)
        return f"{chosen['model']}.{setting}" if own else setting

    def _paper_settings(self, variant: Settings) -> Settings:
        """A variant's settings in its paper, as far as the space allows them."""
        allowed = dict(variant)

        def pick(name: str, dimension: Dimension, earlier: Settings) -> Value:
            value = variant.get(name, paper_value(name, earlier, self.space.classes))
            if value not in dimension:
                return dimension.values[0] if isinstance(dimension, Choice) else dimension.high
            return allowed.setdefault(name, value)

        self.space.draw(pick)
        return allowed
