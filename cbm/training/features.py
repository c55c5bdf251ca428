"""The output of an encoder's frozen part: extracted once, and cached on each node that reads it."""

import io
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from functools import cached_property, lru_cache
from zipfile import BadZipFile

import numpy as np
import torch

from cbmtune.cbm.config import ENGINE, Config, digest
from cbmtune.cbm.devices import send
from cbmtune.cbm.encoders.encoder import Encoder, Encoders, create_encoder
from cbmtune.cbm.encoders.patches import Layout
from cbmtune.cbm.encoders.pretrained import Pretrained
from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.layers import stream
from cbmtune.cbm.precision import Precision
from cbmtune.cbm.training.earlier_features import EarlierFeatures
from cbmtune.cbm.training.loader import FeatureLoader, mean_of_views
from cbmtune.cbm.training.readings import Fitted, Readings
from cbmtune.cluster.storage.store import Store
from cbmtune.datasets.cache import cached_rows
from cbmtune.datasets.dataset import Dataset

DRAWS = 4
"""Augmented copies of each view that are cached when the encoder's first part is frozen."""
_SHARD_ROWS = 256
"""Nodes exchange features in files of so many rows. Every batch size here divides it."""
_PATIENCE = 5.0
"""Seconds that it takes to load an encoder, in which another process may finish the features."""
_LARGEST_HALF = torch.finfo(torch.float16).max
_MOST_ENCODERS = 8
"""With an encoder per view, later views share the last."""

OnProgress = Callable[[str, int, int], None]
"""Takes a phase, how much of it is done, and its total. It may raise, to stop the work."""


class FeatureCache:
    """The encoders and features of one data set on one device. The latest few stay in memory.

    Features that are missing from the node's cache are read from `shared`, or else extracted.
    """

    def __init__(self, dataset: Dataset, precision: Precision, device: torch.device) -> None:
        self.dataset, self.precision, self.device = dataset, precision, device
        self.shared: Store | None = None
        self.on_progress: OnProgress = lambda *_: None
        self._encoder = lru_cache(2)(self._create_encoder)
        self._feed = lru_cache(3)(self._create_feed)

    def encoder(self, config: Config, pretrained: Pretrained) -> Encoders:
        """Encoders at their starting weights, for the caller to train."""
        most = int(np.diff(self.dataset.offsets).max()) if config.encoders == "per-view" else 1
        start = self._encoder(config.encoder_config(), pretrained)
        return Encoders(start, min(most, _MOST_ENCODERS), config.branches)

    def feed(self, config: Config, pretrained: Pretrained) -> FeatureLoader:
        """The frozen part's output, for a configuration without a readout."""
        feed = self._feed(config.encoder_config(), pretrained, _averages(config))
        return feed.for_fusion(config, self.dataset.view_names)

    def readings(self, config: Config, pretrained: Pretrained) -> Readings:
        extraction = _Extraction(self, config.encoder_config(), pretrained)
        rows = extraction.cached()
        layout = extraction.layout() if config.pools_patches else Layout(rows.shape[1])
        return Readings(config, self.dataset, layout, rows, extraction.key)

    def read_feed(self, readings: Readings, fitted: Sequence[Fitted]) -> FeatureLoader:
        """The vectors of each of these readouts in turn, with their augmented copies."""
        config, draws = readings.config, len(readings.rows) // self.dataset.offsets[-1] - 1
        offsets = self.dataset.offsets
        runs = offsets if _averages(config) else np.arange(offsets[-1] + 1)
        owners = np.arange(len(offsets)) if _averages(config) else offsets
        feed = FeatureLoader(readings.vectors(fitted, runs), owners, self.device, draws)
        return feed.for_fusion(config, self.dataset.view_names)

    def pixels(self, config: Config) -> Array:
        """Every view, decoded into the node's cache."""
        views = int(self.dataset.offsets[-1])
        return self.dataset.pixels(
            *config.framing, lambda n: self.on_progress("decoding", n, views)
        )

    def extract(self, config: Config, pretrained: Pretrained, part: int, parts: int) -> int:
        """Do one of several equal parts of the extraction, and give the size of a row.

        Without `shared`, the node's processes divide the work among themselves as they go.
        """
        extraction = _Extraction(self, config.encoder_config(), pretrained)
        if self.shared is None or self.dataset.preparation.embedding:
            return int(extraction.cached()[0].size)
        size, stored = 0, set(self.shared.list(f"{extraction.key}/"))
        for start in range(part * _SHARD_ROWS, extraction.rows, parts * _SHARD_ROWS):
            if not size or extraction.shard_name(start) not in stored:
                rows = extraction.shard(start)
                size = rows[0].size
            if extraction.shard_name(start) not in stored:
                np.savez(file := io.BytesIO(), rows=rows)
                self.shared.write(extraction.shard_name(start), file.getvalue())
        return size

    def _create_encoder(self, config: Config, pretrained: Pretrained) -> Encoder:
        encoder = create_encoder(config, pretrained, self.precision, self.dataset.preparation)
        return encoder.place(self.device)

    def _create_feed(self, config: Config, pretrained: Pretrained, averages: bool) -> FeatureLoader:
        offsets = self.dataset.offsets
        if config.finetune == "all":
            return FeatureLoader(self.pixels(config), offsets, self.device)
        extraction = _Extraction(self, config, pretrained)
        rows, draws = extraction.cached(), extraction.draws
        if averages and np.diff(offsets).max() > 1:
            means = mean_of_views(np.asarray(rows).reshape(1 + draws, offsets[-1], -1), offsets)
            rows, offsets = means.reshape(-1, rows.shape[1]), np.arange(len(offsets))
        return FeatureLoader(rows, offsets, self.device, draws)


def _averages(config: Config) -> bool:
    """Whether the mean of a subject's views can be taken once, before training."""
    apart = config.kind.per_view or config.fuses_by_name
    return config.finetune == "none" and config.fusion == "mean" and not apart


@dataclass(frozen=True)
class _Extraction:
    """One encoder's frozen part over every view, and then over each augmented copy of them."""

    cache: FeatureCache
    config: Config
    pretrained: Pretrained

    @property
    def draws(self) -> int:
        return 0 if self.config.augment == "none" else DRAWS

    @property
    def rows(self) -> int:
        return int(self.cache.dataset.offsets[-1]) * (1 + self.draws)

    @property
    def recipe(self) -> str:
        """The hash of all that decides a view's features, besides the view."""
        weights = [self.pretrained.architecture, self.pretrained.digest, self.cache.precision]
        return digest([ENGINE, weights, self.config.feature_settings()])

    @property
    def key(self) -> str:
        return digest([self.recipe, self.cache.dataset.fingerprint])

    @property
    def entry(self) -> str:
        """Its name in the node's cache."""
        return f"features-{self.key}"

    def cached(self) -> Array:
        if self.cache.dataset.preparation.embedding:
            return self.cache.dataset.embeddings()
        name = self.entry
        if self.cache.shared is not None:
            return cached_rows(name, self.rows, lambda start, _: self.shard(start), _SHARD_ROWS)
        chunk = max(2 * self._batch(2**19), self._batch(self._pixels_at_once))
        return cached_rows(name, self.rows, self._encode, chunk, _PATIENCE)

    def layout(self) -> Layout:
        """It is cached too, which spares most processes the loading of the encoder."""

        def fill(*_: int) -> Array:
            return np.array([astuple(self.cache._encoder(self.config, self.pretrained).layout)])

        return Layout(*cached_rows(f"layout-{self.key}", 1, fill, 1)[0].tolist())

    def shard_name(self, start: int) -> str:
        return f"{self.key}/{start}.npz"

    def shard(self, start: int) -> Array:
        """Read from the shared store, or extracted here if it is missing or damaged there."""
        assert self.cache.shared is not None
        try:
            self.cache.on_progress("fetching features", start, self.rows)
            with np.load(io.BytesIO(self.cache.shared.read(self.shard_name(start)))) as file:
                return np.asarray(file["rows"])
        except (FileNotFoundError, BadZipFile, ValueError, KeyError, EOFError):
            return self._encode(start, min(start + _SHARD_ROWS, self.rows))

    @property
    def _pixels_at_once(self) -> int:
        return 2**23 if self.cache.device.type == "cuda" else 2**19

    def _batch(self, pixels: int) -> int:
        """The largest power of two of views that holds no more than so many pixels."""
        return min(_SHARD_ROWS, 1 << max(0, (pixels // self.config.size**2).bit_length() - 1))

    @cached_property
    def _decode(self) -> Callable[[int, int], Array]:
        """Pixels that are read only once stay out of the cache, which they would fill."""
        if not self.draws:
            return self.cache.dataset.decoder(*self.config.framing)
        pixels = self.cache.pixels(self.config)
        return lambda start, stop: np.array(pixels[start:stop])

    @cached_property
    def _earlier(self) -> EarlierFeatures:
        return EarlierFeatures(self.recipe, self.entry, self.rows)

    def _encode(self, start: int, stop: int) -> Array:
        views, done = int(self.cache.dataset.offsets[-1]), []
        self.cache.on_progress("extracting features", start, self.rows)
        while start < stop:
            draw, first = divmod(start, views)
            # Augmentation is drawn on the CPU, in the CPU's batches, so that every device agrees.
            batch = self._batch(2**19 if draw else self._pixels_at_once)
            count = min(batch - start % batch, stop - start, views - first)
            pixels = self._decode(first, first + count)
            if draw:
                seed = int(stream((), "draws", start).integers(2**62))
                done.append(self._frozen(pixels, torch.Generator().manual_seed(seed)))
            else:
                done.append(self._earlier.fill(start, pixels, self._frozen))
            start += count
        if self.config.pools_patches and self.cache.shared is None:
            self.layout()
        return np.concatenate(done)

    def _frozen(self, pixels: Array, generator: torch.Generator | None = None) -> Array:
        encoder = self.cache._encoder(self.config, self.pretrained)
        rows = encoder.frozen(send(pixels, self.cache.device), generator)
        if self.config.grid:  # Such rows are long, and half precision halves the cache.
            rows = rows.clamp(-_LARGEST_HALF, _LARGEST_HALF).half()
        return rows.cpu().numpy()
