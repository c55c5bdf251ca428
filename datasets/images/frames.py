"""An image file, and the frames that decoding gives."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from PIL import Image, ImageChops, UnidentifiedImageError

from cbmtune.cluster.errors import UserError

MAX_PIXELS = 64_000_000


class UnreadableImage(UserError):
    """One file cannot become a view. The message names the file and the cause."""


@dataclass(frozen=True)
class File:
    """An image file. `content` stands in for the disk where the path cannot be reached."""

    path: Path
    content: bytes | None = None

    @contextmanager
    def reading(self) -> Iterator[BinaryIO]:
        """The open file. Any failure to decode it becomes an UnreadableImage."""
        try:
            with self.path.open("rb") if self.content is None else io.BytesIO(self.content) as file:
                yield file
        except UserError:
            raise
        except UnidentifiedImageError:
            raise self.refusal(
                "not a PNG, JPEG, BMP, TIFF, WebP, PGM, PPM, DICOM or NIfTI image"
            ) from None
        except Image.DecompressionBombError:
            raise self.refusal(f"larger than the limit of {MAX_PIXELS:,} pixels") from None
        except Exception as error:  # Decoders report damaged input with errors of every type.
            cause = getattr(error, "strerror", None) or " ".join(str(error).split())
            raise self.refusal(cause or "damaged") from error

    def refusal(self, cause: str) -> UnreadableImage:
        return UnreadableImage(f"{self.path}: {cause}")


@dataclass(frozen=True)
class Frame:
    """An upright 8-bit image, grey or RGB, with no metadata."""

    image: Image.Image
    mask: Image.Image | None = None
    aspect: float = 1.0
    """The height of a pixel over its width."""
    jpeg: bytes | None = None
    """A JPEG without metadata that decodes to exactly `image`."""
    skipped: int = 0
    """How many frames of its file were left out."""


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise Image.DecompressionBombError


def evenly_spaced(indices: Sequence[int], most: int) -> list[int]:
    count = min(len(indices), most)
    return [indices[(2 * step + 1) * len(indices) // (2 * count)] for step in range(count)]


def grey_or_rgb(image: Image.Image) -> Image.Image:
    """An 8-bit image in mode L if it has no colour and RGB otherwise. Transparency turns black."""
    if image.has_transparency_data:
        layers = image.convert("RGBA")
        image = Image.new("RGB", image.size)
        image.paste(layers, mask=layers)
    elif image.mode not in ("L", "RGB"):
        image = image.convert("RGB")
    if image.mode == "RGB":
        red, *others = image.split()
        if not any(ImageChops.difference(red, other).getbbox() for other in others):
            image = red
    image.info.clear()
    return image
