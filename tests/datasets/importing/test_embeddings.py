import numpy as np
import pyarrow as pa
import pytest
from pyarrow.parquet import write_table

from cbmtune.cluster.errors import UserError
from cbmtune.datasets.api import import_data, inspect
from cbmtune.datasets.dataset import open_dataset
from cbmtune.datasets.shifts.shift import Shift, shifted

VECTORS = np.random.default_rng(0).normal(size=(4, 12)).astype(np.float16)
TABLE = {"id": ["a", "b", "c", "d"], "y": ["no", "yes"] * 2, "c": [0, 1, 1, 0]}
BACKWARDS = {"id": TABLE["id"][::-1]}


@pytest.fixture
def run(study):
    study.table([list(TABLE), *zip(*TABLE.values(), strict=True)])

    def run(embeddings, table=study.folder / "table.csv", **options):
        defaults = {"id": "id", "label": "y", "concepts": ["c"], "overwrite": True}
        defaults["out"] = study.folder / "data"
        return import_data(table, embeddings=embeddings, **defaults | options)

    return run


def npy(study, array, name="e.npy"):
    np.save(study.folder / name, array)
    return study.folder / name


def parquet(study, columns, name="e.parquet"):
    write_table(pa.table(columns), study.folder / name, row_group_size=3)
    return study.folder / name


def wide(vectors, prefix="f"):
    return dict(sorted((f"{prefix}{at}", own.astype(float)) for at, own in enumerate(vectors.T)))


def files(study):
    for name, vector in zip(TABLE["id"], VECTORS, strict=True):
        npy(study, vector[None], f"{name}.npy")
    return "{id}.npy"


def found(result):
    return {each.kind: each.cases for each in result.audit.findings}


FORMS = {
    "npy": lambda study: npy(study, VECTORS),
    "npy in column order": lambda study: npy(study, np.asfortranarray(VECTORS, ">f8")),
    "a file each": files,
    "lists by id": lambda study: parquet(study, BACKWARDS | {"e": list(VECTORS[::-1])}),
    "columns by id": lambda study: parquet(study, wide(VECTORS[::-1]) | BACKWARDS),
    "columns in order": lambda study: parquet(study, wide(VECTORS, "")),
    "tensors": lambda study: parquet(
        study, {"e": pa.FixedShapeTensorArray.from_numpy_ndarray(VECTORS)}
    ),
    "two files by id": lambda study: [
        parquet(study, {"ID": ["c.png", "A.png"], "e": list(VECTORS[[2, 0]])}, "1.parquet"),
        parquet(study, {"id": ["b", "d"], "e": list(VECTORS[[1, 3]])}, "2.parquet"),
    ],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_each_subject_its_vector(study, run, form):
    result = run(FORMS[form](study))
    data = open_dataset(result.uri)
    assert data.ids.tolist() == TABLE["id"]
    np.testing.assert_array_equal(data.embeddings(), VECTORS)
    assert "embeddings of 12 numbers" in str(result)
    assert result.fingerprint == run(npy(study, VECTORS, "plain.npy")).fingerprint


def test_the_table_may_hold_the_embeddings_and_its_label_is_never_one_of_them(study, run):
    both = parquet(study, TABLE | {"y": [0.0, 1.0] * 2} | wide(VECTORS))
    data = open_dataset(run(both, both, embedding_columns="*").uri)
    np.testing.assert_array_equal(data.embeddings(), VECTORS)


def test_rows_keep_their_vectors_when_others_are_left_out(study, run):
    study.table([["y", "c"], ["no", 0], ["", 1], ["no", 1], ["yes", 0]])
    (study.folder / "train.txt").write_text("1\n2\n3\n")
    lists = {"split_lists": {"train": study.folder / "train.txt"}, "first_row": 0}
    data = open_dataset(run(npy(study, VECTORS), id=None, **lists).uri)
    np.testing.assert_array_equal(data.embeddings(), VECTORS[2:])


def test_each_table_may_have_its_own_file(study, run):
    first = study.table([["id", "y", "c"], ["z", "no", 0]], "first.csv")
    own = [npy(study, VECTORS[:1] + 1, "first.npy"), npy(study, VECTORS)]
    result = run(own, {"test": first, "train": study.folder / "table.csv"})
    np.testing.assert_array_equal(open_dataset(result.uri, "test").embeddings(), VECTORS[:1] + 1)
    np.testing.assert_array_equal(open_dataset(result.uri).embeddings(), VECTORS)


def test_rows_of_one_id_are_its_views_and_the_rest_is_listed(study, run):
    columns = {"id": ["b", "a", "b", "z", "c"], "e": [*VECTORS, None]}
    result = run(parquet(study, columns))
    data = open_dataset(result.uri)
    assert (data.ids.tolist(), data.offsets.tolist()) == (["a", "b"], [0, 1, 3])
    np.testing.assert_array_equal(data.embeddings(), VECTORS[[1, 0, 2]])
    assert found(result)["no-embedding"] == ("table.csv row 4", "table.csv row 5")
    assert found(result)["no-row"] == ("e.parquet row 4",)


def test_equal_rows_are_listed_but_not_joined(study, run):
    result = run(npy(study, VECTORS[[0, 0, 0, 1]]), test=0.5)
    data = open_dataset(result.uri, "all")
    assert len(set(data.groups)) == len(set(data.view_hashes)) == 4
    assert not open_dataset(result.uri).left_out
    assert sorted(found(result)["equal-embeddings"][0].split(", ")) == ["a", "b", "c"]


def spoilt(value):
    vectors = VECTORS.astype(float)
    vectors[2, 5] = value
    return vectors


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda s: npy(s, VECTORS[:3]), {}, "has 3 embeddings, but its table has 4 rows"),
        (lambda s: npy(s, spoilt(np.nan)), {}, "e.npy row 3: the embedding holds the value nan"),
        (lambda s: npy(s, spoilt(1e200)), {}, "row 3: the embedding holds the value 1e\\+200"),
        (lambda s: npy(s, np.zeros((4, 2, 3, 5))), {}, r"its shape is \(2, 3, 5\)"),
        (lambda s: npy(s, np.array([{}] * 4)), {}, "e.npy: .*objects"),
        (lambda s: s.folder / "table.csv", {}, "not a .parquet or .npy file"),
        (lambda s: s.folder / "none.parquet", {}, "Cannot read .*none.parquet"),
        (lambda s: parquet(s, wide(VECTORS) | {"slide": TABLE["id"]}), {}, "slide, but none that"),
        (lambda s: parquet(s, wide(VECTORS) | {"e": list(VECTORS)}), {}, "several embeddings"),
        (lambda s: parquet(s, {"e": [[1.0], [1.0, 2.0]] * 2}), {}, "of 1 and of 2 numbers"),
        (lambda s: parquet(s, {"mean": [1.0] * 4}), {}, "--embedding-columns"),
        (lambda s: parquet(s, {"id": list("wxyz"), "e": list(VECTORS)}), {}, "No row has its"),
        (lambda s: npy(s, VECTORS), {"size": 64}, "--size changes images"),
        (lambda s: npy(s, VECTORS), {"images": "{id}.png"}, "not both"),
    ],
)
def test_mistakes_are_named(study, run, make, options, message):
    with pytest.raises(UserError, match=message):
        run(make(study), **options)


def test_what_needs_images_says_so(study, run):
    data = open_dataset(run(npy(study, VECTORS)).uri)
    for use in (
        lambda: data.pixels(8),
        lambda: shifted(data, Shift(corruption="fog")),
        lambda: inspect(data.uri, sheet=study.folder / "sheet.png"),
    ):
        with pytest.raises(UserError, match=r"needs images, and .* holds embeddings"):
            use()
    with pytest.raises(UserError, match="each embedding must have 12 numbers"):
        run(npy(study, VECTORS[:, :5]), like=data.uri, out=study.folder / "other")
