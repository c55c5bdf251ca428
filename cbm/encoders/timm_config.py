"""What timm's `config.json` says about a weights file: its network and its input."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, JsonValue, field_validator

from cbmtune.cluster.documents import validate
from cbmtune.cluster.errors import UserError

FILE = "config.json"
_LOADER_ARGUMENTS = ("pretrained", "checkpoint_path", "cache_dir", "features_only")


class TimmConfig(BaseModel):
    """What is left out keeps the architecture's default."""

    model_config = ConfigDict(frozen=True, protected_namespaces=())

    model_args: dict[str, JsonValue] = Field(default_factory=dict)
    mean: tuple[FiniteFloat, FiniteFloat, FiniteFloat] | None = None
    std: tuple[FiniteFloat, FiniteFloat, FiniteFloat] | None = None
    input_size: tuple[int, int, int] | None = None
    """Channels, height and width. timm spreads the weights of one channel over three."""

    @field_validator("model_args")
    @classmethod
    def _only_describe_the_network(cls, arguments: dict[str, JsonValue]) -> dict[str, JsonValue]:
        """Runs and models come from other people too, and must not make timm open other files."""
        if wrong := [name for name in arguments if name.startswith(_LOADER_ARGUMENTS)]:
            raise ValueError(f"{wrong[0]} does not describe a network. Remove it.")
        return arguments

    @field_validator("mean", "std", mode="before")
    @classmethod
    def _for_three_channels(cls, values: object) -> object:
        return values * 3 if isinstance(values, list) and len(values) == 1 else values

    def __hash__(self) -> int:
        return hash(self.model_dump_json())

    @property
    def overlay(self) -> dict[str, Any]:
        """As timm's `pretrained_cfg_overlay`."""
        return self.model_dump(exclude={"model_args"}, exclude_none=True)


def read_timm_config(path: Path) -> tuple[str, TimmConfig]:
    """The architecture, with any tag, and where the file departs from its defaults."""
    import timm

    try:
        document = json.loads(path.read_bytes())
        own = document.get("pretrained_cfg", document)  # Older files have a single level.
        name, tag = str(document["architecture"]), own.get("tag")
    except (ValueError, KeyError, AttributeError):
        raise UserError(
            f"encoder: {path} names no timm architecture. Give a model that timm saved, or load "
            "it in your own encoder: see docs/models.md."
        ) from None
    if not timm.is_model(name):
        raise UserError(f"encoder: timm {timm.__version__} has no '{name}'. Upgrade timm.")
    if f"{name}.{tag}" in timm.list_pretrained(f"{name}.*"):
        name = f"{name}.{tag}"
    given = validate(TimmConfig, own | {"model_args": document.get("model_args") or {}}, str(path))
    usual = timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    changes = {key: value for key, value in given.overlay.items() if value != getattr(usual, key)}
    arguments = {key: value for key, value in given.model_args.items() if key != "num_classes"}
    size = given.input_size or usual.input_size
    if (channels := arguments.pop("in_chans", size[0])) not in (1, 3):
        raise UserError(f"encoder: {path} is for {channels} channels. Give one for 1 or 3.")
    if channels != size[0]:
        changes["input_size"] = channels, *size[1:]
    return name, TimmConfig(model_args=arguments, **changes)
