"""The Arrow files of a split: the index of its subjects, shards of views, and signatures.

Arrays are read as plain buffers, because `to_numpy` imports pandas, which takes longer than
opening a data set does.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from cbmtune.datasets.images.preparation import View
from cbmtune.datasets.images.signature import WIDTH, Signatures


@dataclass(frozen=True)
class Index:
    """The annotations of N subjects with V views and K concept columns."""

    ids: NDArray[np.str_]
    groups: NDArray[np.str_]
    labels: NDArray[np.int64]
    folds: NDArray[np.int64]  # -1 where none was given
    shares_with_test: NDArray[np.bool_]
    concepts: NDArray[np.float32]  # [N, K], NaN where missing
    certainties: NDArray[np.float32]  # [N, K], or [N, 0] where there are none
    variables: NDArray[np.float32]  # [N, T], NaN where missing
    kept: NDArray[np.str_]  # [N, columns of the table that were kept]
    view_counts: NDArray[np.int64]
    view_hashes: NDArray[np.str_]  # [V]
    view_names: NDArray[np.int64]  # [V] places in `Schema.views`, or 0 if the views have no names

    @classmethod
    def joined(cls, parts: Sequence["Index"]) -> "Index":
        columns = (field.name for field in fields(cls))
        return cls(*(np.concatenate([getattr(part, name) for part in parts]) for name in columns))

    def where(self, chosen: NDArray[np.bool_]) -> "Index":
        per_view = dict.fromkeys(("view_hashes", "view_names"), np.repeat(chosen, self.view_counts))
        return Index(
            **{name: rows[per_view.get(name, chosen)] for name, rows in vars(self).items()}
        )


def encode_index(index: Index) -> bytes:
    names = _lists(pa.array(index.view_names), index.view_counts)
    return _file(
        {
            "id": _strings(index.ids),
            "group": _strings(index.groups),
            "label": pa.array(index.labels),
            "fold": pa.array(index.folds),
            "shares_with_test": pa.array(index.shares_with_test.astype(np.uint8)),
            "concepts": _matrix(index.concepts),
            "certainties": _matrix(index.certainties),
            **({"variables": _matrix(index.variables)} if index.variables.size else {}),
            "view_hashes": _lists(_strings(index.view_hashes), index.view_counts),
            **({"view_names": names} if index.view_names.any() else {}),
            **{f"kept.{at}": _strings(column) for at, column in enumerate(index.kept.T)},
        }
    )


def decode_index(content: bytes) -> Index:
    batch = pa.ipc.open_file(content).get_batch(0)
    hashes = batch["view_hashes"]
    kept = [batch[name].to_pylist() for name in batch.schema.names if name.startswith("kept.")]
    variables = np.empty(0, np.float32)
    if "variables" in batch.schema.names:
        variables = _values(batch["variables"].values, np.float32)
    names = np.zeros(len(hashes.values), np.int64)
    if "view_names" in batch.schema.names:
        names = _values(batch["view_names"].values, np.int64)
    return Index(
        ids=np.array(batch["id"].to_pylist()),
        groups=np.array(batch["group"].to_pylist()),
        labels=_values(batch["label"], np.int64),
        folds=_values(batch["fold"], np.int64),
        shares_with_test=_values(batch["shares_with_test"], np.bool_),
        concepts=_values(batch["concepts"].values, np.float32).reshape(len(batch), -1),
        certainties=_values(batch["certainties"].values, np.float32).reshape(len(batch), -1),
        variables=variables.reshape(len(batch), -1),
        kept=np.array(kept, str).reshape(-1, len(batch)).T,
        view_counts=np.diff(_values(hashes.offsets, np.int64)),
        view_hashes=np.array(hashes.values.to_pylist()),
        view_names=names,
    )


def encode_shard(subjects: Mapping[str, Sequence[View]]) -> bytes:
    blobs = pa.large_list(pa.large_binary())
    return _file(
        {
            "id": _strings(list(subjects)),
            "views": pa.array([[view.image for view in own] for own in subjects.values()], blobs),
            "masks": pa.array([[v.mask or b"" for v in own] for own in subjects.values()], blobs),
        }
    )


def decode_shard(content: bytes | memoryview, column: str) -> list[bytes]:
    """A shard's encoded "views" or "masks", of all its subjects in turn."""
    return list(pa.ipc.open_file(pa.py_buffer(content)).get_batch(0)[column].values.to_pylist())


def encode_signatures(signatures: Signatures) -> bytes:
    return _file({"signatures": _matrix(signatures.reshape(len(signatures), -1))})


def decode_signatures(content: bytes) -> Signatures:
    batch = pa.ipc.open_file(content).get_batch(0)
    return _values(batch["signatures"].values, np.int16).reshape(len(batch), -1, WIDTH)


def _file(columns: dict[str, pa.Array]) -> bytes:
    batch = pa.record_batch(list(columns.values()), names=list(columns))
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    with pa.ipc.new_file(sink, batch.schema, options=options) as writer:
        writer.write_batch(batch)
    return bytes(sink.getvalue())


def _values(array: pa.Array, dtype: type[np.generic]) -> NDArray[Any]:
    """The array's data buffer. It still holds NaN wherever the array is null."""
    return np.frombuffer(array.buffers()[1] or b"", dtype, len(array))


def _strings(texts: Sequence[str] | NDArray[np.str_]) -> pa.Array:
    """A string array. Invalid text, which file names may hold, is escaped."""
    return pa.array([text.encode(errors="backslashreplace") for text in texts], pa.large_string())


def _lists(values: pa.Array, lengths: Sequence[int] | NDArray[np.int64]) -> pa.Array:
    return pa.LargeListArray.from_arrays(np.cumsum([0, *lengths]), values)


def _matrix(values: NDArray[Any]) -> pa.Array:
    """A list for each row, with NaN as null."""
    return _lists(pa.array(values.ravel(), from_pandas=True), [values.shape[1]] * len(values))
