import errno
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from cbmtune.cluster.errors import StorageError, UserError
from cbmtune.cluster.storage.uris import open_store


def test_a_file_is_written_replaced_and_deleted(store):
    store.write("deep/in/side é.txt", b"first")
    store.write("deep/in/side é.txt", b"second")
    assert store.read("deep/in/side é.txt") == b"second"
    assert store.child("deep").child("in").read("side é.txt") == b"second"
    assert store.exists("deep/in/side é.txt")
    assert not store.exists("deep/in/side")
    assert not store.exists("deep")
    store.delete("deep/in/side é.txt")
    store.delete("deep/in/side é.txt")
    assert not store.exists("deep/in/side é.txt")


@pytest.mark.parametrize("content", [b"", b"ab", b"abcdef"])
def test_the_start_of_a_file_is_read_alone(store, content):
    store.write("file", content)
    assert store.read_start("file", 4) == content[:4]
    with pytest.raises(FileNotFoundError):
        store.read_start("absent", 4)


def test_an_absent_file_is_not_found(store, tmp_path):
    with pytest.raises(FileNotFoundError):
        store.read("absent")
    with pytest.raises(FileNotFoundError):
        store.download("absent", tmp_path / "target")
    assert list(tmp_path.iterdir()) == []


def test_listing_is_recursive_and_stays_inside_the_store(store):
    assert store.list() == []
    for name in ("fits/b/2", "fits/a", "fits-old/c", "top"):
        store.write(name, b"")
    assert store.list() == ["fits-old/c", "fits/a", "fits/b/2", "top"]
    assert store.list("fits/") == ["fits/a", "fits/b/2"]
    assert store.list("fits-") == ["fits-old/c"]
    assert store.child("fits").list() == ["a", "b/2"]


def test_more_files_than_one_page_all_list(store):
    names = [f"ledger/{index:04}" for index in range(1030)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: store.write(name, b""), names))
    assert store.list("ledger/") == names


def test_a_file_of_several_parts_goes_up_and_down(store, tmp_path):
    (tmp_path / "source").write_bytes(content := os.urandom(17 << 20))
    store.upload("big", tmp_path / "source")
    store.write("written", content)
    assert store.read("written") == content
    store.download("big", tmp_path / "new" / "target")
    assert (tmp_path / "new" / "target").read_bytes() == content


def test_a_pickle_holds_no_credential(store):
    store.write("file", b"content")
    pickled = pickle.dumps(store)
    assert pickle.loads(pickled).read("file") == b"content"
    assert os.environ["AWS_SECRET_ACCESS_KEY"].encode() not in pickled
    assert os.environ["AWS_ACCESS_KEY_ID"].encode() not in pickled


def test_a_full_disk_keeps_the_old_file(tmp_path, monkeypatch):
    def full(_):
        assert store.list() == ["file"]
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    store = open_store(tmp_path)
    store.write("file", b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(StorageError, match="file: No space left"):
        store.write("file", b"new")
    assert store.read("file") == b"old"
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.parametrize("uri", ["", "gs://a/b", "s3:/a/b", "s3://", "s3:///b", "s3://a b", "s3:a"])
def test_a_malformed_location_is_refused(uri):
    with pytest.raises(UserError, match="s3://BUCKET/PREFIX"):
        open_store(uri)


def test_locations_are_made_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert open_store("runs/a").uri == str(tmp_path / "runs" / "a")
    assert open_store("s3://bucket/a/").uri == "s3://bucket/a"


def test_folders_need_neither_boto3_nor_ray(tmp_path):
    script = (
        "import sys; sys.modules.update(boto3=None, botocore=None, ray=None)\n"
        "from cbmtune.cluster import documents\n"
        "from cbmtune.cluster.storage import paths, uris\n"
        "uris.open_store(sys.argv[1]).write('file', b'')"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert (tmp_path / "file").exists()
