"""The built-in data: subjects whose views are two to four of scikit-learn's handwritten digits.

A concept says that some view shows one of two digits, so only all the views together settle it.
The label is positive where the first two concepts outnumber the third.
"""

import io
from pathlib import Path

import numpy as np
from filelock import FileLock
from PIL import Image

from cbmtune.cluster.storage.paths import cache_home
from cbmtune.cluster.storage.uris import Store, open_store
from cbmtune.datasets.format.manifest import FORMAT, MANIFEST
from cbmtune.datasets.images.frames import File
from cbmtune.datasets.images.steps import DECODER, Preparation
from cbmtune.datasets.importing.cohort import Cohort, Source, Subject
from cbmtune.datasets.importing.writer import Options, write_dataset
from cbmtune.datasets.schema import Concept, Schema

_EDITION = 5
_SUBJECTS = 600
_PAIRS = ((0, 6), (1, 7), (2, 3), (4, 9), (5, 8))
_MISSING_SHARE = 0.03


def builtin_store() -> Store:
    """The data set's folder in the node's cache, written on first use."""
    folder = cache_home() / "builtin" / f"digits-{_EDITION}.{FORMAT}"
    store = open_store(str(folder))
    if not store.exists(MANIFEST):
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            if not store.exists(MANIFEST):
                write_dataset(_cohort(), Preparation(size=8, decoder=DECODER), store, Options())
    return store


def _cohort() -> Cohort:
    from sklearn.datasets import load_digits

    digits = load_digits()
    # RandomState's stream is frozen, so every node draws the same data whatever its NumPy.
    random = np.random.RandomState(0)
    counts = random.permutation(np.repeat([2, 3, 4], [210, 200, _SUBJECTS - 410]))
    members = np.split(random.permutation(len(digits.target)), np.cumsum(counts))[:-1]

    shown = [digits.target[own] for own in members]
    has = np.array([[np.isin(own, pair).any() for pair in _PAIRS] for own in shown], int)
    odd_lead = np.array([np.sign((2 * (own % 2) - 1).sum()) for own in shown])
    labels = has[:, 0] + has[:, 1] > has[:, 2]

    schema = Schema(
        classes=("negative", "positive"),
        concepts=(
            *(
                Concept(name=f"has_{a}_or_{b}", kind="binary", values=("no", "yes"))
                for a, b in _PAIRS
            ),
            Concept(name="majority", kind="categorical", values=("even", "tie", "odd")),
        ),
    )
    concepts = np.hstack([has, np.eye(3)[odd_lead + 1]]).astype(np.float32)
    for columns in schema.slices:
        concepts[random.random_sample(_SUBJECTS) < _MISSING_SHARE, columns] = np.nan
    subjects = [
        Subject(f"s{at:03}", f"s{at:03}", int(labels[at]), tuple(map(_source, digits.images[own])))
        for at, own in enumerate(members)
    ]
    return Cohort(schema, subjects, concepts)


def _source(ink: np.ndarray) -> Source:
    buffer = io.BytesIO()
    Image.fromarray((ink * 255 / 16).astype(np.uint8)).save(buffer, "PNG")
    return Source(File(Path("digit.png"), buffer.getvalue()))
