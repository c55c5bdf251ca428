"""Subjects' pixels on their way to a model, with a refusal of those unlike its training data."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import numpy as np

from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.saved import outlines
from cbmtune.cbm.saved.card import Card
from cbmtune.cluster.errors import UserError
from cbmtune.datasets.dataset import Dataset
from cbmtune.datasets.images.preparation import framed, prepare, square, square_mask
from cbmtune.datasets.importing.cohort import Source

_MOST_UNLIKE = 0.2
"""A data set with a larger share of refused subjects is refused as a whole."""
_MUST_AGREE = ("cut", "mask_margin", "ultrasound", "patches", "square", "crop", "size", "frames")


def from_files(card: Card, sources: Sequence[Source]) -> Array:
    """One subject's views, prepared as the training data was."""
    if not sources:
        raise UserError("No image was found for this subject.")
    if card.needs_masks and (bare := [own.image.path for own in sources if not own.masks]):
        raise UserError(f"{bare[0]} needs its mask, which this model uses. Give it with --mask.")
    steps, (size, zoom, silhouette) = card.preparation, card.config.framing
    views = [view for own in sources for view in prepare(own.image, own.masks, steps)]

    def pixels(side: int) -> Array:
        return np.stack([square(view.image, side, steps) for view in views])

    def masks(side: int) -> Array:
        return np.stack([square_mask(view.mask, side, steps) for view in views])

    if fault := _fault(card, len(views), masks(outlines.SIZE) if card.outlines else []):
        raise UserError(f"{sources[0].image.path}: {fault}")
    return framed(pixels, masks if silhouette else None, size, zoom)


def require_one_subject(card: Card, images: Sequence[Path]) -> None:
    """Refuse files that cannot all be views of one subject, since they would get one answer."""
    most = card.data.most_views // max(1, card.preparation.patches)
    if len(images) > most:
        cause = f"no subject that it learnt from had more than {most}"
    elif len(images) > 1 and len(patients := _patient_ids(images)) > 1:
        cause = f"their DICOM headers name {len(patients)} patients"
    else:
        return
    raise UserError(
        f"The model would give one answer for these {len(images):,} images, but {cause}. For an "
        "answer each, give their folder: cbm-tune predict MODEL FOLDER --out FILE.csv"
    )


def _patient_ids(images: Sequence[Path]) -> set[str]:
    """The patient ids in the headers of those files that are DICOM."""
    if not (dicoms := [path for path in images if _is_dicom(path)]) or not find_spec("pydicom"):
        return set()
    from pydicom import dcmread

    found = set()
    for path in dicoms:
        with suppress(Exception):  # Decoding the image reports a damaged file.
            found.add(str(dcmread(path, specific_tags=["PatientID"]).PatientID))
    return found - {""}


def _is_dicom(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"
    return False


def from_dataset(card: Card, dataset: Dataset) -> Iterator[Array]:
    """Each subject's views."""
    pixels = dataset.pixels(*card.config.framing)
    return (pixels[start:stop] for start, stop in pairwise(dataset.offsets))


def check_dataset(card: Card, dataset: Dataset) -> list[str]:
    """Refuse data that does not suit the model. Gives each subject's own fault, mostly none."""
    for step in _MUST_AGREE:
        ours, theirs = getattr(card.preparation, step), getattr(dataset.preparation, step)
        if ours != theirs:
            raise UserError(
                f"{dataset.uri} was imported with {step}={theirs}, and the model's training data "
                f"with {step}={ours}. Import it in the same way."
            )
    masks = dataset.masks(outlines.SIZE) if card.outlines else np.empty(0)
    faults = [_fault(card, b - a, masks[a:b]) for a, b in pairwise(dataset.offsets.tolist())]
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
