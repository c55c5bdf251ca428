"""Data altered on purpose, to study leakage and distribution shift. The stored data set stays."""

import colorsys
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from cbmtune.cluster.errors import UserError, nearest
from cbmtune.datasets.dataset import Dataset
from cbmtune.datasets.format.manifest import digest
from cbmtune.datasets.schema import Frozen
from cbmtune.datasets.shifts.corruptions import Corruption, corrupt


class Shift(Frozen):
    """docs/experiments.md explains the fields."""

    concept_share: float = Field(1.0, gt=0, le=1)
    duplicate_share: float = Field(0.0, ge=0, le=1)
    background: float | None = Field(None, ge=0, le=1)
    attribute: str | None = None
    agreement: float = Field(0.9, gt=0, lt=1)
    corruption: Corruption | None = None
    severity: int = Field(3, ge=1, le=5)


def shifted(dataset: Dataset, shift: Shift, seed: int = 0) -> Dataset:
    def step(data: Dataset, *what: object) -> Dataset:
        return replace(data, fingerprint=digest(data.fingerprint, seed, list(what)))

    if shift.attribute is not None:
        kept = _following_the_label(dataset, shift.attribute, shift.agreement, seed)
        dataset = step(dataset.where(kept), shift.attribute, shift.agreement)
    if shift.concept_share < 1 or shift.duplicate_share:
        some = _some_concepts(dataset, shift.concept_share, shift.duplicate_share, seed)
        dataset = step(some, shift.concept_share, shift.duplicate_share)
    if shift.background is not None or shift.corruption is not None:
        dataset.require_images("A background or corruption")
    if shift.background is not None:
        if not dataset.has_masks:
            raise UserError(f"background needs masks, and {dataset.uri} has none. Use --mask.")
        paint = partial(_recolour, dataset, _colours(dataset, shift.background, seed))
        dataset = step(replace(dataset, paint=paint), "background", shift.background)
    if shift.corruption is not None:
        paint = partial(_corrupt, dataset, shift.corruption, shift.severity, seed)
        dataset = step(replace(dataset, paint=paint), shift.corruption, shift.severity)
    return dataset


def _following_the_label(
    data: Dataset, name: str, agreement: float, seed: int
) -> NDArray[np.bool_]:
    """The largest subset in which the attribute equals the label at this rate, in each class."""
    columns = data.schema.columns
    if name not in columns or len(data.schema.classes) != 2:
        advice = "It needs two classes." if name in columns else nearest(name, columns)
        raise UserError(f"attribute '{name}' cannot be made to follow the label. {advice}")
    values, kept = data.concepts[:, columns.index(name)], np.zeros(len(data), bool)
    random = np.random.default_rng(seed)
    for label in (0, 1):
        same, other = (
            np.flatnonzero((data.labels == label) & (values == v)) for v in (label, 1 - label)
        )
        total = min(len(same) / agreement, len(other) / (1 - agreement))
        if total < 1:
            raise UserError(
                f"attribute '{name}' needs both its values in each class, and lacks one."
            )
        for subjects, share in ((same, agreement), (other, 1 - agreement)):
            kept[random.permutation(subjects)[: round(total * share)]] = True
    return kept


def _some_concepts(data: Dataset, share: float, duplicates: float, seed: int) -> Dataset:
    random, schema = np.random.default_rng(seed), data.schema
    count = len(schema.concepts)
    kept = np.sort(random.permutation(count)[: max(1, round(share * count))])
    twice = np.sort(random.permutation(kept)[: round(duplicates * len(kept))])
    copies = [
        schema.concepts[i].model_copy(update={"name": f"{schema.concepts[i].name} (copy)"})
        for i in twice
    ]
    columns = np.r_[tuple(schema.slices[i] for i in (*kept, *twice))]
    return replace(
        data,
        schema=schema.model_copy(
            update={"concepts": (*(schema.concepts[i] for i in kept), *copies)}
        ),
        concepts=data.concepts[:, columns],
        certainties=None if data.certainties is None else data.certainties[:, columns],
    )


def _colours(data: Dataset, own: float, seed: int) -> NDArray[np.uint8]:
    """[V, 3] a subject has its class's colour with probability `own`, and otherwise another's."""
    random, count = np.random.default_rng(seed), len(data.schema.classes)
    palette = 255 * np.array([colorsys.hsv_to_rgb(number / count, 1, 1) for number in range(count)])
    other = (data.labels + random.integers(1, count, len(data))) % count
    chosen = np.where(random.random(len(data)) < own, data.labels, other)
    return np.repeat(palette[chosen], np.diff(data.offsets), 0).astype(np.uint8)


def _recolour(
    data: Dataset, colours: NDArray[np.uint8], size: int, start: int, stop: int
) -> NDArray[np.uint8]:
    inside = data.masks(size)[start:stop, ..., None]
    return np.where(inside, data.pixels(size)[start:stop], colours[start:stop, None, None])


def _corrupt(
    data: Dataset, name: Corruption, severity: int, seed: int, size: int, start: int, stop: int
) -> NDArray[np.uint8]:
    views = enumerate(data.pixels(size)[start:stop], start)
    return np.stack(
        [corrupt(v, name, severity, np.random.default_rng([seed, i])) for i, v in views]
    )
