"""A hundred first-order and texture features of a view, from scikit-image."""

import numpy as np
from scipy import stats
from skimage.feature import graycomatrix, graycoprops, local_binary_pattern
from skimage.measure import shannon_entropy

from cbmtune.cbm.evaluation.metrics import Array

_LEVELS = 32
_TEXTURES = ("contrast", "dissimilarity", "homogeneity", "energy", "correlation", "ASM")
_TEXTURES += ("variance", "entropy")  # type: ignore[assignment]


def radiomic_features(grey: Array) -> Array:
    """From uint8 [S, S]: 16 of the intensities, 64 of their co-occurrence and 20 local patterns."""
    values = grey.ravel().astype(float)
    spread = values.std()
    shape = [stats.skew(values), stats.kurtosis(values)] if spread else [0, 0]
    first_order = [values.mean(), spread, *shape, shannon_entropy(grey)]
    first_order += np.percentile(values, np.linspace(0, 100, 11)).tolist()
    angles = np.arange(4) * np.pi / 4
    pairs = graycomatrix(grey // (256 // _LEVELS), [1, 2, 3, 5], angles, _LEVELS, True, True)
    textures = np.array([graycoprops(pairs, name) for name in _TEXTURES])
    patterns = [
        np.bincount(local_binary_pattern(grey, 8, radius, "uniform").astype(int).ravel(), None, 10)
        for radius in (1, 2)
    ]
    over_angles = textures.mean(-1).ravel(), np.ptp(textures, axis=-1).ravel()
    return np.concatenate([first_order, *over_angles, np.ravel(patterns) / grey.size])
