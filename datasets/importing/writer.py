"""Writing a cohort as a data set.

Parts are named by their content and the manifest goes last. So until that one write, the place
holds no data set, or the whole of its old one.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from cbmtune.cluster.errors import UserError
from cbmtune.cluster.storage.uris import Store
from cbmtune.datasets.format.audit import Audit, Finding, finding
from cbmtune.datasets.format.manifest import (
    MANIFEST,
    PART_NAME,
    Manifest,
    Part,
    Shard,
    Split,
    digest,
)
from cbmtune.datasets.format.shards import Index, encode_index, encode_shard, encode_signatures
from cbmtune.datasets.images.preparation import View
from cbmtune.datasets.images.signature import Signatures
from cbmtune.datasets.images.steps import Preparation
from cbmtune.datasets.importing.auditing import audit, equal_embeddings
from cbmtune.datasets.importing.cohort import Cohort, Subject
from cbmtune.datasets.importing.duplicates import Digests, Duplicates
from cbmtune.datasets.importing.indexing import Stored, build_index
from cbmtune.datasets.importing.preparing import Prepared, prepare_all
from cbmtune.datasets.importing.split_names import is_sealed
from cbmtune.datasets.in_use import refuse_if_in_use

SHARD_BYTES = 16 << 20
_MOST_ROWS = 20
"""Of unusable embeddings in a message, since one fault in a file may spoil every row."""

Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class Options:
    """How to carry out an import. `progress` is told the subjects done and their total."""

    skip_unreadable: bool = False
    address: str | None = None
    progress: Progress | None = None
    recipe: dict[str, Any] = field(default_factory=dict)
    paths: bool = False
    """Whether to record the files that each subject came from."""


def check_destination(store: Store, overwrite: bool) -> None:
    if not store.exists(MANIFEST):
        return
    if not overwrite:
        raise UserError(f"{store.uri} exists already. Choose another --out, or add --overwrite.")
    if b"cbm_tune_data" not in store.read(MANIFEST) and not _parts(store):
        raise UserError(f"{store.uri}/{MANIFEST} is not from cbm-tune. Choose another --out.")
    refuse_if_in_use(store)


def write_dataset(
    cohort: Cohort, preparation: Preparation, store: Store, options: Options
) -> tuple[Manifest, Audit]:
    before = _parts(store)
    writer = _Writer(store)
    try:
        manifest, report = writer.write(cohort, preparation, options)
        refuse_if_in_use(store)  # A sweep may have started since `check_destination`.
    except BaseException:
        with suppress(UserError):
            _delete(store, writer.written - before)
        raise
    store.write(MANIFEST, manifest.model_dump_json(indent=1).encode())
    _delete(store, before - {part.name for part in manifest.parts})
    return manifest, report


def _parts(store: Store) -> set[str]:
    return {name for name in store.list("parts/") if PART_NAME.match(name)}


def _delete(store: Store, names: Iterable[str]) -> None:
    for name in names:
        store.delete(name)


class _Writer:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.written: set[str] = set()
        self.shards: dict[str, list[Shard]] = defaultdict(list)
        self.waiting: dict[str, list[View]] = {}
        self.waiting_bytes = 0
        self.stored: list[Stored] = []
        self.unreadable: list[str] = []
        self.lost: list[str] = []
        self.thinned: list[str] = []
        self.paths: dict[str, dict[str, list[str]]] = defaultdict(dict)

    def write(
        self, cohort: Cohort, preparation: Preparation, options: Options
    ) -> tuple[Manifest, Audit]:
        self._write_views(cohort.subjects, preparation, options)
        duplicates = Duplicates.among([each.digests for each in self.stored])
        index = build_index(cohort, self.stored, duplicates)
        names = np.array([each.subject.split for each in self.stored])
        cohort = replace(cohort, findings=[*cohort.findings, *self._findings(preparation)])
        report = audit(cohort, index, names.tolist(), duplicates)
        report = report.model_copy(update={"recipe": options.recipe})
        if preparation.embedding:
            origin = f", from {cohort.origin}" if cohort.origin else ""
            report = report.model_copy(update={"embeddings": preparation.kind + origin})

        # The pixels' hashes cover the intensity scale. Leaving it out here keeps the fingerprint
        # that release 0.1.0 gave to the same pixels, and so keeps that release's runs valid.
        steps = preparation.model_dump_json(exclude={"window", "decoder", "scales"})
        unused = None if cohort.schema.variables else {"variables"}
        meaning = digest(cohort.schema.model_dump_json(exclude=unused).casefold(), steps)
        splits = [
            self._write_split(
                name,
                index.where(names == name),
                duplicates.signatures[names[duplicates.subjects] == name],
                meaning,
            )
            for name in self.shards
        ]
        manifest = Manifest(
            fingerprint=digest("all", [split.fingerprint for split in splits]),
            meaning=cohort.schema,
            preparation=preparation,
            has_masks=any(each.mask_hash for each in self.stored),
            kept=tuple(cohort.kept),
            splits=tuple(splits),
            audit=self._put("audit", "json", report.model_dump_json(indent=1).encode()),
        )
        return manifest, report

    def _write_views(
        self, subjects: Sequence[Subject], preparation: Preparation, options: Options
    ) -> None:
        names = sorted(dict.fromkeys(subject.split for subject in subjects), key=is_sealed)
        order = sorted(range(len(subjects)), key=lambda at: names.index(subjects[at].split))
        results = prepare_all([subjects[at] for at in order], preparation, options.address)
        with closing(results):
            for done, (position, result) in enumerate(zip(order, results, strict=True), 1):
                self.unreadable += result.unreadable
                # After a failure the rest is still read, so that one message names every bad file.
                if options.skip_unreadable or not self.unreadable:
                    self._add(position, subjects[position], result)
                    if options.paths and result.views:
                        self._note_paths(subjects[position], result.unreadable)
                if options.progress:
                    options.progress(done, len(order))
        if self.unreadable and not (options.skip_unreadable and self.stored):
            way_out = "" if options.skip_unreadable else ", or add --skip-unreadable"
            noun, count = "embedding" if preparation.embedding else "image", len(self.unreadable)
            headline = f"{count:,} {noun}(s) cannot be used. Mend them{way_out}."
            shown = self.unreadable[: _MOST_ROWS if preparation.embedding else None]
            raise UserError("\n  ".join([headline, *shown]))
        self._flush()

    def _add(self, position: int, subject: Subject, result: Prepared) -> None:
        views = result.views
        if not views:
            self.lost.append(subject.id)
            return
        if skipped := sum(view.skipped_frames for view in views):
            self.thinned.append(f"{subject.id} ({skipped} skipped)")
        new_split = self.stored and self.stored[-1].subject.split != subject.split
        if new_split or self.waiting_bytes >= SHARD_BYTES:
            self._flush()
        masks = b"".join(view.mask or b"" for view in views)
        self.waiting[subject.id] = views
        self.waiting_bytes += len(masks) + sum(len(view.image) for view in views)
        mask_hash = hashlib.sha256(masks).hexdigest() if masks else ""
        digests = Digests.of(views)
        if not views[0].signatures.size:
            # A model knows its training views by these. Equal embeddings may be two subjects'.
            own = tuple(digest(subject.id.casefold(), each) for each in digests.source_hashes)
            digests = replace(digests, source_hashes=own)
        self.stored.append(Stored(position, subject, digests, mask_hash, result.names))

    def _note_paths(self, subject: Subject, unreadable: Sequence[str]) -> None:
        paths = dict.fromkeys(source.image.path for source in subject.sources)
        read = (p for p in paths if not any(fault.startswith(f"{p}: ") for fault in unreadable))
        id = subject.id.encode(errors="backslashreplace").decode()  # As the index has it
        self.paths[subject.split][id] = [str(path.absolute()) for path in read]

    def _flush(self) -> None:
        part = self._put("views", "arrow", encode_shard(self.waiting))
        views = sum(map(len, self.waiting.values()))
        self.shards[self.stored[-1].subject.split].append(Shard(part=part, views=views))
        self.waiting, self.waiting_bytes = {}, 0

    def _write_split(self, name: str, index: Index, signatures: Signatures, meaning: str) -> Split:
        """The fingerprint covers pixels and annotations, but not their encoding or kept columns."""
        content = hashlib.sha256(meaning.encode())
        for each in self.stored:
            if each.subject.split == name:
                content.update(" ".join([*each.digests.stored_hashes, each.mask_hash]).encode())
        skipped = {"kept"} if index.view_names.any() else {"kept", "view_names"}
        for column in (column for key, column in vars(index).items() if key not in skipped):
            is_text = column.dtype.kind == "U"
            content.update(digest(column.tolist()).encode() if is_text else column.tobytes())
        paths = self.paths[name]
        return Split(
            name=name,
            fingerprint=content.hexdigest()[:32],
            index=self._put("index", "arrow", encode_index(index)),
            shards=tuple(self.shards[name]),
            sealed=is_sealed(name),
            signatures=self._put("signatures", "arrow", encode_signatures(signatures))
            if signatures.size
            else None,
            paths=self._put("paths", "json", json.dumps(paths).encode()) if paths else None,
        )

    def _put(self, kind: str, suffix: str, content: bytes) -> Part:
        part = Part.of(kind, suffix, content)
        self.written.add(part.name)
        self.store.write(part.name, content)
        return part

    def _findings(self, preparation: Preparation) -> list[Finding]:
        noun = "embedding" if preparation.embedding else "image"
        return [
            *finding("unreadable", f"{noun.capitalize()}s skipped as unusable", self.unreadable),
            *finding("no-readable-image", f"Subjects left out with no usable {noun}", self.lost),
            *(equal_embeddings(self.stored) if preparation.embedding else ()),
            *finding(
                "frames-skipped",
                f"Subjects with files of more than {preparation.frames} frames, of which that many "
                "were kept at even spacing; --frames keeps more",
                self.thinned,
            ),
        ]
