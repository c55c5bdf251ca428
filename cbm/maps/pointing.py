"""The pointing game (Zhang et al. 2018): how often a concept's map peaks inside the mask."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.maps.attribution import SIZE, concept_maps, uses_occlusion
from cbmtune.cbm.saved.model import Model
from cbmtune.cbm.saved.subject_views import stored_views
from cbmtune.datasets.dataset import Dataset

_MOST_SUBJECTS, _MOST_OCCLUDED = 300, 50


@dataclass(frozen=True)
class Pointings:
    """One concept's results, for the n subjects that have both it and a mask."""

    subjects: Array
    """[n] their places in the data set."""
    hits: Array
    """[n] whether the peak lies in the subject's mask."""
    areas: Array
    """[n] the mask's share of the subject's views."""
    swapped: Array
    """[n] the share of the other subjects' peaks that lie in this mask."""


def pointings(
    model: Model, dataset: Dataset, on_progress: Callable[[int, int], None] = lambda *_: None
) -> Iterator[tuple[str, Pointings]]:
    """For each concept that is not continuous. `dataset` has masks, and the model's concepts."""
    most = _MOST_OCCLUDED if uses_occlusion(model) else _MOST_SUBJECTS
    chosen = np.random.default_rng(0).permutation(len(dataset)) < most
    stored, found = stored_views(model.card, dataset, np.flatnonzero(chosen)), []
    outlines = dataset.where(chosen).subject_masks(SIZE)
    for done, (at, views, mask) in enumerate(
        zip(np.flatnonzero(chosen), stored, outlines, strict=True)
    ):
        on_progress(done, int(chosen.sum()))
        if mask.any() and (present := np.flatnonzero(dataset.concepts[at] == 1).tolist()):
            maps = concept_maps(model, views, present)
            found += [(c, at, mask, maps[:, k].argmax()) for k, c in enumerate(present)]
    for concept, columns in zip(dataset.schema.concepts, dataset.schema.slices, strict=True):
        own = [each for each in found if columns.start <= each[0] < columns.stop]
        if concept.kind != "continuous" and len(own) > 1:
            _, subjects, masks, peaks = zip(*own, strict=True)
            # Row i tries every peak on mask i. A peak in a view that it lacks goes to another.
            inside = np.stack([mask.take(peaks, mode="wrap") for mask in masks])
            hits, areas = inside.diagonal(), np.array([mask.mean() for mask in masks])
            swapped = (inside.sum(1) - hits) / (len(own) - 1)
            yield concept.name, Pointings(np.array(subjects), hits, areas, swapped)
