"""What a data set's labels and concept columns mean."""

import math
from itertools import accumulate, pairwise
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from cbmtune.cluster.errors import UserError, nearest
from cbmtune.datasets.words import NO, YES, normalise

Kind = Literal["binary", "categorical", "continuous"]

_LARGEST_NUMBER = 1e30
"""A larger value would overflow in a model, which computes in float32."""


class Frozen(BaseModel):
    """An immutable model that refuses unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class Concept(Frozen):
    """One annotated property of a subject, such as the shape of a lesion, or a clinical variable.

    A binary concept has the values (absent, present) and one column, a categorical one has a
    one-hot column per value, and a continuous one has one column in the user's own unit.
    `group` ties together concepts that describe one thing, such as the colours of a wing.
    """

    name: str
    kind: Kind
    values: tuple[str, ...] = ()
    group: str | None = None

    @property
    def columns(self) -> tuple[str, ...]:
        if self.kind == "categorical":
            return tuple(f"{self.name}={value}" for value in self.values)
        return (self.name,)

    def encode(self, text: str) -> list[float]:
        """The columns that stand for a typed value."""
        if self.kind == "continuous":
            return [self._number(text)]
        word, known = normalise(text), [normalise(value) for value in self.values]
        if self.kind == "categorical" and word in known:
            return [float(word == value) for value in known]
        if self.kind == "binary" and word in known:
            return [float(word == known[1])]
        if self.kind == "binary" and word in YES | NO:
            return [float(word in YES)]
        raise UserError(f"'{text}' is not a value of {self.name}. {nearest(text, self.values)}")

    def _number(self, text: str) -> float:
        try:
            number = float(text)
        except ValueError:
            number = math.nan
        if not abs(number) < _LARGEST_NUMBER:
            raise UserError(f"{self.name} takes a number such as 1.5, not '{text}'.")
        return number


class Schema(Frozen):
    """The classes and concepts of a data set. Of two classes, the last is the positive one."""

    classes: tuple[str, ...]
    concepts: tuple[Concept, ...]
    variables: tuple[Concept, ...] = ()
    """Clinical variables, such as age: a model is given these, and does not predict them."""
    views: tuple[str, ...] = Field((), exclude_if=lambda names: not names)
    """The names of the views, such as `derm` and `photo`, if they have any."""

    @property
    def of_variables(self) -> "Schema":
        """The variables in the concepts' place, which gives their T `columns` and `slices`."""
        return Schema(classes=self.classes, concepts=self.variables)

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of the K concept columns."""
        return tuple(column for concept in self.concepts for column in concept.columns)

    @property
    def slices(self) -> tuple[slice, ...]:
        """Where each concept lies among the columns."""
        edges = accumulate((len(concept.columns) for concept in self.concepts), initial=0)
        return tuple(slice(start, stop) for start, stop in pairwise(edges))
