"""Decoding as release 0.1.0 did it, for the models that were trained on its pixels.

It stretches each deep frame to its own range, ignores pixel spacing, and gives every frame the
middle frame of a mask. Nothing here may change, or stored models would change their answers.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from cbmtune.datasets.images.frames import File, Frame, check_size, evenly_spaced, grey_or_rgb
from cbmtune.datasets.images.readers.pictures import Picture


def read_frames(file: File, masks: Sequence[File], most: int) -> Iterator[Frame]:
    for frame in _frames(file, most):
        yield replace(frame, mask=_union(masks, frame.image.size)) if masks else frame


def _frames(file: File, most: int) -> Iterator[Frame]:
    with file.reading() as stream:
        is_dicom = stream.read(132)[128:] == b"DICM"
        stream.seek(0)
        yield from (_dicom_frames if is_dicom else _pillow_frames)(stream, most)


def _pillow_frames(stream: BinaryIO, most: int) -> Iterator[Frame]:
    picture = Picture(stream)
    image = picture.image
    total = getattr(image, "n_frames", 1) if image.format == "TIFF" else 1
    for index in evenly_spaced(range(total), most):
        image.seek(index)
        check_size(*image.size)
        upright = ImageOps.exif_transpose(image)
        if upright.mode.startswith(("I", "F")):
            upright = Image.fromarray(_stretched(np.asarray(upright)))
        yield Frame(grey_or_rgb(upright), jpeg=picture.jpeg(), skipped=max(0, total - most))


def _dicom_frames(stream: BinaryIO, most: int) -> Iterator[Frame]:
    from cbmtune.datasets.images.readers.dicom import Dicom

    scan = Dicom(stream)
    from pydicom.pixels import processing

    header, skipped = scan.header, max(0, scan.total - most)
    for values in scan.labels(evenly_spaced(range(scan.total), most)):
        if scan.colours == "PALETTE COLOR":
            values = processing.apply_color_lut(values, header)[..., :3]
        elif scan.colours.startswith("MONOCHROME"):
            values = processing.apply_voi_lut(processing.apply_modality_lut(values, header), header)
        shown = values if values.dtype == np.uint8 else _stretched(values)
        image = Image.fromarray(255 - shown if scan.inverted else shown)
        yield Frame(grey_or_rgb(image), skipped=skipped)


def _stretched(values: NDArray[np.generic]) -> NDArray[np.uint8]:
    scaled = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
    scaled -= scaled.min()
    scaled *= 255 / (float(scaled.max()) or 1)
    return scaled.round(out=scaled).astype(np.uint8)


def _union(masks: Sequence[File], size: tuple[int, int]) -> Image.Image:
    marked = np.zeros(size[::-1], bool)
    for mask in masks:
        [frame] = _frames(mask, 1)
        if frame.image.size != size:
            raise mask.refusal(f"a mask of {frame.image.size} pixels for an image of {size}")
        levels = np.asarray(frame.image.convert("L"))
        marked |= levels > (31 if levels.max() > 127 else 0)
    return Image.fromarray(marked.astype(np.uint8) * 255)
