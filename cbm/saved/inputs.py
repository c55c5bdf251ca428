"""Subjects' views on their way to a model, with a refusal of those unlike its training data."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.saved import outlines
from cbmtune.cbm.saved.card import Card
from cbmtune.cbm.saved.subject_views import NamedViews, SubjectViews, name_places
from cbmtune.cluster.errors import UserError
from cbmtune.datasets.dataset import Dataset
from cbmtune.datasets.images.decoding import open_image
from cbmtune.datasets.images.embeddings import stored_vectors
from cbmtune.datasets.images.frames import File
from cbmtune.datasets.images.preparation import framed_views, pair_masks, square_mask
from cbmtune.datasets.importing.cohort import Source
from cbmtune.datasets.importing.preparing import views_of

_MOST_UNLIKE = 0.2
"""A data set with a larger share of refused subjects is refused as a whole."""


def from_files(card: Card, sources: Sequence[Source]) -> SubjectViews:
    """One subject's views, prepared as the training data was. `sources` are `in_order`."""
    if not sources:
        raise UserError(
            f"No {'embedding' if card.embeddings else 'image'} was found for this subject."
        )
    if card.needs_masks and (bare := [own.image.path for own in sources if not own.masks]):
        raise UserError(f"{bare[0]} needs its mask, which this model uses. Give it with --mask.")
    steps, images = card.preparation, [own.image for own in sources]
    each = [views_of(source, steps) for source in sources]
    views = [view for own in each for view in own]
    _require_one_subject(card, images, len(views))
    masks = (square_mask(view.mask, outlines.SIZE, steps) for view in views)
    values: Array
    if steps.embedding:
        values = stored_vectors(view.image for view in views)
    else:
        values = framed_views(views, steps, *card.config.framing)
    if fault := _fault(card, len(views), masks, values):
        raise UserError(f"{sources[0].place}: {fault}")
    if not card.config.fuses_by_name:
        return values
    places = name_places(card, [source.name for source in sources])
    return NamedViews(values, np.repeat(places, list(map(len, each))))


def in_order(card: Card, sources: Sequence[Source]) -> list[Source]:
    """One subject's files in the order of the model's view names, if the files have names."""
    names = [source.name for source in sources]
    require_names(card, names)
    if not any(names):
        return list(sources)
    placed = sorted(zip(name_places(card, names), sources, strict=True), key=lambda own: own[0])
    return [replace(source, name=card.meaning.views[at]) for at, source in placed]


def require_names(card: Card, names: Sequence[str]) -> None:
    """Refuse names that the model lacks, and views without one if it fuses them by name."""
    if not all(names) and (card.config.fuses_by_name or any(names)) and card.meaning.views:
        example = " ".join(f"{name}=..." for name in card.meaning.views)
        raise UserError(f"This model tells its views apart by name. Name each, as in {example}")
    name_places(card, list(filter(None, names)))


def one_subject(
    card: Card,
    images: Sequence[File],
    masks: Sequence[File],
    by_name: bool = True,
    names: Sequence[str] = (),
) -> list[Source]:
    """One subject's images, each with its masks: `by_name` if it can be, or else in order.

    `names` has the name of each image's views, if they are named.
    """
    if masks and card.embeddings:
        raise UserError("A mask marks pixels, and this model reads embeddings. Leave it out.")
    _require_one_subject(card, images, len(images) * max(1, card.preparation.patches))
    by_path = {mask.path: mask for mask in masks}
    if twin := next((mask for mask in masks if by_path[mask.path] != mask), None):
        raise UserError(f"Two different masks are named {twin.path}. Rename one.")
    paired = pair_masks([image.path for image in images], [mask.path for mask in masks], by_name)
    sources = [
        Source(image, tuple(by_path[path] for path in own), name)
        for image, own, name in zip(images, paired, names or [""] * len(images), strict=True)
    ]
    return in_order(card, sources)


def _require_one_subject(card: Card, images: Sequence[File], views: int) -> None:
    """Refuse files that cannot all be views of one subject, since they would get one answer."""
    most = card.data.most_views
    if card.embeddings:  # A slide may have more tiles than any before it.
        if views > most and most in (card.data.fewest_views, len(card.meaning.views)):
            raise UserError(
                f"The model would give one answer for these {views:,} embeddings, but no subject "
                f"that it learnt from had more than {most}. For an answer each, add --out FILE.csv."
            )
        return
    if len(images) < 2:
        return
    if views > most:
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
    _require_same_views(card, dataset)
    nothing = [np.empty(0)] * len(dataset)
    masks = dataset.subject_masks(outlines.SIZE) if card.outlines else nothing
    vectors: Iterable[Array] = (
        dataset.subject_pixels(*card.config.framing) if card.embeddings else nothing
    )
    each = zip(np.diff(dataset.offsets), masks, vectors, strict=True)
    faults = [_fault(card, *own) for own in each]
    if len(unlike := np.flatnonzero(list(map(bool, faults)))) > _MOST_UNLIKE * len(dataset):
        raise UserError(
            f"{len(unlike):,} of the {len(dataset):,} subjects of {dataset.uri} do not suit the "
            f"model. The first is {dataset.ids[unlike[0]]}: {faults[unlike[0]]}"
        )
    return faults


def _require_same_views(card: Card, dataset: Dataset) -> None:
    ours, theirs = card.meaning.views, dataset.schema.views
    places = name_places(card, theirs) if ours else []
    if not places if card.config.fuses_by_name else places != sorted(places):
        raise UserError(
            f"{dataset.uri} has {', '.join(theirs) or 'unnamed'} views, and the model reads "
            f"{', '.join(ours)}. Import it with those names, in that order."
        )


def _fault(card: Card, views: int, masks: Iterable[Array], vectors: Array) -> str:
    data = card.data
    # Where every clip was cut down to the same number of frames, that number says nothing.
    fixed = data.fewest_views == data.most_views != card.preparation.frames
    if fixed and views < data.fewest_views and not card.config.fuses_by_name:
        return (
            f"it has {views} view(s), and every subject that the model learnt from had "
            f"{data.fewest_views}. Give them all."
        )
    if card.outlines and (fault := next(filter(None, map(card.outlines.fault, masks)), "")):
        return (
            f"its mask {fault}, unlike every outline that the model learnt from. Trace the "
            "outline as it was traced in the training data."
        )
    return card.embeddings.fault(vectors) if card.embeddings else ""
