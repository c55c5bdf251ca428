"""Reading a data set: annotations at once, pixels on demand through the node's cache."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cbmtune.cluster.errors import UserError, nearest
from cbmtune.cluster.storage.uris import Store, open_store
from cbmtune.datasets.cache import Fill, cached_rows
from cbmtune.datasets.format.manifest import Part, Shard, Split, digest, read_manifest
from cbmtune.datasets.format.shards import Index, decode_index, decode_shard, decode_signatures
from cbmtune.datasets.images.embeddings import stored_vectors
from cbmtune.datasets.images.preparation import framed, square, square_mask, stored_image
from cbmtune.datasets.images.signature import Signatures, signature, without_blanks
from cbmtune.datasets.images.steps import Preparation
from cbmtune.datasets.schema import Schema
from cbmtune.datasets.threads import in_threads

BUILTIN = "builtin:digits"
_CHUNK_BYTES = 16 << 20


@dataclass(frozen=True, eq=False)
class Dataset:
    """N subjects with V views and K concept columns.

    Subject i's views are the rows `offsets[i]:offsets[i + 1]` of `pixels`, `view_hashes` and
    `view_names`. Where the views are embeddings, `embeddings` stands in for `pixels`.
    """

    uri: str
    split: str
    fingerprint: str
    schema: Schema = field(repr=False)
    preparation: Preparation = field(repr=False)
    split_names: tuple[str, ...]
    sealed_splits: tuple[str, ...]
    """Those of `split_names` that sweeps and training never read."""
    has_masks: bool
    ids: NDArray[np.str_] = field(repr=False)
    groups: NDArray[np.str_] = field(repr=False)
    labels: NDArray[np.int64] = field(repr=False)
    concepts: NDArray[np.float32] = field(repr=False)  # [N, K], NaN where missing
    certainties: NDArray[np.float32] | None = field(repr=False)  # [N, K] from 0 to 1
    variables: NDArray[np.float32] = field(repr=False)  # [N, T] clinical ones, NaN where missing
    kept: Mapping[str, NDArray[np.str_]] = field(repr=False)  # [N] each, "" where missing
    offsets: NDArray[np.int64] = field(repr=False)
    given_folds: NDArray[np.int64] | None = field(repr=False)
    left_out: tuple[str, ...] = field(repr=False)
    view_hashes: NDArray[np.str_] = field(repr=False)
    view_names: NDArray[np.int64] = field(repr=False)  # [V] places in `schema.views`, if any
    _shards: tuple[Shard, ...] = field(repr=False)
    _signatures: tuple[Part, ...] = field(repr=False)
    _paths: tuple[Part, ...] = field(repr=False)
    _stored_rows: NDArray[np.int64] = field(repr=False)  # [V], counted over all of `_shards`
    paint: Callable[[int, int, int], NDArray[np.uint8]] | None = field(default=None, repr=False)
    """For shifted data: a function from a size, a start and a stop to those views' pixels."""

    def __len__(self) -> int:
        return len(self.ids)

    def where(self, chosen: NDArray[np.bool_]) -> "Dataset":
        """Some of the subjects. The caller gives the result its own fingerprint."""
        counts = np.diff(self.offsets)
        views = np.repeat(chosen, counts)
        names = ("ids", "groups", "labels", "concepts", "certainties", "variables", "given_folds")
        own = {n: values[chosen] for n in names if (values := getattr(self, n)) is not None}
        return replace(
            self,
            **own,
            kept={name: values[chosen] for name, values in self.kept.items()},
            offsets=np.concatenate([[0], np.cumsum(counts[chosen])]),
            view_hashes=self.view_hashes[views],
            view_names=self.view_names[views],
            _stored_rows=self._stored_rows[views],
        )

    def require_images(self, purpose: str) -> None:
        if self.preparation.embedding:
            raise UserError(f"{purpose} needs images, and {self.uri} holds embeddings.")

    def embeddings(self) -> NDArray[np.float32]:
        """Every view of a data set of embeddings, as a read-only memory map [V, width]."""
        if not self.preparation.embedding:
            raise UserError(f"{self.uri} holds images. Import embeddings with --embeddings.")
        return self._cached("embeddings", 0, self.decoder(0, 1.0, False))

    def pixels(
        self,
        size: int,
        zoom: float = 1.0,
        silhouette: bool = False,
        on_chunk: Callable[[int], None] = lambda _: None,
    ) -> NDArray[np.uint8]:
        """Every view, as a read-only memory map [V, size, size, 3 or 4]: see `framed`.

        `on_chunk` is told the first view of each run that has to be decoded.
        """
        self.require_images("Reading pixels")
        decode = self.decoder(size, zoom, silhouette)

        def fill(start: int, stop: int) -> NDArray[np.uint8]:
            on_chunk(start)
            return decode(start, stop)

        return self._cached(f"views {zoom:g} {silhouette}", size, fill)

    def subject_pixels(
        self, size: int, zoom: float, silhouette: bool
    ) -> Iterator[NDArray[np.uint8]]:
        """Each subject's rows of `pixels` or `embeddings`, for a single pass, with no cache."""
        return self._by_subject(self.decoder(size, zoom, silhouette), size)

    def subject_masks(self, size: int) -> Iterator[NDArray[np.bool_]]:
        """Each subject's rows of `masks`, likewise."""
        reader = self._mask_reader()
        return self._by_subject(lambda a, b: reader.read(np.arange(a, b), size), size)

    def masks(self, size: int) -> NDArray[np.bool_]:
        """Every view's mask, as a read-only memory map [V, size, size]; empty where it has none."""
        reader = self._mask_reader()
        return self._cached("masks", size, lambda a, b: reader.read(np.arange(a, b), size))

    def sample(self, views: NDArray[np.int64], size: int) -> NDArray[np.uint8]:
        """`pixels(size)[views]` for a few views in rising order, without decoding the rest."""
        return _Reader(self, "views").read(views, size)

    def pictures(self, start: int, stop: int) -> list[Image.Image]:
        """Consecutive views for a person to look at: as stored, or as a shift paints them."""
        if self.paint:
            return list(map(Image.fromarray, self.paint(self.preparation.size, start, stop)))
        return list(map(stored_image, _Reader(self, "views").encoded(np.arange(start, stop))))

    def paths(self) -> list[list[str]]:
        """The files that each subject was imported from. Its list is empty if none is recorded."""
        stored: dict[str, list[str]] = {}
        for part in self._paths:
            stored |= json.loads(part.fetch(data_store(self.uri)))
        return [stored.get(id, []) for id in self.ids.tolist()]

    def signatures(self) -> Signatures:
        """[V, 1 or 2, WIDTH] of the views as they were imported, for finding copies of them."""
        if self._signatures:
            store = data_store(self.uri)
            parts = [decode_signatures(part.fetch(store)) for part in self._signatures]
            return np.concatenate(parts)[self._stored_rows]
        reader = _Reader(self, "views")

        def fill(start: int, stop: int) -> Signatures:
            encoded = reader.encoded(np.arange(start, stop))
            return np.stack(list(in_threads(lambda each: [signature(stored_image(each))], encoded)))

        shards = [shard.part.sha256 for shard in self._shards]
        key = f"signatures {digest(shards, self._stored_rows.tolist())}"
        return without_blanks(np.array(cached_rows(key, len(self.view_hashes), fill, 1024)))

    def decoder(self, size: int, zoom: float, silhouette: bool) -> Fill:
        """A function that gives rows of `pixels` or `embeddings` without caching them."""
        reader, masks = _Reader(self, "views"), self._mask_reader() if silhouette else None
        if self.preparation.embedding:
            return lambda start, stop: stored_vectors(reader.encoded(np.arange(start, stop)))

        def fill(start: int, stop: int) -> NDArray[np.uint8]:
            def read(side: int) -> NDArray[np.uint8]:
                return self.paint(side, start, stop) if self.paint else reader.read(views, side)

            views = np.arange(start, stop)
            return framed(read, partial(masks.read, views) if masks else None, size, zoom)

        return fill

    def _by_subject(self, fill: Fill, size: int) -> Iterator[NDArray[Any]]:
        count = max(1, self._views_at_once(size) * len(self) // len(self.view_hashes))
        for first in range(0, len(self), count):
            edges = self.offsets[first : first + count + 1]
            yield from np.split(fill(int(edges[0]), int(edges[-1])), edges[1:-1] - edges[0])

    def _mask_reader(self) -> "_Reader":
        if not self.has_masks:
            raise UserError(f"{self.uri} has no masks. Import it with --mask.")
        return _Reader(self, "masks")

    def _cached(self, name: str, size: int, fill: Fill) -> NDArray[Any]:
        key = f"{name} {self.fingerprint} {size}"
        return cached_rows(key, len(self.view_hashes), fill, self._views_at_once(size))

    def _views_at_once(self, size: int) -> int:
        embedding = self.preparation.embedding
        view_bytes = 4 * embedding.width if embedding else 3 * size * size
        return min(max(1, _CHUNK_BYTES // view_bytes), 1024)


def open_dataset(uri: str, split: str = "development") -> Dataset:
    """Open "development", "all", or the split with that name.

    "development" is every split that is not sealed, less the subjects that share an image or a
    group with a sealed subject. Opening it reads no file of a sealed split.
    """
    store = data_store(uri)
    manifest = read_manifest(store)
    chosen = _choose(manifest.splits, split, uri)
    stored = Index.joined([decode_index(each.index.fetch(store)) for each in chosen])
    usable = ~(stored.shares_with_test & (split == "development"))
    if not usable.any():
        raise UserError(
            f"Every development subject of {uri} shares an image or a group with a test subject. "
            "Check --group and the splits, and import it again."
        )
    index = stored.where(usable)
    has_folds = (index.folds >= 0).all()
    return Dataset(
        uri=BUILTIN if uri == BUILTIN else store.uri,
        split=split,
        fingerprint=digest(split, [each.fingerprint for each in chosen]),
        schema=manifest.meaning,
        preparation=manifest.preparation,
        split_names=tuple(each.name for each in manifest.splits),
        sealed_splits=tuple(each.name for each in manifest.splits if each.sealed),
        has_masks=manifest.has_masks,
        ids=index.ids,
        groups=index.groups,
        labels=index.labels,
        concepts=index.concepts,
        certainties=index.certainties if index.certainties.size else None,
        variables=index.variables,
        kept=dict(zip(manifest.kept, index.kept.T, strict=True)),
        offsets=np.concatenate([[0], np.cumsum(index.view_counts)]),
        given_folds=np.unique(index.folds, return_inverse=True)[1] if has_folds else None,
        left_out=tuple(stored.ids[~usable].tolist()),
        view_hashes=index.view_hashes,
        view_names=index.view_names,
        _shards=tuple(shard for each in chosen for shard in each.shards),
        _signatures=tuple(each.signatures for each in chosen if each.signatures),
        _paths=tuple(each.paths for each in chosen if each.paths),
        _stored_rows=np.flatnonzero(np.repeat(usable, stored.view_counts)),
    )


def data_store(uri: str) -> Store:
    """Where the files of the data set called `uri` are."""
    if uri == BUILTIN:
        from cbmtune.datasets.importing.builtin_digits import builtin_store

        return builtin_store()
    if uri.startswith("builtin:"):
        raise UserError(f"There is no built-in data '{uri}'. {nearest(uri, [BUILTIN])}")
    return open_store(uri)


def _choose(splits: tuple[Split, ...], name: str, uri: str) -> list[Split]:
    choices = {split.name: [split] for split in splits} | {"all": list(splits)}
    if development := [split for split in splits if not split.sealed]:
        choices["development"] = development
    if name not in choices:
        raise UserError(f"{uri} has no {name} split. It has: {', '.join(choices)}.")
    return choices[name]


class _Reader:
    """Decodes consecutive views or masks, and keeps the last shard open for the next call."""

    def __init__(self, dataset: Dataset, column: str) -> None:
        self.dataset, self.column = dataset, column
        self.starts = np.cumsum([0, *(shard.views for shard in dataset._shards)])
        self.open_shard: tuple[int, list[bytes]] = -1, []

    def read(self, views: NDArray[np.int64], size: int) -> NDArray[Any]:
        decode = square if self.column == "views" else square_mask
        steps, encoded = self.dataset.preparation, self.encoded(views)
        return np.stack(list(in_threads(lambda each: decode(each, size, steps), encoded)))

    def encoded(self, views: NDArray[np.int64]) -> Iterator[bytes]:
        rows = self.dataset._stored_rows[views]
        shards = np.searchsorted(self.starts, rows, side="right") - 1
        return map(self._encoded, shards.tolist(), (rows - self.starts[shards]).tolist())

    def _encoded(self, shard: int, row: int) -> bytes:
        if self.open_shard[0] != shard:
            content = _shard_content(self.dataset.uri, self.dataset._shards[shard].part)
            self.open_shard = shard, decode_shard(content, self.column)
        return self.open_shard[1][row]


def _shard_content(uri: str, part: Part) -> bytes | memoryview:
    """A shard that has passed its checksum. One from S3 is cached on the node."""
    store = data_store(uri)
    if not store.remote:
        return part.fetch(store)
    kept = cached_rows(part.sha256, 1, lambda *_: np.frombuffer(part.fetch(store), "u1")[None], 1)
    return kept.reshape(-1).data
