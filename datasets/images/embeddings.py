"""Views that are precomputed embeddings: one vector each, in place of an image."""

import hashlib
import io
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cbmtune.datasets.images.frames import File, UnreadableImage
from cbmtune.datasets.images.preparation import View
from cbmtune.datasets.images.signature import WIDTH

_LARGEST = 1e15
"""The square of a larger number would overflow in float32 when features are standardised."""
_NO_SIGNATURES = np.zeros((0, WIDTH), np.int16)


def load_npy(file: File) -> NDArray[Any]:
    """The numbers in a `.npy` file, which is mapped and not read. Raises UnreadableImage."""
    with file.reading() as stream:
        if stream.read(6) != np.lib.format.MAGIC_PREFIX:
            raise file.refusal("not a .npy file. Save the embeddings with numpy.save")
        if file.content is None:
            array = np.asarray(np.load(file.path, "r"))
        else:
            array = np.load(io.BytesIO(file.content))
    if array.dtype.kind not in "fiub" or not array.ndim or not array.size:
        raise file.refusal(f"it holds {array.dtype} of shape {array.shape}, and no embeddings")
    return array


def as_vectors(array: NDArray[Any]) -> NDArray[Any]:
    """One subject's array with any needless axes dropped: [views, width] if it is embeddings."""
    return np.atleast_2d(array.squeeze())


def vector_views(array: NDArray[Any], width: int, place: str) -> list[View]:
    """The views of one subject's vector or matrix. Raises UnreadableImage, which names `place`."""
    vectors = as_vectors(array)
    if vectors.shape[1:] != (width,):
        raise UnreadableImage(
            f"{place}: its shape is {array.shape}, but each embedding must have {width:,} numbers"
        )
    if not (usable := np.abs(vectors, dtype=np.float64) < _LARGEST).all():
        raise UnreadableImage(f"{place}: the embedding holds the value {vectors[~usable][0]}")
    encoded = [vector.tobytes() for vector in vectors.astype("<f4")]
    hashes = [hashlib.sha256(own).hexdigest()[:32] for own in encoded]
    return [View(own, None, h, h, _NO_SIGNATURES) for own, h in zip(encoded, hashes, strict=True)]


def stored_vectors(encoded: Iterable[bytes]) -> NDArray[np.float32]:
    """[V, width] from stored views."""
    return np.stack([np.frombuffer(own, "<f4") for own in encoded])
