"""Feeding a stack: the packed rows of each subject's views, and the cache of frozen features."""

import copy
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from cbmtune.cbm.config import ENGINE, Config, digest
from cbmtune.cbm.encoders.encoder import Encoder, Encoders
from cbmtune.cbm.encoders.pretrained import Pretrained
from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.layers import stream
from cbmtune.cbm.precision import Precision
from cbmtune.datasets.cache import cached_rows
from cbmtune.datasets.dataset import Dataset

DRAWS = 4
"""Augmented copies of each view that are cached when the encoder's first part is frozen."""
_RESIDENT_SHARE = 0.1
"""Rows stay on a GPU when they take less than this share of its memory."""
_PATIENCE = 5.0
"""Seconds that it takes to load an encoder, in which another process may finish the features."""
_MOST_ENCODERS = 8
"""With an encoder per view, later views share the last."""

T = TypeVar("T")


def send(array: Array, device: torch.device) -> Tensor:
    """An array on the device, without making the host wait for it."""
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def mean_of_views(rows: Array, offsets: Array) -> Array:
    """From [..., V, D] to each subject's mean [..., N, D]."""
    counts = np.diff(offsets).astype(np.float32)[:, None]
    return np.asarray(np.add.reduceat(rows, offsets[:-1], -2) / counts)


@dataclass(frozen=True)
class Views:
    """The views of a batch [M, B]. Only real views are among `rows`."""

    rows: Tensor
    """[V, ...]"""
    present: Tensor
    """[M, B, T]"""
    places: Tensor | None
    """[M, B, T] into `rows`; None when every subject has T views."""
    positions: Array
    """[V] each row's place among its subject's views."""

    def arrange(self, vectors: Tensor) -> Tensor:
        """One vector a row [V, D], as [M, B, T, D]."""
        return (
            vectors.view(*self.present.shape, -1) if self.places is None else vectors[self.places]
        )


class FeatureLoader:
    """Rows [copies × V, ...], where subject i owns rows `offsets[i]:offsets[i + 1]` of each copy.

    Copy 0 is the plain data. The first `draws` copies after it are augmented.
    """

    def __init__(self, rows: Array, offsets: Array, device: torch.device, draws: int = 0) -> None:
        self.rows, self.offsets, self.device, self.draws = np.asarray(rows), offsets, device, draws
        self.counts = np.diff(offsets)
        self.resident = None
        if device.type == "cuda":
            memory = torch.cuda.get_device_properties(device).total_memory
            if rows.nbytes < _RESIDENT_SHARE * memory:
                self.resident = torch.tensor(self.rows, device=device)

    def for_fusion(self, fusion: str) -> "FeatureLoader":
        """With only each subject's first view, if that is all that the fusion reads."""
        own = copy.copy(self)
        own.counts = np.minimum(self.counts, 1) if fusion == "first" else self.counts
        return own

    def moments(self, subjects: Array) -> tuple[Array, Array]:
        """The mean and standard deviation [D] over some subjects' plain rows."""
        chosen = np.zeros(len(self.counts), bool)
        chosen[subjects] = True
        rows = self.rows[np.flatnonzero(np.repeat(chosen, np.diff(self.offsets)))]
        return rows.mean(0), rows.std(0)

    def gather(self, subjects: Array, copies: Array) -> Views:
        """The views of `subjects` [M, B], each from its copy. A subject of -1 is an empty place."""
        counts = np.where(subjects < 0, 0, self.counts[subjects])[..., None]
        steps = np.arange(counts.max())
        real = steps < counts
        first = self.offsets[subjects] + copies * self.offsets[-1]
        index = (first[..., None] + steps)[real]
        if self.resident is None:
            rows = send(self.rows.take(index, 0), self.device)
        else:
            rows = self.resident[send(index, self.device)]
        places = None
        if len(index) < real.size:
            # An empty place repeats the row before it. Fusions and losses give it no weight.
            places = send(np.maximum(real.cumsum().reshape(real.shape) - 1, 0), self.device)
        return Views(rows, send(real | (steps == 0), self.device), places, real.nonzero()[2])

    def ahead(self, batches: Iterable[T]) -> Iterator[T]:
        """The batches, each read while the one before it trains, if rows stream to a GPU."""
        source = iter(batches)
        if self.device.type == "cpu" or self.resident is not None:
            yield from source
            return
        with ThreadPoolExecutor(1) as reader:
            coming = reader.submit(next, source, None)
            while (batch := coming.result()) is not None:
                coming = reader.submit(next, source, None)
                yield batch


class FeatureCache:
    """The encoders and feeds of one data set on one device. The latest few are kept warm."""

    def __init__(self, dataset: Dataset, precision: Precision, device: torch.device) -> None:
        self.dataset, self.precision, self.device = dataset, precision, device
        self._encoder = lru_cache(2)(self._create_encoder)
        self._feed = lru_cache(3)(self._create_feed)

    def encoder(self, config: Config, pretrained: Pretrained) -> Encoders:
        """Encoders at their starting weights, for the caller to train."""
        most = int(np.diff(self.dataset.offsets).max()) if config.encoders == "per-view" else 1
        start = self._encoder(config.encoder_config(), pretrained)
        return Encoders(start, min(most, _MOST_ENCODERS), config.branches)

    def feed(self, config: Config, pretrained: Pretrained) -> FeatureLoader:
        pooled = (
            config.finetune == "none" and config.fusion == "mean" and not config.recipe.per_view
        )
        return self._feed(config.encoder_config(), pretrained, pooled).for_fusion(config.fusion)

    def _create_encoder(self, config: Config, pretrained: Pretrained) -> Encoder:
        return Encoder(config, pretrained, self.precision).place(self.device)

    def _create_feed(self, config: Config, pretrained: Pretrained, pooled: bool) -> FeatureLoader:
        offsets = self.dataset.offsets
        if config.finetune == "all":
            return FeatureLoader(self.dataset.pixels(*config.framing), offsets, self.device)
        draws = 0 if config.augment == "none" else DRAWS
        rows, counts = self._frozen_rows(config, pretrained, draws), np.diff(offsets)
        if pooled and counts.max() > 1:
            means = mean_of_views(np.asarray(rows).reshape(1 + draws, offsets[-1], -1), offsets)
            rows, offsets = means.reshape(-1, rows.shape[1]), np.arange(len(offsets))
        return FeatureLoader(rows, offsets, self.device, draws)

    def _frozen_rows(self, config: Config, pretrained: Pretrained, draws: int) -> Array:
        """The frozen part's output for every view, computed once on a node by all its actors."""
        views = int(self.dataset.offsets[-1])
        at_once = max(1, (2**23 if self.device.type == "cuda" else 2**19) // config.size**2)

        def fill(start: int, stop: int) -> Array:
            encoder, pixels = (
                self._encoder(config, pretrained),
                self.dataset.pixels(*config.framing),
            )
            done = []
            while start < stop:
                draw, first = divmod(start, views)
                count = min(at_once, stop - start, views - first)
                seed = int(stream((), "draws", start).integers(2**62))
                generator = torch.Generator(self.device).manual_seed(seed) if draw else None
                batch = send(np.array(pixels[first : first + count]), self.device)
                done.append(encoder.frozen(batch, generator))
                start += count
            return torch.cat(done).cpu().numpy()

        key = [ENGINE, self.dataset.fingerprint, pretrained.architecture, pretrained.digest]
        key += [self.precision, config.feature_settings()]
        return cached_rows(
            f"features-{digest(key)}", views * (1 + draws), fill, 2 * at_once, _PATIENCE
        )
