"""Which of the imported views show the same image, exactly or saved again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from cbmtune.datasets.groups import Indices, connected, tied_pairs
from cbmtune.datasets.images.near_copies import near_pairs
from cbmtune.datasets.images.preparation import View
from cbmtune.datasets.images.signature import WIDTH, Signatures, without_blanks


@dataclass(frozen=True, slots=True)
class Digests:
    """The hashes and signatures of one subject's views."""

    source_hashes: tuple[str, ...]
    stored_hashes: tuple[str, ...]
    signatures: tuple[bytes, ...]

    @classmethod
    def of(cls, views: Sequence[View]) -> Self:
        return cls(
            tuple(view.source_hash for view in views),
            tuple(view.stored_hash for view in views),
            tuple(view.signatures.tobytes() for view in views),
        )


@dataclass(frozen=True)
class Duplicates:
    """For V views. A set of views is numbered by its first member, and a blank view is alone."""

    subjects: Indices  # [V]
    signatures: Signatures  # [V, 1 or 2, WIDTH]
    identical: Indices  # [V] the same stored pixels
    same_source: Indices  # [V] those, and parts of one frame
    copies: Indices  # [V] those, and resized or recompressed copies

    @classmethod
    def among(cls, digests: Sequence[Digests]) -> Self:
        subjects = np.repeat(range(len(digests)), [len(each.signatures) for each in digests])
        packed = b"".join(view for each in digests for view in each.signatures)
        count = len(subjects)
        if not packed:  # Embeddings have no signatures, and equal ones need not be of one image.
            alone = np.arange(count)
            return cls(subjects, np.zeros((count, 0, WIDTH), np.int16), alone, alone, alone)
        signatures = without_blanks(np.frombuffer(packed, np.int16).reshape(count, -1, WIDTH))
        shows_something = (signatures[:, 0, 0] > 0).tolist()

        def equal(hashes: list[str]) -> Indices:
            return tied_pairs([h] * shows for h, shows in zip(hashes, shows_something, strict=True))

        stored = equal([view for each in digests for view in each.stored_hashes])
        source = equal([view for each in digests for view in each.source_hashes])
        rows = signatures.shape[1]
        near = near_pairs(signatures.reshape(-1, WIDTH), subjects.repeat(rows)) // rows
        return cls(
            subjects,
            signatures,
            connected(count, stored),
            connected(count, stored, source),
            connected(count, stored, source, near),
        )

    @property
    def pairs(self) -> Indices:
        """[pairs, 2]: subjects that share an image."""
        pairs = np.column_stack([self.subjects[self.copies], self.subjects])
        return np.asarray(pairs[pairs[:, 0] != pairs[:, 1]])
