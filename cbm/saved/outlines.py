"""The range of the outlines that a model learnt from, by which it knows a mask of another kind."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
from scipy import ndimage
from scipy.spatial import ConvexHull

from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.datasets.schema import Frozen

SIZE = 256
"""The side at which masks are measured. Much below it, a small lesion passes for an ellipse."""
_LEAST_MARGIN = np.log(1.25)


class _Measure(NamedTuple):
    noise: float
    """Added before taking logarithms, so that values near 0 do not differ by their pixels alone."""
    too_low: str
    too_high: str


_MEASURES = {
    "border": _Measure(0.05, "lies clear of the image's border", "runs along the image's border"),
    "perimeter": _Measure(0.1, "has too smooth an edge", "is ragged or in many pieces"),
    "outside_box": _Measure(0.01, "is a box", "fills too little of its box"),
    "outside_ellipse": _Measure(0.002, "is an ellipse", "is too far from an ellipse"),
    "area": _Measure(1e-4, "is empty or too small", "is too large"),
}
_OF_ANY_MASK = ("border", "perimeter")


class Outlines(Frozen):
    """The lowest and highest logarithm that each measure of a mask may have."""

    limits: dict[str, tuple[float | None, float]]

    @classmethod
    def of(cls, masks: Iterable[Array], reads_shape: bool) -> Self:
        """The range over training masks [SIZE, SIZE], widened the more the fewer they are.

        A model that only cuts around its masks can take a box for an outline. It refuses only
        what marks no lesion at all, such as the scan itself.
        """
        measured = [_measure(mask) for mask in masks]
        limits: dict[str, tuple[float | None, float]] = {}
        for name in _MEASURES if reads_shape else _OF_ANY_MASK:
            if values := [own[name] for own in measured if name in own]:
                low, high = min(values), max(values)
                margin = max(_LEAST_MARGIN, 2 * (high - low) / np.sqrt(len(values)))
                limits[name] = low - margin if reads_shape else None, high + margin
        return cls(limits=limits)

    def fault(self, mask: Array) -> str:
        """How a mask [SIZE, SIZE] is unlike every training outline; empty if it is not."""
        for name, value in _measure(mask).items():
            low, high = self.limits.get(name, (None, np.inf))
            if value > high:
                return _MEASURES[name].too_high
            if low is not None and value < low:
                return _MEASURES[name].too_low
        return ""


def _measure(mask: Array) -> dict[str, float]:
    """The logarithm of each measure. An empty mask has only an area."""
    values = {"area": mask.mean()}
    if mask.any():
        rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
        marked = mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        inside, edge = np.argwhere(marked), np.argwhere(marked & ~ndimage.binary_erosion(marked))
        values |= {
            "border": np.mean([mask[0], mask[-1], mask[:, 0], mask[:, -1]]),
            "perimeter": len(edge) / np.sqrt(len(inside)),
            "outside_box": max(0, 1 - len(inside) / _least_box(edge)),
            "outside_ellipse": _outside_ellipse(inside),
        }
    return {
        name: float(np.log(values[name] + measure.noise))
        for name, measure in _MEASURES.items()
        if name in values
    }


def _least_box(pixels: Array) -> float:
    """The area of the smallest rectangle, at any angle, around pixels [n, 2]."""
    hull = ConvexHull((pixels[:, None] + [[0, 0], [0, 1], [1, 0], [1, 1]]).reshape(-1, 2))
    corners, normals = hull.points[hull.vertices], hull.equations[:, :2]
    across, along = corners @ normals.T, corners @ (normals[:, ::-1] * [1, -1]).T
    return float((np.ptp(across, axis=0) * np.ptp(along, axis=0)).min())


def _outside_ellipse(pixels: Array) -> float:
    """The share of pixels [n, 2] outside the ellipse that has their centre and covariance."""
    centred = pixels - pixels.mean(0)
    covariance = centred.T @ centred / len(pixels) + np.eye(2) / 12  # A pixel has its own width.
    return float((((centred @ np.linalg.inv(covariance)) * centred).sum(1) > 4).mean())
