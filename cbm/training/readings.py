"""Fitting a `Readout` on a training part, and caching the vectors that it gives.

Both are done once on a node, for all the configurations that share them.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cbmtune.cbm.config import Config, digest
from cbmtune.cbm.encoders.patches import Layout, mask_shares
from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.layers import NORM, stream
from cbmtune.cbm.readout import Readout
from cbmtune.cbm.training.loader import mean_of_views
from cbmtune.cbm.training.ridge import principal_axes
from cbmtune.datasets.cache import cached_rows
from cbmtune.datasets.dataset import Dataset

Fitted = Mapping[str, Tensor]
"""The buffers of one member's `Readout`."""

_FOCUS_VIEWS, _FOCUS_PATCHES, _PROJECTION_VIEWS = 1024, 16384, 2048
"""Each is fitted on a sample of at most so many."""
_FOCUS_PENALTY = 0.01
_MASK_SIZE = 64
_VALUES_AT_ONCE, _CHUNK = 2**22, 4096
_MOST_IN_MEMORY = 2**28


@dataclass(frozen=True)
class Readings:
    """A frozen encoder's cached `rows`, as one pooling and projection read them."""

    config: Config
    dataset: Dataset
    layout: Layout
    rows: Array
    key: str

    def fit(self, subjects: Array) -> Fitted:
        readout = Readout(self.config, self.layout, 1)
        buffers = readout.state_dict()

        def fitted() -> Array:
            chosen = np.isin(np.arange(len(self.dataset)), subjects)
            views = np.flatnonzero(np.repeat(chosen, np.diff(self.dataset.offsets)))
            views = stream((), "readout").permutation(views)
            if readout.pooling == "focus":
                self._fit_focus(readout, views)
            if readout.projects:
                self._fit_projection(readout, np.sort(views[:_PROJECTION_VIEWS]))
            return torch.cat([each.float().flatten() for each in buffers.values()]).numpy()[None]

        if buffers:
            key = f"readout {self._name([subjects, self.dataset.offsets])}"
            flat = torch.tensor(cached_rows(key, 1, lambda *_: fitted(), 1)[0])
            parts = flat.split([each.numel() for each in buffers.values()])
            for buffer, part in zip(buffers.values(), parts, strict=True):
                buffer.copy_(part.view_as(buffer))
        return buffers

    def vectors(self, fitted: Sequence[Fitted], offsets: Array) -> Array:
        """For each readout and each augmented copy in turn, the mean over each run of views.

        Run i has the views `offsets[i]:offsets[i + 1]`. A large result is a memory map.
        """
        names = [self._name([offsets, *(own.cpu().numpy() for own in f.values())]) for f in fitted]
        parts = [self._vectors(*pair, offsets) for pair in zip(fitted, names, strict=True)]
        if len(parts) == 1 or sum(part.nbytes for part in parts) < _MOST_IN_MEMORY:
            return parts[0] if len(parts) == 1 else np.concatenate(parts)
        count = len(parts[0])

        def joined(start: int, stop: int) -> Array:
            firsts = enumerate(range(0, count * len(parts), count))
            return np.concatenate(
                [parts[n][max(start - at, 0) : max(stop - at, 0)] for n, at in firsts]
            )

        return cached_rows(f"vectors {digest(names)}", count * len(parts), joined, _CHUNK)

    def _vectors(self, fitted: Fitted, name: str, offsets: Array) -> Array:
        readout = Readout(self.config, self.layout, 1)
        readout.load_state_dict(fitted)
        copies = np.arange(0, len(self.rows), offsets[-1])
        edges = np.append(copies[:, None] + offsets[:-1], len(self.rows))

        def fill(start: int, stop: int) -> Array:
            own = edges[start : stop + 1]
            vectors = self._read(readout, np.arange(own[0], own[-1])).numpy()
            return mean_of_views(vectors, own - own[0]) if len(vectors) > stop - start else vectors

        chunk = max(1, _CHUNK * (len(edges) - 1) // len(self.rows))
        return cached_rows(f"vectors {name}", len(edges) - 1, fill, chunk)

    def _name(self, arrays: Sequence[Array]) -> str:
        hashes = [hashlib.sha256(each.tobytes()).hexdigest() for each in arrays]
        return digest([self.key, self.config.pooling, self.config.projection, hashes])

    @property
    def _at_once(self) -> int:
        return max(1, _VALUES_AT_ONCE // self.layout.width)

    def _read(self, read: Callable[[Tensor], Tensor], views: Array) -> Tensor:
        parts = np.split(views, range(self._at_once, len(views), self._at_once))
        return torch.cat([read(torch.from_numpy(self.rows[part])[None])[0] for part in parts])

    def _fit_focus(self, readout: Readout, views: Array) -> None:
        """Ridge regression from a patch to its share in the mask. An empty mask teaches nothing."""
        masks = self.dataset.masks(_MASK_SIZE)
        views = np.sort(views[masks.max((1, 2))[views]][:_FOCUS_VIEWS])
        if not len(views):
            return
        grid = self.layout.grid
        shares = mask_shares(torch.from_numpy(masks[views]), grid, self.config.zoom).flatten()
        chosen = np.sort(stream((), "patches").permutation(len(shares))[:_FOCUS_PATCHES])
        view, patch = np.divmod(chosen, grid**2)
        patches = self.rows[:, readout.columns].reshape(len(self.rows), grid**2, -1)
        x = torch.from_numpy(patches[views[view], patch, -readout.deep :]).float()
        y, mean = shares[chosen], x.mean(0)
        gram = x.sub_(mean).T @ x
        gram.diagonal().add_(_FOCUS_PENALTY * gram.diagonal().mean() + 1e-6)
        weight = torch.linalg.solve(gram, x.T @ y)
        readout.focus[0, :, 0] = torch.cat([(y.mean() - mean @ weight)[None], weight])

    def _fit_projection(self, readout: Readout, views: Array) -> None:
        """The leading principal components of the standardised vectors."""
        x = self._read(readout.pool, views)
        mean, spread = x.mean(0), x.std(0, correction=0)
        gain = 1 / spread.clamp(min=0.1 * float(spread.mean()) or 1.0)
        x = x.sub_(mean).mul_(gain)
        variances, axes = (each[..., -readout.width :] for each in principal_axes([x], len(x)))
        gain *= NORM / (float(variances.sum() / len(x)) ** 0.5 or 1.0)
        readout.gain[0, 0], readout.shift[0, 0] = gain, -gain * mean
        readout.projection[0, :, : axes.shape[1]] = axes.flip(1)
