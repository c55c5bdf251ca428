import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from cbmtune.cluster.errors import StorageError, UserError
from cbmtune.cluster.storage.uris import open_store
from cbmtune.datasets.api import inspect
from cbmtune.datasets.dataset import BUILTIN, open_dataset
from cbmtune.datasets.format.manifest import read_manifest
from cbmtune.datasets.importing import writer


@pytest.fixture
def with_test(study):
    """Subject 1 has the image of test subject 6, and subject 2 the patient of test subject 5."""
    study.columns(part=["train"] * 3 + ["val", "test", "test"], patient=list("abcdbe"))
    study.image("1.png", seed=1)
    study.image("6.png", seed=1)
    return study.run(split="part", group="patient").uri


@pytest.mark.parametrize("seed", range(4))
def test_views_come_back_in_order_across_shards_and_splits(study, monkeypatch, seed):
    monkeypatch.setattr(writer, "SHARD_BYTES", 1500)
    random = np.random.default_rng(seed)
    study.columns(part=["test", "train", *random.choice(["train", "test"], 18)])
    views = {
        str(n): [study.image(f"{n}_{v}.png") for v in range(random.integers(1, 13))]
        for n in range(1, 21)
    }
    uri = study.run(images="{id}_*.png", split="part").uri
    for split in ("development", "test", "all"):
        data = open_dataset(uri, split)
        assert data.offsets[-1] == len(data.pixels(12)) == len(data.view_hashes)
        for at, name in enumerate(data.ids):
            own = data.pixels(12)[data.offsets[at] : data.offsets[at + 1]]
            np.testing.assert_array_equal(own, views[name])
            assert data.labels[at] == data.concepts[at, 0] == (int(name) + 1) % 2
    assert len(data) == 20


def test_development_leaves_out_what_it_shares_with_test(with_test):
    development, everything = open_dataset(with_test), open_dataset(with_test, "all")
    assert development.ids.tolist() == ["3", "4"]
    assert development.left_out == ("1", "2")
    assert development.split_names == ("train", "val", "test")
    np.testing.assert_array_equal(development.pixels(12), everything.pixels(12)[2:4])
    assert open_dataset(with_test, "train").ids.tolist() == ["1", "2", "3"]
    assert everything.groups.tolist() == list("abcdba")
    assert everything.view_hashes[0] == everything.view_hashes[5] != everything.view_hashes[1]


def test_development_reads_no_file_of_the_test_split(with_test, tmp_path):
    store = open_store(with_test)
    test = read_manifest(store).splits[-1]
    for part in (test.index, *(shard.part for shard in test.shards)):
        store.delete(part.name)
    assert len(open_dataset(with_test).pixels(8)) == 2
    inspect(with_test, sheet=tmp_path / "sheet.png")
    with pytest.raises(StorageError, match="is missing"):
        open_dataset(with_test, "test")


def test_opening_needs_no_shard_and_pixels_are_decoded_once(with_test):
    before = np.array(open_dataset(with_test).pixels(8))
    for shard in Path(with_test).glob("parts/views-*"):
        shard.unlink()
    reopened = pickle.loads(pickle.dumps(open_dataset(with_test)))
    np.testing.assert_array_equal(reopened.pixels(8), before)


def test_the_fingerprint_follows_content_and_split_but_not_place(study, tmp_path):
    study.columns(c=["yes", "no", "no"])
    first = study.load()
    assert study.load().fingerprint == first.fingerprint
    assert open_dataset(first.uri).fingerprint != first.fingerprint
    seen = {first.fingerprint, study.load(square="crop").fingerprint}
    study.image("2.png")
    seen.add(study.load().fingerprint)
    study.columns(c=["yes", "no", "yes"])
    seen.add(study.load().fingerprint)
    assert len(seen) == 4


def test_a_bad_shard_is_fetched_again_and_then_named(with_test, monkeypatch):
    data = open_dataset(with_test)
    kind = type(open_store(with_test))
    read, glitches = kind.read, [1]
    with monkeypatch.context() as patch:
        patch.setattr(kind, "read", lambda *a: read(*a)[glitches.pop() if glitches else 0 :])
        assert len(data.pixels(8)) == 2
    shard = Path(with_test, read_manifest(open_store(with_test)).splits[0].shards[0].part.name)
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    for reading in (lambda: data.pixels(9), lambda: inspect(with_test, verify=True)):
        with pytest.raises(StorageError, match=f"{shard.name} fails its checksum"):
            reading()


def test_a_node_fetches_a_shard_from_s3_once(study, s3_uri):
    study.columns(id=[1, 2])
    pixels = study.image("1.png")
    data = study.load(out=s3_uri)
    assert data.uri == s3_uri
    np.testing.assert_array_equal(data.pixels(12)[0], pixels)
    store = open_store(s3_uri)
    for name in store.list("parts/views-"):
        store.delete(name)
    assert data.pixels(8).shape == (2, 8, 8, 3)


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        (None, "holds no data set"),
        ('{"cbm_tune_data": 99}', "format 99.*Upgrade"),
        ('{"cbm_tune_data": 0}', "format 0.*import` again"),
        ('{"cbm_tune_data": 1}', "damaged"),
        ('{"cbm_tune_data": 1', "damaged"),
        ("[]", "not from cbm-tune"),
    ],
)
def test_other_folders_are_refused(tmp_path, manifest, message):
    if manifest:
        (tmp_path / "manifest.json").write_text(manifest)
    with pytest.raises(UserError, match=message):
        open_dataset(str(tmp_path))


def test_unknown_names_are_refused(with_test):
    with pytest.raises(UserError, match=r"has no tset split. It has: train, val, test"):
        open_dataset(with_test, "tset")
    with pytest.raises(UserError, match="Did you mean 'builtin:digits'"):
        open_dataset("builtin:digit")


def test_reading_imports_nothing_heavy(with_test):
    code = f"""
import sys
from cbmtune.datasets.dataset import open_dataset
open_dataset({with_test!r}).pixels(8)
print(*sorted({{"ray", "boto3", "optuna", "torch", "sklearn", "pandas", "cv2"}} & set(sys.modules)))
"""
    root = Path(__file__).parents[2]
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=root)
    assert (result.returncode, result.stdout) == (0, "\n"), result.stderr


def test_the_builtin_data_is_the_same_on_every_node_and_learnable(own_cache):
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import roc_auc_score

    data = open_dataset(BUILTIN)
    assert (data.uri, len(data), len(set(data.groups))) == (BUILTIN, 600, 600)
    assert set(np.diff(data.offsets)) == {2, 3, 4}
    assert len(set(data.view_hashes)) == data.offsets[-1]
    assert 0.45 < data.labels.mean() < 0.55
    assert 0 < np.isnan(data.concepts).mean() < 0.05
    pooled = np.add.reduceat(data.pixels(8)[..., 0].reshape(-1, 64) / 255, data.offsets[:-1])
    pooled /= np.diff(data.offsets)[:, None]
    probe = LogisticRegression().fit(pooled[:400], data.labels[:400])
    assert roc_auc_score(data.labels[400:], probe.decision_function(pooled[400:])) > 0.75
    shutil.rmtree(own_cache)
    assert open_dataset(BUILTIN).fingerprint == data.fingerprint
