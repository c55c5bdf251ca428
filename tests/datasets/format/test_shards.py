import numpy as np
import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from cbmtune.datasets.format.shards import (
    Index,
    decode_index,
    decode_shard,
    encode_index,
    encode_shard,
)
from cbmtune.datasets.images.preparation import View

quick = settings(settings.get_profile("datasets"), max_examples=40)
names = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=8)


@st.composite
def indexes(draw):
    subjects, width = draw(st.integers(1, 9)), draw(st.integers(1, 4))
    counts = draw(arrays(np.int64, subjects, elements=st.integers(1, 3)))

    def texts(count):
        return np.array(draw(st.lists(names, min_size=count, max_size=count)))

    return Index(
        ids=texts(subjects),
        groups=texts(subjects),
        labels=draw(arrays(np.int64, subjects)),
        folds=draw(arrays(np.int64, subjects)),
        shares_with_test=draw(arrays(np.bool_, subjects)),
        concepts=draw(arrays(np.float32, (subjects, width))),
        certainties=draw(arrays(np.float32, (subjects, draw(st.sampled_from([0, width]))))),
        variables=draw(arrays(np.float32, (subjects, draw(st.integers(0, 2))))),
        kept=texts(2 * subjects).reshape(subjects, 2),
        view_counts=counts,
        view_hashes=texts(int(counts.sum())),
        view_names=np.arange(sum(counts)) % draw(st.integers(1, 3)),
    )


@quick
@given(indexes())
def test_an_index_survives_the_round_trip(index):
    content = encode_index(index)
    for name, column in vars(decode_index(content)).items():
        np.testing.assert_array_equal(column, getattr(index, name), strict=True)
    table = pa.ipc.open_file(content).read_all()
    table.validate(full=True)
    assert table["concepts"].chunk(0).values.null_count == np.isnan(index.concepts).sum()


views = st.builds(View, st.binary(), st.none() | st.binary(min_size=1), st.just(""), st.just(""))


@quick
@given(st.dictionaries(names, st.lists(views, min_size=1, max_size=3), min_size=1, max_size=5))
def test_a_shard_survives_the_round_trip(subjects):
    content = encode_shard(subjects)
    flat = [view for own in subjects.values() for view in own]
    assert decode_shard(content, "views") == [view.image for view in flat]
    assert decode_shard(content, "masks") == [view.mask or b"" for view in flat]
    rows = pa.ipc.open_file(content).read_all().to_pylist()
    assert {row["id"]: len(row["views"]) for row in rows} == {
        k: len(v) for k, v in subjects.items()
    }
