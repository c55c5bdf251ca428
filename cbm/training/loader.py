"""Gathering a batch's views from packed rows, which are pixels or cached features."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor

from cbmtune.cbm.config import Config
from cbmtune.cbm.devices import memory_limit, send, send_rows
from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.heads import Outputs

_RESIDENT_SHARE = 0.1
"""Rows stay on a GPU when they take less than this share of the memory that the process may use."""
_USUAL_VIEWS = 16
"""Subjects with up to this many views, or up to twice the median, are padded together."""
_ROWS_AT_ONCE = 8192

RunHeads = Callable[[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None], Outputs]


def mean_of_views(rows: Array, offsets: Array) -> Array:
    """From [..., V, D] to each subject's mean [..., N, D]."""
    counts = np.diff(offsets).astype(np.float32)[:, None]
    return np.asarray(np.add.reduceat(rows, offsets[:-1], -2) / counts)


@dataclass(frozen=True)
class Bucket:
    """Those subjects [M, b] of a batch whose views are padded to a common number T."""

    present: Tensor
    """[M, b, T] marks the real views, by their names if the feed has those: see `ByName`."""
    slots: Tensor | None
    """[M, b] each subject's place in the batch. None where the bucket has every place."""


@dataclass(frozen=True)
class Views:
    """The views of a batch [M, B], in buckets, so that one long subject does not pad the rest."""

    rows: Tensor
    """[V, ...]. Rows that an encoder has still to read are of real views only."""
    positions: Array
    """[V] for those rows, each one's place among its subject's views, in rising order."""
    places: Tensor | None
    """The row of every place in the buckets. None where the rows are already in that order."""
    buckets: tuple[Bucket, ...]
    order: Tensor | None
    """[M, B] each subject's place in the buckets side by side. None with a single bucket."""
    variables: Tensor | None = None
    """[M, B, T] the subjects' clinical variables."""

    def through(
        self,
        heads: RunHeads,
        vectors: Tensor,
        dropout: Tensor | None = None,
        known: Tensor | None = None,
    ) -> Outputs:
        """The heads' outputs [M, B, ...], given one vector a row [V, D]."""
        if self.places is not None:
            vectors = vectors.index_select(0, self.places)
        if self.order is None:
            present = self.buckets[0].present
            return heads(vectors.view(*present.shape, -1), present, dropout, known, self.variables)
        parts = vectors.split([bucket.present.numel() for bucket in self.buckets])
        outs = [
            heads(
                part.view(*bucket.present.shape, -1),
                bucket.present,
                *(_take(each, bucket.slots) for each in (dropout, known, self.variables)),
            )
            for part, bucket in zip(parts, self.buckets, strict=True)
        ]
        joined = {
            field.name: _take(torch.cat([getattr(out, field.name) for out in outs], 1), self.order)
            for field in fields(Outputs)
            if getattr(outs[0], field.name) is not None
        }
        return Outputs(**joined)  # type: ignore[arg-type]


def _take(values: Tensor | None, slots: Tensor | None) -> Tensor | None:
    """`values` [M, B, ...] at `slots` [M, b]."""
    if values is None or slots is None:
        return values
    values = values.expand(len(slots), *values.shape[1:])
    return values.take_along_dim(slots.view(*slots.shape, *[1] * (values.ndim - 2)), 1)


class FeatureLoader:
    """Rows [copies × V, ...], where subject i owns rows `offsets[i]:offsets[i + 1]` of each copy.

    A member reads one copy as the plain data. The `draws` copies after that one are augmented.
    """

    def __init__(self, rows: Array, offsets: Array, device: torch.device, draws: int = 0) -> None:
        self.rows, self.offsets, self.device, self.draws = np.asarray(rows), offsets, device, draws
        self.counts = np.diff(offsets)
        self.usual = max(_USUAL_VIEWS, 2 * int(np.median(self.counts)))
        self.variables: Array | None = None
        self.names: Array | None = None
        self.resident = None
        if device.type == "cuda" and rows.nbytes < _RESIDENT_SHARE * memory_limit(device):
            self.resident = torch.tensor(self.rows, device=device)

    def for_fusion(self, config: Config, names: Array | None) -> "FeatureLoader":
        """With what the fusion reads: only each subject's first view, or the views' `names` [V]."""
        own = copy.copy(self)
        own.counts = np.minimum(self.counts, 1) if config.fusion == "first" else self.counts
        own.names = names if config.fuses_by_name else None
        return own

    def with_variables(self, variables: Array | None) -> "FeatureLoader":
        """With each subject's clinical variables [N, T], which then come with its views."""
        own = copy.copy(self)
        own.variables = variables
        return own

    def copy(self, number: int) -> Array:
        return self.rows[number * self.offsets[-1] : (number + 1) * self.offsets[-1]]

    def moments(
        self, subjects: Array, copy: int = 0, name: int | None = None
    ) -> tuple[Array, Array]:
        """The mean and standard deviation [D] over some subjects' plain rows.

        With a `name`, they are over the rows of that name, if those subjects have any.
        """
        chosen = np.zeros(len(self.counts), bool)
        chosen[subjects] = True
        views = np.flatnonzero(np.repeat(chosen, np.diff(self.offsets)))
        if self.names is not None and (named := self.names[views] == name).any():
            views = views[named]
        parts = np.split(views, range(_ROWS_AT_ONCE, len(views), _ROWS_AT_ONCE))
        each = ((rows.mean(0), rows.std(0)) for rows in map(self.copy(copy).__getitem__, parts))
        means, spreads = np.array(list(each), float).swapaxes(0, 1)
        shares = np.array(list(map(len, parts))) / len(views)
        variance = shares @ (spreads**2 + (means - shares @ means) ** 2)
        return (shares @ means).astype(np.float32), np.sqrt(variance).astype(np.float32)

    def gather(self, subjects: Array, copies: Array) -> Views:
        """The views of `subjects` [M, B], each from its copy. A subject of -1 is an empty place."""
        counts = np.where(subjects < 0, 0, self.counts[subjects])
        first = self.offsets[np.maximum(subjects, 0)] + copies * self.offsets[-1]
        groups, order = self._groups(counts)
        buckets, index, real = [], [], []
        for slots, own in groups:
            starts = first if slots is None else np.take_along_axis(first, slots, 1)
            steps = np.arange(max(1, own.max()))
            is_view = steps < own[..., None]
            # An empty place repeats a first view. Fusions and losses give it no weight.
            index.append((starts[..., None] + steps * is_view).ravel())
            real.append(np.where(is_view, steps, -1).ravel())
            present = is_view | (steps == 0)
            if self.names is not None:
                present = is_view * (
                    1 + self.names[index[-1] % len(self.names)].reshape(is_view.shape)
                )
            buckets.append(Bucket(send(present, self.device), self._send(slots)))
        wanted, positions, places = np.concatenate(index), np.concatenate(real), None
        if self.rows.ndim > 2 and positions.any():  # An encoder must not see the padding.
            packed = np.argsort(positions, kind="stable")[np.count_nonzero(positions < 0) :]
            places = np.zeros(len(wanted), np.int64)
            places[packed] = np.arange(len(packed))
            wanted, positions = wanted[packed], positions[packed]
        if self.resident is None:
            rows = send_rows(self.rows, wanted, self.device)
        else:
            rows = self.resident.index_select(0, send(wanted, self.device))
        variables = None if self.variables is None else self._send(self.variables[subjects])
        return Views(
            rows, positions, self._send(places), tuple(buckets), self._send(order), variables
        )

    def _groups(self, counts: Array) -> tuple[list[tuple[Array | None, Array]], Array | None]:
        """Each bucket's slots and view counts, and `Views.order`. Lengths go up in fours."""
        if counts.max() <= self.usual:
            return [(None, counts)], None
        levels = np.ceil(np.log2(np.maximum(counts / self.usual, 1)) / 2)
        groups: list[tuple[Array | None, Array]] = [(None, counts * (levels == 0))]
        width = counts.shape[1]
        order = np.broadcast_to(np.arange(width), counts.shape)
        for level in np.unique(levels[levels > 0]):
            inside = levels == level
            slots = np.argsort(~inside, 1, kind="stable")[:, : inside.sum(1).max()].copy()
            groups.append((slots, np.take_along_axis(counts * inside, slots, 1)))
            order = np.where(inside, width + inside.cumsum(1) - 1, order)
            width += slots.shape[1]
        return groups, order

    def _send(self, array: Array | None) -> Tensor | None:
        return None if array is None else send(array, self.device)
