"""Image files of any supported format as upright 8-bit frames, each with its mask."""

from collections.abc import Iterator, Sequence
from typing import BinaryIO

from PIL import Image

from cbmtune.datasets.images.frames import File, Frame, check_size, evenly_spaced, grey_or_rgb
from cbmtune.datasets.images.intensity import grey_levels, own_range, scale_of
from cbmtune.datasets.images.masks import marked_frames, union
from cbmtune.datasets.images.readers.base import EIGHT_BIT, ImageReader, Window
from cbmtune.datasets.images.readers.pictures import Picture
from cbmtune.datasets.images.steps import Preparation

SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".pgm", ".ppm", ".dcm", ".nii"}
)


def open_image(stream: BinaryIO) -> ImageReader:
    """The reader for a file's content, whatever its name. To add a format, add its reader here."""
    stream.seek(0)
    start = stream.read(348)
    stream.seek(0)
    if start[128:132] == b"DICM":
        from cbmtune.datasets.images.readers.dicom import Dicom

        return Dicom(stream)
    if start[:2] == b"\x1f\x8b" or start[344:348] == b"n+1\0" or start[4:8] == b"n+2\0":
        from cbmtune.datasets.images.readers.nifti import Nifti

        return Nifti(stream)
    return Picture(stream)


def read_frames(file: File, masks: Sequence[File], steps: Preparation) -> Iterator[Frame]:
    """Up to `steps.frames` frames at even spacing. When cutting, only marked frames count."""
    with file.reading() as stream:
        scan = open_image(stream)
        marks = [_marks(mask, scan.total) for mask in masks]
        everything = range(scan.total)
        marked = [at for at in everything if steps.cut and any(own[at].getbbox() for own in marks)]
        usable = marked or everything
        indices = evenly_spaced(usable, steps.frames)
        for index, image in zip(indices, _pictures(scan, indices, steps), strict=True):
            check_size(image.width, round(image.height * max(scan.aspect, 1 / scan.aspect)))
            for mask, own in zip(masks, marks, strict=True):
                if own[index].size != image.size:
                    raise mask.refusal(
                        f"a mask of {own[index].size} pixels for an image of {image.size}"
                    )
            outline = union([own[index] for own in marks]) if marks else None
            yield Frame(image, outline, scan.aspect, scan.jpeg(), len(usable) - len(indices))


def _marks(mask: File, total: int) -> list[Image.Image]:
    with mask.reading() as stream:
        return marked_frames(open_image(stream), total)


def _pictures(
    scan: ImageReader, indices: Sequence[int], steps: Preparation
) -> Iterator[Image.Image]:
    frames = list(scan.frames(indices))
    scale = scale_of(scan.kind, steps.scales, steps.window, scan.window(0) is not None)
    shared = Window(*scale) if scale else None
    fallback = Window(0, 255) if scan.kind == EIGHT_BIT else None
    for index, frame in zip(indices, frames, strict=True):
        if not isinstance(frame, Image.Image):
            if not (window := shared or scan.window(index)):
                window = fallback = fallback or own_range(frames)
            frame = grey_levels(frame, window, scan.inverted)
        yield grey_or_rgb(frame)
