"""A short signature of an image that hardly changes when it is resized or compressed.

A 32 × 32 grey thumbnail is band-pass filtered, and its local contrast is evened out so that a
bright border does not outweigh faint texture. A fixed random projection then keeps the distances
between thumbnails in 128 numbers, which are too few to give the picture back.

The signature also samples the image's grain. Two subjects may show nearly the same shape, but
never with the same noise.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageStat

Signatures = NDArray[np.int16]
"""[..., WIDTH], in the columns below. All are 0 for a blank image."""

SIZE = slice(0, 2)
"""The image's shorter and longer side."""
_STRENGTH, _GRAIN = 2, slice(3, 35)
CODE = slice(35, 163)
WIDTH = CODE.stop
UNIT = 1024
"""The length of a code whose filtered thumbnail has a root mean square of 1."""

_SIDE = 32
_CENTRE = 7, 25
_FLAT_RANGE, _FLAT_SPREAD = 4, 2.5  # In grey levels: of the thumbnail, and of the image itself.
_FAINT = 0.3 * UNIT
_MOST_REFERENCES = 256


def _blur(sigma: float) -> NDArray[np.float64]:
    weights = np.exp(-0.5 * (np.subtract.outer(range(_SIDE), range(_SIDE)) / sigma) ** 2)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))


_FINE, _LOCAL, _COARSE = map(_blur, (0.5, 1, 2.5))
# From a hash, which no library's upgrade can change: stored models hold these signatures.
_BITS = np.unpackbits(np.frombuffer(hashlib.shake_256(b"cbm-tune").digest(_SIDE**2 * 16), np.uint8))
_PROJECTION = (2 * _BITS.astype(np.float32) - 1).reshape(-1, _SIDE**2)
_SPOTS = 0.2 + 0.6 * np.packbits(_BITS[:8192]).view("<u2").reshape(2, 256) / 2**16


def signature(image: Image.Image) -> Signatures:
    """The shorter side is negative where the image's centre is flat: see `without_blanks`."""
    grey = image.convert("L")
    thumbnail = np.asarray(grey.convert("F").resize((_SIDE, _SIDE), Image.Resampling.BILINEAR))
    detail = _FINE @ thumbnail @ _FINE.T - _COARSE @ thumbnail @ _COARSE.T
    evened = detail / np.sqrt(np.sqrt(_LOCAL @ detail**2 @ _LOCAL.T) + 2)
    code = _PROJECTION @ evened.ravel().astype(np.float32) * (UNIT / _PROJECTION.size**0.5)
    shorter, longer = sorted(min(side, 2**15 - 1) for side in image.size)
    shorter *= -1 if _has_flat_centre(grey, thumbnail) else 1
    return np.concatenate([[shorter, longer], _grain(grey), code.round()]).astype(np.int16)


def differ_in_grain(one: Signatures, other: Signatures) -> NDArray[np.bool_]:
    """[pairs]: whether two images of one size have noise as strong as each other's, but their own.

    Saving an image again either keeps its noise or smooths it away.
    """

    def signs(signatures: Signatures) -> NDArray[np.float64]:
        bits = np.unpackbits(signatures[:, _GRAIN].astype("<i2").view(np.uint8), axis=1)
        return np.asarray(np.subtract(*np.hsplit(bits.astype(float), 2)))

    first, second = signs(one), signs(other)
    counts = abs(first).sum(axis=1), abs(second).sum(axis=1)
    weaker, stronger = np.sort([one[:, _STRENGTH], other[:, _STRENGTH]], axis=0)
    return np.asarray(
        (one[:, SIZE] == other[:, SIZE]).all(axis=1)
        & (np.minimum(*counts) >= 32)
        & (weaker > 0.7 * stronger)
        & ((first * second).sum(axis=1) < 0.22 * np.sqrt(counts[0] * counts[1]))
    )


def without_blanks(signatures: Signatures) -> Signatures:
    """The signatures [V, k, WIDTH] of a data set's views, with those of blank views set to 0.

    A view is judged by its last signature. It is blank if its centre is flat, and the rest is
    either flat too, or only the border or overlay that other images have around their content.
    """
    sides, codes = signatures[:, -1, 0], signatures[:, -1, CODE]
    hollow = codes[sides < 0].astype(float)
    filled = np.flatnonzero(sides > 0)
    energy = (hollow**2).sum(axis=1)
    is_blank = energy < _FAINT**2
    if len(filled) and len(hollow):
        references = codes[filled[:: 1 + len(filled) // _MOST_REFERENCES]].astype(float)
        is_blank |= np.quantile(hollow @ references.T, 0.9, axis=1) > 0.7 * energy
    judged = signatures.copy()
    judged[..., 0] = abs(judged[..., 0])
    judged[np.flatnonzero(sides < 0)[is_blank]] = 0
    return judged


def _grain(grey: Image.Image) -> NDArray[np.int64]:
    """The Laplacian at fixed spots: its strength, and bits for where it is clearly not 0."""
    pixels = np.asarray(grey)
    y, x = (_SPOTS * np.array(pixels.shape)[:, None]).astype(int)

    def near(down: int, right: int) -> NDArray[np.int64]:
        return np.asarray(pixels[(y + down) % grey.height, (x + right) % grey.width], np.int64)

    laplacian = 4 * near(0, 0) - near(-1, 0) - near(1, 0) - near(0, -1) - near(0, 1)
    bits = np.packbits([laplacian >= 4, laplacian <= -4]).view("<i2")
    return np.concatenate([[abs(laplacian).clip(max=64).sum()], bits])


def _has_flat_centre(grey: Image.Image, thumbnail: NDArray[np.float32]) -> bool:
    if np.ptp(thumbnail[slice(*_CENTRE), slice(*_CENTRE)]) > _FLAT_RANGE:
        return False
    (left, right), (top, bottom) = (np.multiply(_CENTRE, side) // _SIDE for side in grey.size)
    return ImageStat.Stat(grey.crop((left, top, right + 1, bottom + 1))).stddev[0] < _FLAT_SPREAD
