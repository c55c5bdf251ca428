"""What the reader of every image format offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray
from PIL import Image

Values = NDArray[Any]
"""A frame [height, width] or [height, width, 3] in its file's own unit, such as Hounsfield."""

EIGHT_BIT = "8-bit DICOM"
VOLUME = "NIfTI"


@dataclass(frozen=True)
class Window:
    """The values that are shown as black and as white."""

    low: float
    high: float
    curve: Callable[[Values], Values] | None = None
    """From values to brightness between 0 and 1, where that is no straight line."""

    @classmethod
    def around(cls, centre: float, width: float) -> "Window":
        """As DICOM defines a window (PS3.3 C.11.2.1.2), which assumes whole-numbered values."""
        return cls(centre - width / 2, centre + width / 2 - (width >= 16))


class ImageReader(ABC):
    """An open image file, whose pixels are read on request."""

    total: int = 1
    """How many frames it has."""
    kind: str = ""
    """Files of one kind measure in one unit. It is empty for an ordinary 8-bit picture."""
    aspect: float = 1.0
    """The height of a pixel over its width."""
    inverted: bool = False
    """Whether low values are shown as white."""
    lossy: bool = False
    patient: str = ""

    @abstractmethod
    def frames(self, indices: Sequence[int]) -> Iterator[Image.Image | Values]:
        """Upright frames: 8-bit pictures, or values that still need an intensity scale."""

    def labels(self, indices: Sequence[int]) -> Iterator[Image.Image | Values]:
        """The frames, where the file is a mask."""
        return self.frames(indices)

    def window(self, index: int) -> Window | None:
        """How the file says that a frame should be shown."""
        return None

    def jpeg(self) -> bytes | None:
        """A JPEG without metadata that decodes to exactly the one frame."""
        return None
