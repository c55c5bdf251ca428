"""The manifest: written last, it names and checksums every other file of a data set."""

import hashlib
import json
import re
from collections.abc import Iterator

from pydantic import Field, ValidationError

from cbmtune.cluster.errors import StorageError
from cbmtune.cluster.storage.formats import Format
from cbmtune.cluster.storage.uris import Store
from cbmtune.datasets.images.steps import Preparation
from cbmtune.datasets.schema import Frozen, Schema

FORMAT = 1
MANIFEST = "manifest.json"
_FORMAT = Format("data set", MANIFEST, FORMAT, "import", key="cbm_tune_data")
PART_NAME = re.compile(r"^parts/[a-z]+-[0-9a-f]{32}\.(arrow|json)$")


def digest(*content: object) -> str:
    """A short hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:32]


class Part(Frozen):
    """A file of the data set. Its name holds its hash, so a part never changes."""

    name: str = Field(pattern=PART_NAME.pattern)
    sha256: str

    @classmethod
    def of(cls, kind: str, suffix: str, content: bytes) -> "Part":
        checksum = hashlib.sha256(content).hexdigest()
        return cls(name=f"parts/{kind}-{checksum[:32]}.{suffix}", sha256=checksum)

    def fetch(self, store: Store) -> bytes:
        """The content, verified by its checksum. A failed read is retried once."""
        fault = "fails its checksum"
        try:
            for _ in range(2):
                content = store.read(self.name)
                if hashlib.sha256(content).hexdigest() == self.sha256:
                    return content
        except FileNotFoundError:
            fault = "is missing"
        raise StorageError(f"{store.uri}/{self.name} {fault}. Copy or import the data set again.")


class Shard(Frozen):
    part: Part
    views: int


class Split(Frozen):
    name: str
    fingerprint: str
    index: Part
    shards: tuple[Shard, ...]
    sealed: bool = Field(default_factory=lambda split: "test" in split["name"])
    """Whether sweeps and training must not read it. Release 0.1.0 went by its name."""
    signatures: Part | None = None
    """Release 0.1.0 stored none."""
    paths: Part | None = None
    """JSON from each subject's id to the files that it came from. No fingerprint covers it."""


class Manifest(Frozen):
    cbm_tune_data: int = FORMAT
    fingerprint: str
    meaning: Schema
    preparation: Preparation
    has_masks: bool
    kept: tuple[str, ...] = ()
    """The names of the columns of `Index.kept`."""
    splits: tuple[Split, ...]
    audit: Part

    @property
    def parts(self) -> Iterator[Part]:
        yield self.audit
        for split in self.splits:
            yield from filter(None, (split.index, split.signatures, split.paths))
            yield from (shard.part for shard in split.shards)


def read_manifest(store: Store) -> Manifest:
    try:
        return Manifest.model_validate(_FORMAT.read(store))
    except ValidationError:
        raise _FORMAT.damaged(store) from None
