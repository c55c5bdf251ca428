"""Which views of a data set are copies of the views of another, such as a model's training data."""

import numpy as np
from numpy.typing import NDArray

from cbmtune.datasets.dataset import Dataset
from cbmtune.datasets.groups import connected
from cbmtune.datasets.images.near_copies import near_pairs
from cbmtune.datasets.images.signature import WIDTH


def signatures(dataset: Dataset) -> NDArray[np.int16]:
    """[rows, 1 + WIDTH]: what `copies_of` needs to know of a data set, with no picture or name.

    A view has one or two rows. The first column is 1 where a new subject begins.
    """
    if dataset.preparation.embedding:  # Only an image can be told to be a copy.
        return np.zeros((0, 1 + WIDTH), np.int16)
    own = dataset.signatures()
    begins = np.zeros((*own.shape[:2], 1), np.int16)
    begins[dataset.offsets[:-1], 0] = 1
    return np.concatenate([begins, own], axis=2).reshape(-1, 1 + WIDTH)


def copies_of(known: NDArray[np.int16], dataset: Dataset) -> NDArray[np.bool_]:
    """[V]: whether the view is one of those in `known`, as it was or resized or recompressed."""
    if dataset.preparation.embedding:
        return np.zeros(len(dataset.view_hashes), bool)
    both = np.concatenate([known, signatures(dataset)])
    firsts = connected(len(both), near_pairs(both[:, 1:], both[:, 0].cumsum(dtype=np.int64)))
    is_copy = firsts[len(known) :] < len(known)
    return np.asarray(is_copy.reshape(len(dataset.view_hashes), -1).any(axis=1))


def blank_views(dataset: Dataset) -> NDArray[np.bool_]:
    """[V]: whether the view shows nothing, so that an identical one is no sign of a leak."""
    if dataset.preparation.embedding:
        return np.zeros(len(dataset.view_hashes), bool)
    return np.asarray(dataset.signatures()[:, 0, 0] == 0)
