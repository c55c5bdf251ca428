"""Finding the images that are one picture saved twice, in O(n log n) time.

Two images are copies if their signatures are far closer to each other than either is to the images
of further subjects (Lowe's ratio test). Whatever all images share, such as a vignette, cancels out
of every distance. And where a data set's images are all much alike, copies must be closer still.
Two images that each have a noise of their own are not copies.

Neighbours are sought in the leaves of a forest of random projection trees. All the arithmetic
on signatures is exact, so every machine finds the same pairs.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from cbmtune.datasets.images.signature import CODE, UNIT, Signatures, differ_in_grain

Indices = NDArray[np.int64]
Floats = NDArray[np.float64]

_LEAF = 768
_TREES = 6
# benchmarks/near_copies.py measures the effect of the rest.
_RATIO, _RATIO_GAIN = 0.22, 0.26
_CROWD_RATIO = 0.07
_ALONE, _NEARLY_EQUAL = 0.3, 0.08
_ICON = 16
_NOISE, _NOISE_OF_ONE_PIXEL = 0.55 * UNIT, 40 * UNIT


def near_pairs(signatures: Signatures, subjects: Indices) -> Indices:
    """[pairs, 2]: rows of `signatures` [n, WIDTH] that are copies, enough to connect every set.

    `subjects` [n] numbers each row's subject. Blank images are nobody's copies.
    """
    rows = np.flatnonzero(signatures[:, 0])
    if not len(rows):
        return np.zeros((0, 2), np.int64)
    packed = np.ascontiguousarray(signatures[rows]).view(f"V{signatures[0].nbytes}").ravel()
    _, firsts, inverse = np.unique(packed, return_index=True, return_inverse=True)
    distinct = rows[firsts]
    equal = np.column_stack([rows, distinct[inverse]])
    near = distinct[_search(signatures[distinct], subjects[distinct])]
    return np.concatenate([equal[equal[:, 0] != equal[:, 1]], near])


def _search(signatures: Signatures, subjects: Indices) -> Indices:
    codes, count = signatures[:, CODE], len(np.unique(subjects))
    lengths = np.sqrt(np.einsum("ij,ij->i", codes, codes, dtype=float)).clip(1)
    # Resampling and compression move a small image's signature further than a large one's.
    noise = np.maximum(_NOISE, _NOISE_OF_ONE_PIXEL / signatures[:, 0])
    few = min(max(count // 3, 4), 7)
    ranks = few, max(few, min(count // 5, 32))
    limits = (_RATIO + _RATIO_GAIN) * lengths
    found = []
    for leaf in _leaves(codes):
        leaf = leaf[np.argsort(subjects[leaf], kind="stable")]
        block, owners = codes[leaf].astype(float), subjects[leaf]
        squares = (block**2).sum(axis=1)
        squared = squares[:, None] + squares - 2 * block @ block.T
        squared[owners[:, None] == owners] = np.inf
        # Only images with a possible copy need a limit, but then from every tree.
        near = np.flatnonzero(squared.min(axis=1) < limits[leaf] ** 2)
        by_subject = np.minimum.reduceat(squared[near], np.unique(owners, True)[1], axis=1)
        own = _limits(np.sqrt(np.sort(by_subject, axis=1)), lengths[leaf[near]], ranks)
        limits[leaf[near]] = np.minimum(limits[leaf[near]], own)
        one, other = np.nonzero(squared[near] < limits[leaf[near], None] ** 2)
        found.append((leaf[near[one]], leaf[other], np.sqrt(squared[near[one], other])))
    one, other, distance = (np.concatenate(each) for each in zip(*found, strict=True))
    allowed = np.minimum(
        np.minimum(limits[one], limits[other]), np.maximum(noise[one], noise[other])
    )
    # Among icons, different images are often as close as copies are.
    allowed[np.maximum(signatures[one, 0], signatures[other, 0]) < _ICON] /= 2
    close = distance < allowed
    pairs, firsts = np.unique(np.sort([one, other], axis=0).T[close], True, axis=0)
    # Compression can give a smooth image a new grain. That counts for nothing where two images
    # are nearly equal and no other is like them.
    is_plain = (limits > _ALONE * lengths)[pairs].all(axis=1) & (
        distance[close][firsts] < _NEARLY_EQUAL * lengths[pairs[:, 0]]
    )
    return np.asarray(pairs[is_plain | ~differ_in_grain(*signatures[pairs.T])])


def _limits(distances: Floats, lengths: Floats, ranks: tuple[int, int]) -> Floats:
    """How close each image's copies must be, from its sorted distances to the other subjects.

    The yardstick is the subject at the first rank. An image that was saved more often than that
    has only its own copies so near, and is measured more strictly against the second rank.
    """
    last = distances.shape[1] - 1  # It is the image's own subject, at an infinite distance.
    few, many = (
        np.minimum(distances[:, at] / lengths, 1)
        for at in (max(0, min(ranks[0], last) - 1), min(ranks[1] - 1, last))
    )
    shares: Floats = np.maximum(few * (_RATIO + _RATIO_GAIN * few), _CROWD_RATIO * many**2)
    return lengths * shares


def _leaves(codes: Signatures) -> Iterator[Indices]:
    """Sets of rows that lie near each other. A node is halved along a line through two rows."""
    random = np.random.RandomState(0)  # Its stream is frozen across NumPy's versions.
    nodes = [np.arange(len(codes))] * (_TREES if len(codes) > _LEAF else 1)
    while nodes:
        if len(rows := nodes.pop()) <= _LEAF:
            yield rows
            continue
        one, other = codes[rows[random.randint(len(rows), size=2)]].astype(np.int64)
        along = np.einsum("ij,j->i", codes[rows], one - other)
        nodes += np.array_split(rows[np.argsort(along, kind="stable")], 2)
