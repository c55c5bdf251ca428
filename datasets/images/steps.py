"""How raw files become views: the steps that a user chose, and what the import found out."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field, FiniteFloat, NonNegativeInt, field_validator

from cbmtune.datasets.schema import Frozen

Box = tuple[int, int, int, int]
DECODER = 2


class Steps(Frozen):
    """The options of an import that shape the pixels, in the order in which they are applied."""

    frames: int = Field(16, ge=1, le=1024)
    window: tuple[FiniteFloat, FiniteFloat] | Literal["image", "dataset"] | None = None
    crop: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt, NonNegativeInt] | None = None
    ultrasound: bool = False
    cut: bool = False  # around the mask
    mask_margin: float = Field(0.25, ge=0, le=2)
    patches: int = Field(0, ge=0, le=64)
    seed: NonNegativeInt = 0
    size: int = Field(512, ge=8, le=8000)
    square: Literal["pad", "stretch", "crop"] = "pad"  # Stretching would change shapes.

    @field_validator("window", mode="before")
    @classmethod
    def _centre_and_width(cls, window: Any) -> object:
        if window in (None, "image", "dataset"):
            return window
        try:
            centre, width = map(float, window.split(",") if isinstance(window, str) else window)
        except (TypeError, ValueError):
            centre = width = 0
        if not width > 0:
            raise ValueError(
                f"{window!r} is no window. Give its centre and width, as in 40,400, "
                "or `image` or `dataset`."
            )
        return centre, width

    @field_validator("crop", mode="before")
    @classmethod
    def _four_numbers(cls, box: object) -> object:
        box = box.split(",") if isinstance(box, str) else box
        if isinstance(box, Sequence) and len(box) != 4:
            raise ValueError(f"{list(box)} is not four numbers. Give left, top, right, bottom.")
        return box

    @field_validator("crop")
    @classmethod
    def _has_area(cls, box: Box | None) -> Box | None:
        if box and not (box[0] < box[2] and box[1] < box[3]):
            raise ValueError(f"{list(box)} is an empty box. Give left, top, right, bottom.")
        return box


class Embedding(Frozen):
    """What is known of views that are precomputed embeddings."""

    width: int = Field(ge=1)
    columns: str | None = None
    """The pattern that chose their columns in a Parquet file, if one was needed."""


class Preparation(Steps):
    """All that is needed to prepare a new file as a data set's files were prepared."""

    decoder: Literal[1, 2] = 1
    """An import records `DECODER`. What release 0.1.0 stored has no such key, and so reads as 1."""
    scales: dict[str, tuple[float, float] | None] = Field(default_factory=dict)
    """For each kind of deep image, the values that become black and white; None if each file is
    scaled by itself."""
    embedding: Embedding | None = Field(None, exclude_if=lambda own: own is None)
    """Only where the views are embeddings. No other step applies to those."""

    @property
    def kind(self) -> str:
        """What the views are, in words."""
        return f"embeddings of {self.embedding.width:,} numbers" if self.embedding else "images"

    def differences(self, other: "Preparation") -> dict[str, tuple[object, object]]:
        """Why data prepared as `other` would not suit a model trained with this preparation.

        Each step that gives other pixels is listed with this value and the other's.
        """
        if self.kind != other.kind:
            return {"the input": (self.kind, other.kind)}
        idle = {"window"}  # Its effect is in `scales`.
        idle |= set() if self.cut and other.cut else {"mask_margin"}
        idle |= {"size"} if self.patches and other.patches else {"seed"}
        names = (name for name in Steps.model_fields if name not in idle)
        pairs = {name: (getattr(self, name), getattr(other, name)) for name in names}
        if self.decoder != other.decoder and (self.scales or other.scales):
            pairs["intensity scale"] = self._scale_in_words(), other._scale_in_words()
        for kind, scale in other.scales.items():
            if self.decoder == other.decoder:
                pairs[f"{kind} scale"] = self.scales.get(kind), scale
        return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}

    def _scale_in_words(self) -> str:
        return "each frame's own range" if self.decoder == 1 else str(self.scales or "8-bit")
