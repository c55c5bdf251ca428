"""One subject's views as a saved model takes them: pixels or embeddings, and any names."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.saved.card import Card
from cbmtune.cluster.errors import UserError, nearest
from cbmtune.datasets.dataset import Dataset


@dataclass(frozen=True)
class NamedViews:
    values: Array
    names: Array
    """[V] each view's place among the model's `Schema.views`."""


SubjectViews = Array | NamedViews
"""Pixels [V, S, S, 3 or 4] or embeddings [V, width]. A model that fuses by name needs names."""


def unpacked(card: Card, views: SubjectViews) -> tuple[Array, Array | None]:
    """The views that the model reads, and their names if it reads those."""
    values, names = (views.values, views.names) if isinstance(views, NamedViews) else (views, None)
    if not card.config.fuses_by_name:
        return values[: 1 if card.config.fusion == "first" else None], None
    if names is None:
        raise UserError(
            f"This model tells {' and '.join(card.meaning.views)} apart. Name each view."
        )
    return values, names


def name_places(card: Card, names: Sequence[str]) -> list[int]:
    """The place of each name among the model's, whatever its case."""
    known = {name.casefold(): at for at, name in enumerate(card.meaning.views)}
    if unknown := [name for name in names if name.casefold() not in known]:
        advice = nearest(unknown[0], card.meaning.views) if known else "Its views have no names."
        raise UserError(f"The model has no view '{unknown[0]}'. {advice}")
    return [known[name.casefold()] for name in names]


def stored_views(
    card: Card, dataset: Dataset, subjects: Iterable[int] | None = None
) -> Iterator[SubjectViews]:
    """Those of some subjects of a data set, or of all."""
    offsets, framing = dataset.offsets.tolist(), card.config.framing
    each: Iterable[Array]
    if subjects is None:
        edges, each = list(pairwise(offsets)), dataset.subject_pixels(*framing)
    else:
        edges, decode = (
            [(offsets[at], offsets[at + 1]) for at in subjects],
            dataset.decoder(*framing),
        )
        each = (decode(*own) for own in edges)
    if not card.config.fuses_by_name:
        return iter(each)
    names = np.array(name_places(card, dataset.schema.views))[dataset.view_names]
    return (NamedViews(own, names[a:b]) for own, (a, b) in zip(each, edges, strict=True))
