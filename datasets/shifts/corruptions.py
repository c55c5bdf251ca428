"""Seven corruptions of a view, each at five severities. Lengths are shares of the view's side."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter, ImageOps

Corruption = Literal["noise", "blur", "zoom-blur", "snow", "fog", "brightness", "contrast"]
Floats = NDArray[Any]
Random = np.random.Generator


def _floats(image: Image.Image) -> Floats:
    return np.asarray(np.asarray(image) / 255)


def _noise(image: Image.Image, level: float, random: Random) -> Floats:
    return _floats(image) + random.normal(0, 0.38 * level, (*image.size, 3))


def _blur(image: Image.Image, level: float, random: Random) -> Floats:
    return _floats(image.filter(ImageFilter.GaussianBlur(0.03 * level * image.width)))


def _zoom_blur(image: Image.Image, level: float, random: Random) -> Floats:
    zooms = (ImageOps.fit(image, image.size, bleed=b) for b in np.linspace(0, 0.12 * level, 8))
    return np.asarray(np.mean([_floats(zoom) for zoom in zooms], 0))


def _snow(image: Image.Image, level: float, random: Random) -> Floats:
    flakes = random.random(image.size) < 0.02 * level
    length, slant = max(1, image.width // 30), random.uniform(-1, 1)
    streaks = np.any([np.roll(flakes, (at, round(at * slant)), (0, 1)) for at in range(length)], 0)
    return np.where(streaks[..., None], 1, _floats(image) * (1 - 0.4 * level) + 0.4 * level)


def _fog(image: Image.Image, level: float, random: Random) -> Floats:
    cloud = np.zeros(image.size)
    for octave in range(1, 5):
        coarse = Image.fromarray(random.random((2**octave,) * 2, np.float32))
        cloud += np.asarray(coarse.resize(image.size, Image.Resampling.BICUBIC)) / 2**octave
    return (_floats(image) + 3 * level * cloud[..., None]) / (1 + 3 * level)


def _brightness(image: Image.Image, level: float, random: Random) -> Floats:
    return _floats(image) + 0.5 * level


def _contrast(image: Image.Image, level: float, random: Random) -> Floats:
    mean = _floats(image).mean((0, 1))
    return np.asarray(mean + (_floats(image) - mean) * 0.05**level)


_CORRUPTIONS: dict[Corruption, Callable[[Image.Image, float, Random], Floats]] = {
    "noise": _noise,
    "blur": _blur,
    "zoom-blur": _zoom_blur,
    "snow": _snow,
    "fog": _fog,
    "brightness": _brightness,
    "contrast": _contrast,
}


def corrupt(
    view: NDArray[np.uint8], name: Corruption, severity: int, random: Random
) -> NDArray[np.uint8]:
    changed = _CORRUPTIONS[name](Image.fromarray(view), severity / 5, random)
    return np.asarray((255 * changed.clip(0, 1)).round(), np.uint8)
