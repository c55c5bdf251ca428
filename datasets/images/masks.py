"""Mask files as the pixels that they mark, in each frame of their image."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cbmtune.datasets.images.frames import grey_or_rgb
from cbmtune.datasets.images.readers.base import ImageReader, Values

_MOST_LABELS = 8
_MOST_SHADES = 48
_FEWEST_TO_JUDGE = 256


def marked_frames(mask: ImageReader, total: int) -> list[Image.Image]:
    """A 1-bit image for each of an image's `total` frames. A lone mask serves all of them."""
    if mask.total not in (1, total):
        raise ValueError(
            f"a mask of {mask.total} frames for an image of {total}. "
            "Give it one frame, or one for each of the image's"
        )
    marks = [Image.fromarray(_marked(each, mask.lossy)) for each in mask.labels(range(mask.total))]
    return marks * (total // mask.total)


def union(masks: Sequence[Image.Image]) -> Image.Image:
    return Image.fromarray(np.any([np.asarray(mask) for mask in masks], axis=0)).convert("L")


def _marked(frame: Image.Image | Values, lossy: bool) -> NDArray[np.bool_]:
    """Low values are region numbers in a label map, but soft edges in a black and white mask."""
    values = np.asarray(grey_or_rgb(frame) if isinstance(frame, Image.Image) else frame)
    values = np.nan_to_num(values.max(axis=2) if values.ndim == 3 else values)
    top = float(values.max())
    if _is_picture(values, top):
        raise ValueError("a picture, and not a mask that outlines a region. Check --mask")
    is_fraction = top <= 1 and values.dtype.kind == "f"
    is_white = top in (255, 65535) and len(np.unique(values[values > 0])) > _MOST_LABELS
    return np.asarray(values > (top / 8 if lossy or is_fraction or is_white else 0))


def _is_picture(values: Values, top: float) -> bool:
    """A mask may have many levels, as labels or as a soft edge, but it has no texture."""
    lit = values > top / 8
    if lit.sum() < _FEWEST_TO_JUDGE or len(np.unique(values[lit])) <= _MOST_SHADES:
        return False
    middle = values[:, 1:-1]
    peaks = (middle > values[:, :-2]) & (middle > values[:, 2:]) & lit[:, 1:-1]
    darker, lighter = np.quantile(values[lit], [0.25, 0.75])
    return bool(peaks.sum() > lit.sum() / 40 and lighter - darker > top / 16)
