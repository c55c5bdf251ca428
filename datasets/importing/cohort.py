"""What every importer hands to the writer: annotated subjects whose images are still unread."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cbmtune.datasets.format.audit import Finding
from cbmtune.datasets.images.embeddings import load_npy
from cbmtune.datasets.images.frames import File
from cbmtune.datasets.schema import Schema


@dataclass(frozen=True, slots=True)
class Source:
    """A file that gives views: an image with its masks, or embeddings."""

    image: File
    masks: tuple[File, ...] = ()
    name: str = ""
    """That of its views, such as `derm`, if the views are named."""
    row: int = 0
    matrix: NDArray[Any] | None = field(default=None, compare=False, repr=False)
    """The file's content, if it holds many subjects' embeddings. Only `row` is this subject's."""

    @property
    def place(self) -> str:
        return f"{self.image.path}{'' if self.matrix is None else f' row {self.row + 1}'}"

    def embeddings(self) -> NDArray[Any]:
        """Raises UnreadableImage."""
        return load_npy(self.image) if self.matrix is None else self.matrix[self.row]


@dataclass(frozen=True, slots=True)
class Subject:
    id: str
    group: str
    label: int
    sources: tuple[Source, ...]
    split: str = "train"
    fold: int = -1


@dataclass(frozen=True)
class Cohort:
    schema: Schema
    subjects: Sequence[Subject]
    concepts: NDArray[np.float32]  # [N, K]
    certainties: NDArray[np.float32] | None = None  # [N, K]
    findings: Sequence[Finding] = ()
    kept: Mapping[str, Sequence[str]] = field(default_factory=dict)  # [N] each
    joined_by: Mapping[str, NDArray[np.int64]] = field(default_factory=dict)
    """For each column that formed groups, the pairs of subjects that share a value in it."""
    scales: Mapping[str, str] = field(default_factory=dict)
    """The intensity scales in words, for the audit."""
    origin: str = ""
    """Where any embeddings were read, likewise."""
    variables: NDArray[np.float32] | None = None  # [N, T]
