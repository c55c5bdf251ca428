"""Preparing many subjects' images, on this machine's cores or on a Ray cluster."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from cbmtune.datasets.images.embeddings import vector_views
from cbmtune.datasets.images.frames import File, UnreadableImage
from cbmtune.datasets.images.preparation import View, prepare
from cbmtune.datasets.images.steps import Preparation
from cbmtune.datasets.importing.cohort import Source, Subject
from cbmtune.datasets.threads import in_order, in_threads

_BATCH_BYTES = 1 << 20
_BATCH_SUBJECTS = 32

Batch = list[tuple[Source, ...]]


@dataclass(frozen=True)
class Prepared:
    """One subject's views, and a line about each of its files that gave none."""

    views: list[View]
    names: list[str]
    """Each view's name, which is empty if the views have none."""
    unreadable: list[str]


def prepare_all(
    subjects: Sequence[Subject], preparation: Preparation, address: str | None = None
) -> Generator[Prepared, None, None]:
    """Each subject's views, in order. `address` is that of a Ray cluster to do the work."""
    if address:
        batches = _on_cluster(_batches(subjects), preparation, address)
    else:
        batches = in_threads(partial(_prepare_batch, preparation), _batches(subjects))
    for batch in batches:
        yield from batch


def views_of(source: Source, preparation: Preparation) -> list[View]:
    """The views that one image or embedding gives. Raises UnreadableImage."""
    if not preparation.embedding:
        return prepare(source.image, source.masks, preparation)
    return vector_views(source.embeddings(), preparation.embedding.width, source.place)


def _prepare_batch(preparation: Preparation, batch: Batch) -> list[Prepared]:
    results = [Prepared([], [], []) for _ in batch]
    for result, sources in zip(results, batch, strict=True):
        for source in sources:
            try:
                result.views.extend(views := views_of(source, preparation))
                result.names.extend([source.name] * len(views))
            except UnreadableImage as error:
                result.unreadable.append(str(error))
    return results


def _batches(subjects: Sequence[Subject]) -> Iterator[Batch]:
    """Batches of subjects: large enough to be worth a task, and small enough to balance load."""
    batch: Batch = []
    size = 0
    for subject in subjects:
        batch.append(subject.sources)
        with suppress(OSError):  # Reading the file reports it.
            size += sum(s.image.path.stat().st_size for s in subject.sources if s.matrix is None)
        if size >= _BATCH_BYTES or len(batch) == _BATCH_SUBJECTS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _on_cluster(
    batches: Iterator[Batch], preparation: Preparation, address: str
) -> Iterator[list[Prepared]]:
    from cbmtune.cluster.runtime.connect import connect

    with connect(address) as cluster:
        import ray

        task = ray.remote(_prepare_batch)
        started = (task.remote(preparation, _portable(batch)).future() for batch in batches)
        yield from in_order(started, ahead=2 * cluster.cpus + 1)


def _portable(batch: Batch) -> Batch:
    """The batch with its files' content, so that the nodes need no shared disk."""

    def loaded(file: File) -> File:
        try:
            return File(file.path, file.path.read_bytes())
        except OSError:
            return file

    return [
        tuple(replace(s, image=loaded(s.image), masks=tuple(map(loaded, s.masks))) for s in sources)
        for sources in batch
    ]
