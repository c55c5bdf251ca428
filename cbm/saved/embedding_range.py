"""Where a model's training embeddings lie, to refuse those of another encoder or scale."""

from functools import cached_property

import numpy as np

from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.datasets.schema import Frozen

_SAMPLE = 4096
_FACTOR = 2.0
"""How many times farther out, or shorter, than any training embedding one may be."""
_DEVIATIONS = 3.0


class EmbeddingRange(Frozen):
    mean: tuple[float, ...]
    farthest: float
    """The greatest distance of a training embedding from `mean`."""
    shortest: float
    """The least norm of a training embedding."""
    least_cosine: float
    """With `mean`. It is well below that of any training embedding."""

    @classmethod
    def of(cls, rows: Array) -> "EmbeddingRange":
        """From all training embeddings [V, width], which need not fit in memory."""
        mean = rows[:: 1 + len(rows) // _SAMPLE].mean(0, dtype=float)
        parts = [_measured(rows[at : at + _SAMPLE], mean) for at in range(0, len(rows), _SAMPLE)]
        distances, norms, cosines = np.concatenate(parts, 1)
        least = min(cosines.min() / _FACTOR, cosines.min() - _DEVIATIONS * cosines.std())
        return cls(
            mean=tuple(mean.tolist()),
            farthest=distances.max(),
            shortest=norms.min(),
            least_cosine=least,
        )

    @cached_property
    def _centre(self) -> Array:
        return np.array(self.mean)

    def fault(self, vectors: Array) -> str:
        """Why one subject's embeddings are unlike these, if they are."""
        distance, norm, cosine = np.median(_measured(vectors, self._centre), 1)
        if norm < self.shortest / _FACTOR:
            found = f"has a norm of {norm:.3g}, and none in training had under {self.shortest:.3g}"
        elif distance > self.farthest * _FACTOR:
            found = (
                f"lies {distance:.3g} from the mean of those in training, which all lay within "
                f"{self.farthest:.3g}"
            )
        elif cosine < self.least_cosine:
            found = f"points elsewhere than those in training (cosine {cosine:.2f} with their mean)"
        else:
            return ""
        return f"its embedding {found}. Make it with the same encoder and normalisation as those."


def _measured(vectors: Array, mean: Array) -> Array:
    """[3, V] the distances from the mean, the norms, and the cosines with the mean."""
    distances, norms = (
        np.linalg.norm(own, axis=1) for own in (vectors - mean, vectors.astype(float))
    )
    return np.stack([distances, norms, vectors @ mean / (norms * np.linalg.norm(mean) + 1e-30)])
