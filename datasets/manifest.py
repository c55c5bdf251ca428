"""The manifest: written last, it names and checksums every other file of a data set."""

import hashlib
import json
import re
from collections.abc import Iterator

from pydantic import Field, ValidationError

from cbmtune.cluster.errors import StorageError, UserError
from cbmtune.cluster.storage import Store
from cbmtune.datasets.images import Preparation
from cbmtune.datasets.schema import Frozen, Schema

FORMAT = 1
MANIFEST = "manifest.json"
PART_NAME = re.compile(r"^parts/[a-z]+-[0-9a-f]{32}\.(arrow|json)$")


def is_sealed(split: str) -> bool:
    """Whether sweeps must stay away from the split with this name."""
    return "test" in split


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
        """The checked content. A bad copy is fetched once more before it is blamed."""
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


class Manifest(Frozen):
    cbm_tune_data: int = FORMAT
    fingerprint: str
    meaning: Schema
    preparation: Preparation
    has_masks: bool
    splits: tuple[Split, ...]
    audit: Part

    @property
    def parts(self) -> Iterator[Part]:
        yield self.audit
        for split in self.splits:
            yield split.index
            yield from (shard.part for shard in split.shards)


def read_manifest(store: Store) -> Manifest:
    try:
        fields = json.loads(store.read(MANIFEST))
        if (version := fields["cbm_tune_data"]) != FORMAT:
            raise UserError(
                f"{store.uri} is in data format {version}, and this cbm-tune reads format "
                f"{FORMAT}. Upgrade cbm-tune, or import the data again."
            )
        return Manifest.model_validate(fields)
    except (FileNotFoundError, NotADirectoryError):
        raise UserError(
            f"{store.uri} is not a data set: it has no {MANIFEST}. "
            "Check the path, or make one with `cbm-tune import`."
        ) from None
    except (ValidationError, json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
        raise UserError(
            f"{store.uri}/{MANIFEST} is damaged or not from cbm-tune. "
            "Check the path, or import the data again."
        ) from None
