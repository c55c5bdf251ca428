"""Subjects' pixels on their way to a model, with a refusal of those unlike its training data."""

from collections.abc import Iterable, Sequence

import numpy as np

from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.saved import outlines
from cbmtune.cbm.saved.card import Card
from cbmtune.cluster.errors import UserError
from cbmtune.datasets.dataset import Dataset
from cbmtune.datasets.images.decoding import open_image
from cbmtune.datasets.images.frames import File
from cbmtune.datasets.images.preparation import framed_views, pair_masks, prepare, square_mask
from cbmtune.datasets.importing.cohort import Source

_MOST_UNLIKE = 0.2
"""A data set with a larger share of refused subjects is refused as a whole."""


def from_files(card: Card, sources: Sequence[Source]) -> Array:
    """One subject's views, prepared as the training data was."""
    if not sources:
        raise UserError("No image was found for this subject.")
    if card.needs_masks and (bare := [own.image.path for own in sources if not own.masks]):
        raise UserError(f"{bare[0]} needs its mask, which this model uses. Give it with --mask.")
    steps, images = card.preparation, [own.image for own in sources]
    views = [view for own in sources for view in prepare(own.image, own.masks, steps)]
    _require_one_subject(card, images, len(views))
    masks = (square_mask(view.mask, outlines.SIZE, steps) for view in views)
    if fault := _fault(card, len(views), masks):
        raise UserError(f"{sources[0].image.path}: {fault}")
    return framed_views(views, steps, *card.config.framing)


def one_subject(
    card: Card, images: Sequence[File], masks: Sequence[File], by_name: bool = True
) -> list[Source]:
    """One subject's images, each with its masks: `by_name` if it can be, or else in order."""
    _require_one_subject(card, images, len(images) * max(1, card.preparation.patches))
    by_path = {mask.path: mask for mask in masks}
    if twin := next((mask for mask in masks if by_path[mask.path] != mask), None):
        raise UserError(f"Two different masks are named {twin.path}. Rename one.")
    paired = pair_masks([image.path for image in images], [mask.path for mask in masks], by_name)
    return [
        Source(image, tuple(by_path[path] for path in own))
        for image, own in zip(images, paired, strict=True)
    ]


def _require_one_subject(card: Card, images: Sequence[File], views: int) -> None:
    """Refuse files that cannot all be views of one subject, since they would get one answer."""
    if len(images) < 2:
        return
    if views > (most := card.data.most_views):
        cause = f"no subject that it learnt from had more than {most} view(s)"
    elif len(patients := _patient_ids(images)) > 1:
        cause = f"their DICOM headers name {len(patients)} patients"
    else:
        return
    raise UserError(
        f"The model would give one answer for these {len(images):,} images, but {cause}. For an "
        "answer each, run `cbm-tune predict MODEL FOLDER --out FILE.csv`. If they are of one "
        "subject, give fewer, or import them and use --data."
    )


def _patient_ids(images: Sequence[File]) -> set[str]:
    found = set()
    for image in images:
        with image.reading() as stream:
            found.add(open_image(stream).patient)
    return found - {""}


def check_dataset(card: Card, dataset: Dataset) -> list[str]:
    """Refuse data that does not suit the model. Gives each subject's own fault, mostly none."""
    if differences := card.preparation.differences(dataset.preparation):
        steps = (f"{name} is {theirs}, not {ours}" for name, (ours, theirs) in differences.items())
        raise UserError(
            f"{dataset.uri} was not prepared as the model's training data was: {'; '.join(steps)}. "
            "Import it again with --like MODEL."
        )
    masks = dataset.subject_masks(outlines.SIZE) if card.outlines else [np.empty(0)] * len(dataset)
    faults = [_fault(card, *own) for own in zip(np.diff(dataset.offsets), masks, strict=True)]
    if len(unlike := np.flatnonzero(list(map(bool, faults)))) > _MOST_UNLIKE * len(dataset):
        raise UserError(
            f"{len(unlike):,} of the {len(dataset):,} subjects of {dataset.uri} do not suit the "
            f"model. The first is {dataset.ids[unlike[0]]}: {faults[unlike[0]]}"
        )
    return faults


def _fault(card: Card, views: int, masks: Iterable[Array]) -> str:
    data = card.data
    # Where every clip was cut down to the same number of frames, that number says nothing.
    fixed = data.fewest_views == data.most_views != card.preparation.frames
    if fixed and views < data.fewest_views:
        return (
            f"it has {views} view(s), and every subject that the model learnt from had "
            f"{data.fewest_views}. Give them all."
        )
    if card.outlines and (fault := next(filter(None, map(card.outlines.fault, masks)), "")):
        return (
            f"its mask {fault}, unlike every outline that the model learnt from. Trace the "
            "outline as it was traced in the training data."
        )
    return ""
