"""Finding a view's features among those of other data sets, so that grown data is quick to encode.

A view is known by the hash of the very pixels that the encoder is given. Beside each extraction in
the node's cache lies a journal of its rows' hashes, to which all its processes append.
"""

import hashlib
from collections.abc import Callable
from functools import cached_property

import numpy as np

from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cluster.storage.paths import cache_home
from cbmtune.datasets.cache import disk_errors, finished_rows

_RECORD = np.dtype([("hash", "V24"), ("row", "<i8")])


class EarlierFeatures:
    """For the cache entry `key` of so many `rows`. Entries of one `recipe` are encoded alike."""

    def __init__(self, recipe: str, key: str, rows: int) -> None:
        self.journal = cache_home() / "journals" / recipe / f"{key}.{rows}"

    def fill(self, start: int, views: Array, encode: Callable[[Array], Array]) -> Array:
        """The features of `views`, which are the rows from `start`. Only new ones are encoded."""
        hashes = [hashlib.sha256(view.tobytes()).digest()[:24] for view in views]
        new = np.array([own not in self._known for own in hashes])
        encoded = iter(encode(views[new]) if new.any() else ())
        found = (self._known.get(own) for own in hashes)
        features = np.stack([at[0][at[1]] if at else next(encoded) for at in found])
        records = np.array([(own, start + row) for row, own in enumerate(hashes)], _RECORD)
        with disk_errors(self.journal.parent):
            self.journal.parent.mkdir(parents=True, exist_ok=True)
            with self.journal.open("ab", buffering=0) as file:
                file.write(records.tobytes())
        return features

    @cached_property
    def _known(self) -> dict[bytes, tuple[Array, int]]:
        """Each hash, with the entry and the row that hold its features."""
        known: dict[bytes, tuple[Array, int]] = {}
        for journal in sorted(set(self.journal.parent.glob("*")) - {self.journal}):
            entry = finished_rows(journal.stem, int(journal.suffix[1:]))
            content = b"" if entry is None else journal.read_bytes()
            if entry is not None and len(content) % _RECORD.itemsize == 0:  # Or a write was cut.
                known |= {
                    own: (entry, row) for own, row in np.frombuffer(content, _RECORD).tolist()
                }
        return known
