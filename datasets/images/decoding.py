"""Image files of any supported kind as upright 8-bit frames, grey or RGB, with no metadata."""

import io
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops, ImageOps, UnidentifiedImageError

from cbmtune.cluster.errors import UserError

MAX_PIXELS = 64_000_000
SUFFIXES = frozenset({".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".dcm"})
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP")
_ORIENTATION = 0x0112

# Our own, lower limit refuses these images by name.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class UnreadableImage(UserError):
    """One file cannot become a view. The message names the file and the cause."""


@dataclass(frozen=True)
class File:
    """An image file. `content` stands in for the disk where the path cannot be reached."""

    path: Path
    content: bytes | None = None

    def open(self) -> BinaryIO:
        return self.path.open("rb") if self.content is None else io.BytesIO(self.content)

    def refusal(self, cause: str) -> UnreadableImage:
        return UnreadableImage(f"{self.path}: {cause}")


@dataclass(frozen=True)
class Frame:
    """One of a file's `total` frames. `jpeg` is a bare JPEG that decodes to exactly `image`."""

    image: Image.Image
    total: int = 1
    jpeg: bytes | None = None


def read_frames(file: File, most: int) -> Iterator[Frame]:
    """The frames of a file; of more than `most`, that many at even spacing."""
    try:
        with file.open() as stream:
            is_dicom = stream.read(132)[128:] == b"DICM"
            stream.seek(0)
            reader = _dicom_frames if is_dicom else _pillow_frames
            yield from reader(stream, most)
    except UserError:
        raise
    except UnidentifiedImageError:
        raise file.refusal("not a PNG, JPEG, BMP, TIFF, WebP or DICOM image") from None
    except Image.DecompressionBombError:
        raise file.refusal(f"larger than the limit of {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # Decoders report damaged input with errors of every type.
        cause = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise file.refusal(cause or "damaged") from error


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise Image.DecompressionBombError


def _spaced(total: int, most: int) -> list[int]:
    count = min(total, most)
    return [(2 * step + 1) * total // (2 * count) for step in range(count)]


def _pillow_frames(stream: BinaryIO, most: int) -> Iterator[Frame]:
    image = Image.open(stream, formats=_FORMATS)
    # Further frames in other formats are previews and depth maps, not views.
    total = getattr(image, "n_frames", 1) if image.format == "TIFF" else 1
    for index in _spaced(total, most):
        image.seek(index)
        _check_size(*image.size)
        upright = image.getexif().get(_ORIENTATION, 1) == 1
        plain = _eight_bit(ImageOps.exif_transpose(image))
        jpeg = None
        if image.format == "JPEG" and image.mode in ("L", "RGB") and upright:
            stream.seek(0)
            jpeg = _without_metadata(stream.read())
        yield Frame(plain, total, jpeg)


def _dicom_frames(stream: BinaryIO, most: int) -> Iterator[Frame]:
    try:
        from pydicom import dcmread
        from pydicom.pixels import processing, utils
    except ImportError:
        raise UserError("DICOM files need an extra: pip install '.[dicom]'") from None

    header = dcmread(stream, stop_before_pixels=True)
    if "Rows" not in header:
        raise ValueError("a DICOM file that holds no image")
    _check_size(header.Columns, header.Rows)
    total = int(header.get("NumberOfFrames") or 1)
    colours = header.PhotometricInterpretation
    stream.seek(0)
    for values in utils.iter_pixels(stream, indices=_spaced(total, most)):
        if colours == "PALETTE COLOR":
            values = processing.apply_color_lut(values, header)[..., :3]
        elif colours.startswith("MONOCHROME"):
            values = processing.apply_voi_lut(processing.apply_modality_lut(values, header), header)
        shown = values if values.dtype == np.uint8 else _stretched(values)
        image = Image.fromarray(255 - shown if colours == "MONOCHROME1" else shown)
        yield Frame(_eight_bit(image), total)


def _stretched(values: NDArray[np.generic]) -> NDArray[np.uint8]:
    """Deep pixels rarely fill their type (12 bits in 16), so their own range becomes 0 to 255."""
    scaled = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
    scaled -= scaled.min()
    scaled *= 255 / (float(scaled.max()) or 1)
    return scaled.round(out=scaled).astype(np.uint8)


def _eight_bit(image: Image.Image) -> Image.Image:
    """Mode L if there is no colour and RGB otherwise, with transparent parts black."""
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(_stretched(np.asarray(image)))
    elif image.has_transparency_data:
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


def _without_metadata(jpeg: bytes) -> bytes | None:
    """The JPEG less its EXIF, comments and trailers; None if its segments are irregular."""
    kept, at = [jpeg[:2]], 2
    while jpeg[at : at + 2] != b"\xff\xda":
        if jpeg[at : at + 1] != b"\xff" or jpeg[at + 1 : at + 2] < b"\xc0":
            return None
        marker, end = jpeg[at + 1], at + 2 + int.from_bytes(jpeg[at + 2 : at + 4])
        # The bare JFIF and Adobe segments say how to read the colours.
        if marker < 0xE0 or (marker in (0xE0, 0xEE) and end - at <= 18):
            kept.append(jpeg[at:end])
        at = end
    end = jpeg.find(b"\xff\xd9", at)
    return b"".join([*kept, jpeg[at : end + 2]]) if end > 0 else None
