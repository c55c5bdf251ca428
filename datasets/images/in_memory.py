"""PIL images and arrays as files held in memory, so that they go through the readers of files."""

import io
from collections.abc import Sequence
from contextlib import suppress
from os import PathLike, fsdecode
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from cbmtune.cluster.errors import UserError
from cbmtune.datasets.images.frames import File
from cbmtune.datasets.images.readers.pictures import DEEP_GREY, FORMATS
from cbmtune.datasets.images.steps import Preparation


class HasArray(Protocol):
    """A NumPy array, or a torch tensor on the CPU."""

    def __array__(self) -> NDArray[Any]: ...


ImageLike = str | PathLike[str] | Image.Image | HasArray
Images = ImageLike | Sequence[ImageLike]

_CHANNELS = (1, 3, 4)


def as_files(given: Images, steps: Preparation, masks: bool = False) -> list[File]:
    """One file for each image. What is not in a list or tuple is one image."""
    is_many = isinstance(given, Sequence) and not isinstance(given, str | bytes)
    is_names = isinstance(given, np.ndarray) and given.ndim == 1 and given.dtype.kind in "OU"
    is_many |= is_names or hasattr(given, "__next__")
    if steps.embedding and isinstance(given, list) and any(isinstance(x, float) for x in given):
        is_many = False
    files = []
    for number, image in enumerate(given if is_many else [given], 1):  # type: ignore[arg-type]
        name = f"{'mask' if masks else 'image'}-{number}"
        if isinstance(image, str | PathLike):
            files.append(File(Path(image)))
        elif steps.embedding:
            with File(Path("embedding"), b"").reading():
                np.save(content := io.BytesIO(), np.asarray(image), allow_pickle=False)
            files.append(File(Path(f"embedding-{number}"), content.getvalue()))
        elif isinstance(image, Image.Image):
            with File(Path(name), b"").reading():  # Its pixels may not have been read yet.
                files.append(_of_picture(image, name))
        elif hasattr(image, "__array__"):
            with File(Path(name), b"").reading():
                values = _checked(np.asarray(image), None if masks else steps)
                files.append(_of_picture(Image.fromarray(values), name))
        else:
            raise UserError(
                f"{name} is a {type(image).__name__}. Give a path, a PIL image or an array."
            )
    return files


def _of_picture(image: Image.Image, name: str) -> File:
    if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":
        raise ValueError(
            "a PIL image of several frames. Give its path for all of them, or `image.copy()` for "
            "the current one"
        )
    # The file says more than Pillow keeps of it, such as 16-bit colour and a mask's name.
    if path := fsdecode(getattr(image, "filename", "")):
        with suppress(OSError), Image.open(path, formats=FORMATS) as stored:
            if _content(stored) == _content(image):
                return File(Path(path))
    upright, options = ImageOps.exif_transpose(image), {}
    if image.format in (None, "PNG", "TIFF") and "dpi" in image.info and "jfif" not in image.info:
        options["dpi"] = image.info["dpi"]
    if upright.mode.startswith(("I", "F")):
        upright.save(content := io.BytesIO(), "TIFF", compression=None, **options)
    else:
        plain = upright.mode in ("1", "L", "LA", "P", "RGB", "RGBA")
        upright = upright if plain else upright.convert("RGBA")
        upright.save(content := io.BytesIO(), "PNG", compress_level=0, **options)
    return File(Path(name), content.getvalue())


def _content(image: Image.Image) -> tuple[object, ...]:
    return image.tobytes(), image.mode, image.size, image.getpalette()


def _checked(values: NDArray[Any], steps: Preparation | None) -> NDArray[Any]:
    """An array as Pillow takes it, if it can mean only one thing. A mask has no `steps`."""
    shape = values.shape
    is_plain = values.ndim == 2 or (values.ndim == 3 and shape[2] in _CHANNELS)
    if not is_plain or min(shape[:2]) <= max(_CHANNELS):
        raise ValueError(
            f"an array of shape {shape}, whose axes are unclear. Give [height, width] or "
            "[height, width, 3] in RGB order, and several views as a list of those"
        )
    values = values[..., 0] if shape[2:] == (1,) else values
    if values.dtype == np.uint8 or (steps is None and values.dtype == bool and values.ndim == 2):
        return values
    is_grey = values.ndim == 2 and values.dtype.kind in "iuf"
    if is_grey and steps is None:
        return values.astype(np.float32)
    if is_grey and steps and DEEP_GREY in steps.scales:
        if (scale := steps.scales[DEEP_GREY]) and np.ptp(values.astype(float)) < np.ptp(
            scale
        ) / 255:
            raise ValueError(
                f"its values run from {values.min():g} to {values.max():g}, and those of the "
                f"training images from {scale[0]:g} to {scale[1]:g}. Give them in that unit"
            )
        return values.astype(np.float32)
    raise ValueError(
        f"an array of {values.dtype} from {values.min():g} to {values.max():g}, so it is unclear "
        "which value is white. Give uint8 from 0 to 255, not normalised, or the file's path"
    )
