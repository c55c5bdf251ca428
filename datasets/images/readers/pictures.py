"""PNG, JPEG, BMP, TIFF, WebP, PGM and PPM files."""

import re
import warnings
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from cbmtune.cluster.errors import UserError
from cbmtune.datasets.images.frames import check_size
from cbmtune.datasets.images.readers.base import ImageReader, Values

FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "PPM")
DEEP_GREY = "deep grey"
_TAG = ExifTags.Base
_NOT_A_PAGE = 0b101  # TIFF's NewSubfileType: a reduced copy, or a transparency mask.
_NETPBM_MAXIMUM = re.compile(rb"P[36](?:(?:\s|#.*\n)+(\d+)){3}")

# Our own, lower limit refuses these images by name.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class Picture(ImageReader):
    def __init__(self, stream: BinaryIO) -> None:
        self.stream, start = stream, stream.read(512)
        try:
            self.image = image = Image.open(stream, formats=FORMATS)
        except UnidentifiedImageError:
            if start.startswith((b"II*", b"MM\0*")):
                raise ValueError(
                    "a damaged or rare kind of TIFF. Save it as 8-bit or 16-bit grey or RGB"
                ) from None
            raise
        check_size(*image.size)
        # A JPEG's further frames are previews and depth maps, not views.
        count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
        self.pages = _tiff_pages(image) if image.format == "TIFF" else range(count)
        image.seek(self.pages[0])
        self.total, self.lossy = len(self.pages), image.format in ("JPEG", "MPO", "WEBP")
        self.tags = dict(getattr(image, "tag_v2", {}))
        self.deep_colour = _is_deep_colour(image, start)
        if self.deep_colour or image.mode.startswith(("I", "F")):
            self.kind = "deep colour" if self.deep_colour else DEEP_GREY
        across, down = map(float, image.info.get("dpi") or image.info.get("resolution") or (1, 1))
        # Programs write all sorts of densities into JPEG and BMP files, and viewers ignore them.
        if image.format in ("TIFF", "PNG") and down > 0 and 1 / 16 <= across / down <= 16:
            turned = self.tags.get(_TAG.Orientation, 1) > 4
            self.aspect = down / across if turned else across / down

    def frames(self, indices: Sequence[int]) -> Iterator[Image.Image | Values]:
        for index in indices:
            self.image.seek(self.pages[index])
            check_size(*self.image.size)
            if self.deep_colour:
                yield self._deep_colour(self.pages[index])
                continue
            upright = ImageOps.exif_transpose(self.image)
            if not upright.mode.startswith(("I", "F")):
                yield upright
            elif self.tags.get(_TAG.PhotometricInterpretation) == 0:  # White is zero.
                values = np.asarray(upright)
                yield -values if upright.mode == "F" else ~values
            else:
                yield np.asarray(upright)

    def jpeg(self) -> bytes | None:
        image = self.image
        is_plain = image.format == "JPEG" and image.mode in ("L", "RGB")
        if not is_plain or image.getexif().get(_TAG.Orientation, 1) != 1:
            return None
        self.stream.seek(0)
        return _without_metadata(self.stream.read())

    def _deep_colour(self, page: int) -> Values:
        """Pillow keeps only the upper 8 bits of each channel, so OpenCV reads these."""
        try:
            import cv2
        except ImportError:
            raise UserError(
                "Colour images of more than 8 bits need an extra: pip install '.[deep-colour]'"
            ) from None
        if self.tags.get(_TAG.PlanarConfiguration) == 2:
            raise ValueError("16-bit colour in separate planes. Save it with interleaved channels")
        self.stream.seek(0)
        content = np.frombuffer(self.stream.read(), np.uint8)
        flags = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR
        decoded, pages = cv2.imdecodemulti(content, flags, range=(page, page + 1))
        if not decoded:
            raise ValueError("damaged")
        values: Values = pages[0][..., ::-1]
        if self.image.mode.endswith("A"):
            alpha = np.asarray(ImageOps.exif_transpose(self.image).getchannel("A"))
            values = values * (alpha[..., None] / 255)
        return values


def is_always_eight_bit(start: bytes) -> bool:
    """Whether a file's first bytes show an ordinary picture, without the cost of opening it."""
    is_shallow_png = start.startswith(b"\x89PNG") and start[24:25] != b"\x10"
    return is_shallow_png or start.startswith((b"\xff\xd8", b"BM", b"RIFF"))


def _is_deep_colour(image: Image.Image, start: bytes) -> bool:
    if image.mode not in ("RGB", "RGBA", "LA"):
        return False
    if maximum := _NETPBM_MAXIMUM.match(start):
        return int(maximum[1]) > 255
    if image.format == "TIFF":
        return bool(np.max(image.getexif().get(_TAG.BitsPerSample, 8)) > 8)
    return not is_always_eight_bit(start)


def _tiff_pages(image: Image.Image) -> list[int]:
    """The pages that are images in their own right, and not the smaller levels of a pyramid."""
    sizes, is_tiled = {}, _TAG.TileWidth in image.getexif()
    for page in range(getattr(image, "n_frames", 1)):
        image.seek(page)
        if not image.getexif().get(_TAG.NewSubfileType, 0) & _NOT_A_PAGE:
            sizes[page] = np.array(image.size)
    full = next(iter(sizes.values()), np.array(image.size))
    halvings = full / 2.0 ** np.arange(1, 12)[:, None]

    def is_level(size: Values) -> bool:
        """Slide scanners, and many scripts, do not mark their levels."""
        is_halved = (abs(halvings - size) < 1).all(axis=1).any()
        return bool((size < full).all() and (is_tiled or is_halved))

    return [page for page, size in sizes.items() if not is_level(size)] or [0]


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
