"""What a setting affects. Every key and cache name is derived from these declarations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from cbmtune.cbm.registry import Settings


@dataclass(frozen=True)
class Scope:
    """Each field of `Config` carries one, as `Annotated[int, Scope(...)]`."""

    stage: Literal["concepts", "target", "both", "neither"]
    """Which stage of sequential training reads the setting. Joint training reads those of both.

    A target stage starts from its concept stage's output, so its key covers that stage's too.
    """
    cache: Literal["features", "encoder"] | None = None
    """`features`: it changes the cached output of a frozen encoder, and the encoder itself.
    `encoder`: it changes only the encoder that an actor keeps loaded."""
    per_member: bool = False
    """Whether the members of one stack may differ in it."""
    read_if: Callable[[Settings], bool] = lambda earlier: True
    """Whether it matters, given the settings before it. One that only some models have is listed
    in their `ModelKind.reads` instead."""
    follows_search: bool = False
    """Whether a paper's configuration takes it from the search space, not from the paper. Those
    settings decide what a fit costs, and which cached features it reads."""
