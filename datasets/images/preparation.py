"""From a subject's raw files to its views. Import and `predict` both come through here."""

import hashlib
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cbmtune.cluster.errors import UserError
from cbmtune.datasets.images import decoding, legacy_decoder
from cbmtune.datasets.images.frames import File, Frame
from cbmtune.datasets.images.signature import Signatures, signature
from cbmtune.datasets.images.steps import Box, Preparation

PATCH_CANVAS = 224
PATCH_SIDE = 60

Region = tuple[float, float, float, float]
"""Left, top, right and bottom, as shares of a frame's width and height."""
WHOLE: Region = (0, 0, 1, 1)


@dataclass(frozen=True)
class Placement:
    """Where a view lies in its frame."""

    kept: Region
    """The part that is stored."""
    square: Region
    """That part as an encoder gets it: wider if it is padded, and narrower if it is cropped."""


@dataclass(frozen=True)
class View:
    """A view as it is stored. The hashes are of its pixels before and after preparation."""

    image: bytes
    mask: bytes | None
    source_hash: str
    stored_hash: str
    signatures: Signatures
    """[1, WIDTH] of the frame, or [2, WIDTH] of the frame and of the part of it that is stored."""
    skipped_frames: int = 0


def framed(
    pixels: Callable[[int], NDArray[np.uint8]],
    masks: Callable[[int], NDArray[np.bool_]] | None,
    size: int,
    zoom: float,
) -> NDArray[np.uint8]:
    """The centres of views [V, size, size, 3], and their whole masks as a fourth channel of 0 or 1.

    `pixels` and `masks` read them at a size.
    """
    rim = round(size * (zoom - 1) / 2)
    centres = pixels(size + 2 * rim)[:, rim : rim + size, rim : rim + size]
    return np.concatenate([centres, *([masks(size)[..., None]] if masks else [])], -1)


def load_subject(
    paths: Sequence[Path],
    preparation: Preparation,
    size: int,
    masks: Sequence[Path] = (),
    zoom: float = 1.0,
    silhouette: bool = False,
) -> NDArray[np.uint8]:
    """A subject's raw files, just as `Dataset.pixels` would give them after an import."""
    if not paths:
        raise UserError("No image was given. Name at least one file.")
    if (preparation.cut or silhouette) and not masks:
        raise UserError(f"{paths[0]} needs its mask, which this model uses. Give it with --mask.")
    views = [
        view
        for path, own in zip(paths, pair_masks(paths, masks), strict=True)
        for view in prepare(File(Path(path)), [File(Path(mask)) for mask in own], preparation)
    ]

    return framed_views(views, preparation, size, zoom, silhouette)


def framed_views(
    views: Sequence[View],
    steps: Preparation,
    size: int,
    zoom: float = 1.0,
    silhouette: bool = False,
) -> NDArray[np.uint8]:
    """Views from `prepare`, just as `Dataset.pixels` would give them after an import."""

    def pixels(side: int) -> NDArray[np.uint8]:
        return np.stack([square(view.image, side, steps) for view in views])

    def masks(side: int) -> NDArray[np.bool_]:
        return np.stack([square_mask(view.mask, side, steps) for view in views])

    return framed(pixels, masks if silhouette else None, size, zoom)


def pair_masks(
    paths: Sequence[Path], masks: Sequence[Path], by_name: bool = True
) -> list[Sequence[Path]]:
    """The masks of each image: those named after it, or failing that one each, in order."""
    if len(paths) == 1 or not masks:
        return [masks for _ in paths]
    stems = [Path(Path(path).name.removesuffix(".gz")).stem.casefold() for path in paths]

    def named_in(name: str) -> list[str]:
        return [
            stem
            for stem in stems
            if by_name and re.search(rf"(?<!\d){re.escape(stem)}(?!\d)", name)
        ]

    owners = [max(named_in(Path(mask).name.casefold()), key=len, default=None) for mask in masks]
    if len(set(stems)) == len(stems) and set(owners) == set(stems):
        return [
            [mask for mask, own in zip(masks, owners, strict=True) if own == stem] for stem in stems
        ]
    if None not in owners and all(len(named_in(stem)) == 1 for stem in stems):
        bare = next(path for path, stem in zip(paths, stems, strict=True) if stem not in owners)
        raise UserError(f"{bare} has no mask named after it, as the others do. Give it one.")
    if len(masks) != len(paths):
        raise UserError(
            f"{paths[0]} is one of {len(paths)} images with {len(masks)} masks between them. "
            "Give each image one mask."
        )
    return [[mask] for mask in masks]


def prepare(file: File, masks: Sequence[File], preparation: Preparation) -> list[View]:
    """The views that one file gives. Raises UnreadableImage."""
    is_part = preparation.crop or preparation.ultrasound or preparation.cut or preparation.patches
    views: list[View] = []
    for frame in _frames(file, masks, preparation):
        source_hash, whole = _pixel_hash(frame.image), signature(frame.image)
        for image, mask, _ in _transformed(file, frame, source_hash, preparation):
            unchanged = image is frame.image
            view = View(
                image=frame.jpeg if unchanged and frame.jpeg else _netpbm(image),
                mask=_netpbm(mask) if mask else None,
                source_hash=source_hash,
                stored_hash=source_hash if unchanged else _pixel_hash(image),
                signatures=np.stack([whole, signature(image)] if is_part else [whole]),
                skipped_frames=0 if views else frame.skipped,
            )
            views.append(view)
    return views


def placements(
    file: File, masks: Sequence[File], steps: Preparation
) -> Iterator[tuple[Frame, list[Placement]]]:
    """Each frame of a file, and where in it lie the views that `prepare` gives."""
    for frame in _frames(file, masks, steps):
        views = [
            placement(image.size, steps, kept)
            for image, _, kept in _transformed(file, frame, _pixel_hash(frame.image), steps)
        ]
        yield frame, views


def placement(size: tuple[int, int], steps: Preparation, kept: Region = WHOLE) -> Placement:
    """That of a stored view of this size. By default its frame is the view itself."""
    return Placement(kept, within(kept, _square_box(size, steps), size))


def within(region: Region, box: Region, size: tuple[int, int]) -> Region:
    """Where a box lies in the frame, given in the pixels of an image that shows `region`."""
    left, top, right, bottom = region
    x, y = (right - left) / size[0], (bottom - top) / size[1]
    return left + x * box[0], top + y * box[1], left + x * box[2], top + y * box[3]


def _frames(file: File, masks: Sequence[File], steps: Preparation) -> Iterable[Frame]:
    if steps.decoder == 1:
        return legacy_decoder.read_frames(file, masks, steps.frames)
    return decoding.read_frames(file, masks, steps)


def stored_image(encoded: bytes) -> Image.Image:
    return Image.open(io.BytesIO(encoded), formats=("PPM", "JPEG"))


def square(encoded: bytes, size: int, preparation: Preparation) -> NDArray[np.uint8]:
    """A stored view as uint8 [size, size, 3]."""
    image = stored_image(encoded)
    image = image.crop(_square_box(image.size, preparation))
    return np.asarray(_resized(image, (size, size)).convert("RGB"))


def _square_box(size: tuple[int, int], steps: Preparation) -> Box:
    if steps.square == "stretch":
        return 0, 0, *size
    side = (max if steps.square == "pad" else min)(size)
    x, y = (size[0] - side) // 2, (size[1] - side) // 2
    return x, y, x + side, y + side


def square_mask(encoded: bytes | None, size: int, preparation: Preparation) -> NDArray[np.bool_]:
    """Empty for a view that has none."""
    if not encoded:
        return np.zeros((size, size), bool)
    return square(encoded, size, preparation)[..., 0] > 127


def _transformed(
    file: File, frame: Frame, source_hash: str, steps: Preparation
) -> Iterator[tuple[Image.Image, Image.Image | None, Region]]:
    image, mask, box, kept = frame.image, frame.mask, None, WHOLE
    if steps.crop:
        if steps.crop[2] > image.width or steps.crop[3] > image.height:
            raise file.refusal(
                f"{image.width} × {image.height} pixels do not hold the crop {steps.crop}"
            )
        kept = within(kept, steps.crop, image.size)
        image, mask = image.crop(steps.crop), mask and mask.crop(steps.crop)
    if abs(frame.aspect - 1) > 0.01:  # The coarser axis is stretched, so that no detail is lost.
        wider, taller = max(1, 1 / frame.aspect), max(1, frame.aspect)
        size = round(image.width * wider), round(image.height * taller)
        image, mask = _resized(image, size), mask and _resized(mask, size)
    if steps.ultrasound:
        from cbmtune.datasets.images import ultrasound

        image, box = ultrasound.clean(image)
    if steps.cut:
        if not (marked := mask and mask.getbbox()):
            raise file.refusal("its mask is empty, so there is nothing to cut around")
        box = _around(marked, image.size, steps.mask_margin)
    if box:
        kept = within(kept, box, image.size)
        image, mask = image.crop(box), mask and mask.crop(box)
    if steps.ultrasound:
        image = ultrasound.equalise(image)

    if not steps.patches:
        scale = min(1, steps.size / max(image.size))
        size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
        yield _resized(image, size), mask and _resized(mask, size), kept
        return
    canvas = PATCH_CANVAS, PATCH_CANVAS
    image, mask = _resized(image, canvas), mask and _resized(mask, canvas)
    for patch in _patch_boxes(source_hash, steps):
        yield image.crop(patch), mask and mask.crop(patch), within(kept, patch, canvas)


def _around(marked: Box, size: tuple[int, int], margin: float) -> Box:
    """A square about the marked box, moved and if need be shortened to lie inside the image."""
    left, top, right, bottom = marked
    side = round(max(right - left, bottom - top) * (1 + 2 * margin))
    width, height = min(side, size[0]), min(side, size[1])
    x = min(max((left + right - width) // 2, 0), size[0] - width)
    y = min(max((top + bottom - height) // 2, 0), size[1] - height)
    return x, y, x + width, y + height


def _patch_boxes(source_hash: str, steps: Preparation) -> Iterator[Box]:
    """Drawn from the image's own content, so that `predict` cuts the patches that import cut."""
    for patch in range(steps.patches):
        draw = hashlib.sha256(f"{steps.seed} {source_hash} {patch}".encode()).digest()
        x, y = (
            int.from_bytes(draw[at : at + 8]) % (PATCH_CANVAS - PATCH_SIDE + 1) for at in (0, 8)
        )
        yield x, y, x + PATCH_SIDE, y + PATCH_SIDE


def _resized(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    return image if image.size == size else image.resize(size, Image.Resampling.BILINEAR)


def _netpbm(image: Image.Image) -> bytes:
    """Plain pixels, which the shard compresses several times faster than PNG would."""
    buffer = io.BytesIO()
    image.save(buffer, "PPM")
    return buffer.getvalue()


def _pixel_hash(image: Image.Image) -> str:
    return hashlib.sha256(f"{image.mode}{image.size}".encode() + image.tobytes()).hexdigest()[:32]
