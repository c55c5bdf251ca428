"""The search space: what each setting may be, given the settings chosen before it."""

from collections.abc import Callable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from cbmtune.cbm.config import SCOPES, SETTINGS, VARIANT, Config, choose, combinations, paper_value
from cbmtune.cbm.registry import Settings, Value, model_kind
from cbmtune.cluster.documents import validate
from cbmtune.cluster.errors import UserError, nearest

_LISTED_EPOCHS = 8
_FORMS = "Give a value, a list, {range: [low, high]} or {log: [low, high]}."


@dataclass(frozen=True)
class Choice:
    """A list of values. A fixed setting is a list of one."""

    values: tuple[Value, ...]

    def __contains__(self, value: Value) -> bool:
        return value in self.values

    def nearest(self, value: Value) -> Value:
        return value if value in self else self.values[0]

    def written(self) -> Any:
        return list(self.values) if len(self.values) > 1 else self.values[0]


@dataclass(frozen=True)
class Range:
    """A uniform or log-uniform range. Its ends are integers if the setting is an integer."""

    low: float
    high: float
    log: bool

    def __contains__(self, value: Value) -> bool:
        return self.low <= float(value) <= self.high

    def nearest(self, value: Value) -> Value:
        return value if value in self else min(max(float(value), self.low), self.high)

    def written(self) -> Any:
        return {"log" if self.log else "range": [self.low, self.high]}


Dimension = Choice | Range
Pick = Callable[[str, Dimension, Settings], Value]


def parse_dimension(name: str, written: object) -> Dimension:
    """Read a setting's entry in `space`. A range of epoch counts becomes a list of up to eight."""
    if name not in SETTINGS:
        raise UserError(f"unknown key 'space.{name}'. {nearest(name, SETTINGS)}")
    if not isinstance(written, dict):
        values = written if isinstance(written, list) else [written]
        if not values:
            raise UserError(f"space.{name} is an empty list. {_FORMS}")
        return Choice(tuple(dict.fromkeys(_checked(name, value) for value in values)))
    kind, ends = next(iter(written.items()), (None, None))
    if (
        len(written) != 1
        or kind not in ("range", "log")
        or not isinstance(ends, list)
        or len(ends) != 2
    ):
        raise UserError(f"space.{name} is {written}. {_FORMS}")
    low, high = (_checked(name, end) for end in ends)
    if isinstance(low, str | bool) or isinstance(high, str | bool):
        raise UserError(f"space.{name} is not a number, so it has no range. Give a list.")
    if not low < high:
        raise UserError(f"space.{name} runs from {low} to {high}. Put the lower end first.")
    if kind == "log" and low <= 0:
        raise UserError(f"space.{name} is a log range from {low}. Start it above 0, or use range.")
    if name.endswith("epochs"):
        spaced = (np.geomspace if kind == "log" else np.linspace)(low, high, _LISTED_EPOCHS)
        return Choice(tuple(dict.fromkeys(round(count) for count in spaced)))
    return Range(low, high, kind == "log")


def _checked(name: str, value: object) -> Value:
    checked: Value = validate(Config, {name: value}, "space").model_dump(by_alias=True)[name]
    return checked


class Space:
    """The user's `given` entries, and the `defaults` for settings that the user left out.

    Every other setting has its paper's value. A model whose paper has no concept orthogonal loss
    keeps γ at 0, unless the user gives γ.
    """

    def __init__(self, given: Mapping[str, Any], defaults: Mapping[str, Any], classes: int) -> None:
        self.dimensions = {n: parse_dimension(n, w) for n, w in {**defaults, **given}.items()}
        self.given, self.defaults, self.classes = frozenset(given), frozenset(defaults), classes

    def listed(self, name: str) -> tuple[Any, ...]:
        """The values, in rising order, of a setting that cannot be a range."""
        dimension = self.dimensions.get(name) or Choice((paper_value(name, {}, self.classes),))
        assert isinstance(dimension, Choice)
        return tuple(sorted(dimension.values))

    @property
    def begins_with_ridge(self) -> bool:
        """Whether the default models include `ridge`, whose points go first and are not sampled."""
        return "model" not in self.given and "ridge" in self.listed("model")

    def split(self) -> tuple["Space | None", "Space"]:
        """The part that goes first, if there is one, and the part that is sampled."""
        if not self.begins_with_ridge:
            return None, self
        models, first, rest = self.dimensions["model"].written(), copy(self), copy(self)
        first.dimensions = self.dimensions | {"model": Choice(("ridge",))}
        others = Choice(tuple(model for model in models if model != "ridge"))
        rest.dimensions = self.dimensions | {"model": others}
        return first, rest

    def is_models_own(self, name: str, earlier: Settings) -> bool:
        """Whether a setting's values come from the chosen model's `ModelKind.search`."""
        searched = "model" in self.defaults and name != "model" and name not in self.given
        return searched and name in model_kind(str(earlier["model"])).search

    def dimension(self, name: str, earlier: Settings) -> Dimension:
        """The values that a setting may take after the settings chosen before it."""
        if name == "epochs":  # Not sampled: every fit trains to the largest count.
            return Choice(self.listed(name)[-1:])
        paper = paper_value(name, earlier, self.classes)
        if self.is_models_own(name, earlier):
            return parse_dimension(name, model_kind(str(earlier["model"])).search[name])
        if name not in self.dimensions or (
            name == "gamma" and name not in self.given and not paper
        ):
            return Choice((paper,))
        return self.dimensions[name]

    def draw(self, pick: Pick) -> Config:
        """A configuration, with `pick` deciding each setting that has more than one value."""

        def value(name: str, earlier: Settings) -> Value:
            dimension = self.dimension(name, earlier)
            if isinstance(dimension, Choice) and len(dimension.values) == 1:
                return dimension.values[0]
            return pick(name, dimension, earlier)

        return choose(value)

    def paper(self, variant: Settings) -> Config:
        """A variant at its paper's settings, as far as the user's space allows.

        It reads the same features as the rest of the search.
        """

        def value(name: str, earlier: Settings) -> Value:
            if name in VARIANT and name in variant:
                return variant[name]
            paper = paper_value(name, earlier, self.classes)
            if name in self.given or SCOPES[name].follows_search:
                return self.dimension(name, earlier).nearest(paper)
            return paper

        return choose(value)

    def with_its_epochs(self, config: Config) -> Config:
        """The same settings, trained for as long as this space trains."""
        own = "epochs" in config.settings()
        return config.model_copy(update={"epochs": self.listed("epochs")[-1]} if own else {})

    def __contains__(self, config: Config) -> bool:
        settings = config.settings()
        return all(value in self.dimension(name, settings) for name, value in settings.items())

    def points(self, names: tuple[str, ...] = SETTINGS) -> Iterator[Settings]:
        """Every combination of the leading settings `names`. A range gives only its lower end."""

        def values(name: str, earlier: Settings) -> tuple[Value, ...]:
            dimension = self.dimension(name, earlier)
            return dimension.values if isinstance(dimension, Choice) else (dimension.low,)

        return combinations(values, names)
