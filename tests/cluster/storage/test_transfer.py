import hashlib

import pytest

from cbmtune.cluster.errors import StorageError, UserError
from cbmtune.cluster.storage.folder import FolderStore
from cbmtune.cluster.storage.transfer import JOURNAL, Contents, copy_files
from cbmtune.cluster.storage.uris import open_store

FILES = {f"deep/é {number}": bytes([number]) * number for number in range(12)} | {"last": b"end"}


@pytest.fixture
def source(tmp_path):
    for name, content in FILES.items():
        open_store(tmp_path / "source").write(name, content)
    return open_store(tmp_path / "source")


def copy(source, target, *progress, **checksums):
    def contents():
        return Contents(dict.fromkeys(source.list()) | checksums, ["last"])

    return copy_files(source, target, contents, *progress)


def held(store):
    return {name: store.read(name) for name in store.list()}


def interrupt(done, total):
    if done == 5:
        raise KeyboardInterrupt


def test_there_and_back(source, store, tmp_path):
    assert copy(source, store).bytes == sum(map(len, FILES.values()))
    copy(store, back := open_store(tmp_path / "back"))
    assert held(store) == held(back) == FILES


@pytest.mark.parametrize("journal", [None, b"", b'{"source": 1'])
def test_a_copy_that_was_cut_short_is_not_whole_and_resumes(source, store, journal):
    with pytest.raises(KeyboardInterrupt):
        copy(source, store, interrupt)
    if journal is not None:
        store.write(JOURNAL, journal)
    there = store.list()
    assert len(there) >= 5 and "last" not in there
    assert copy(source, store).transferred == len(FILES) - len(there)
    assert held(store) == FILES


def test_a_repeat_reads_no_file_again(source, s3_uri, s3_proxy):
    copy(source, target := open_store(s3_uri))
    s3_proxy.served.clear()
    assert copy(source, target).transferred == 0
    files = [path for _, path in s3_proxy.served if "list-type" not in path]
    assert [path.rpartition("/")[2] for path in files] == [JOURNAL]


def test_a_copy_follows_its_source(source, store):
    copy(source, store)
    source.write("deep/é 3", b"changed")
    source.write("new", b"new")
    source.delete("deep/é 4")
    assert copy(source, store).transferred == 3
    assert held(store) == held(source)


@pytest.mark.parametrize("name", ["deep/é 3", "notes.txt"])
def test_nothing_that_was_written_at_the_target_is_lost(source, store, name):
    copy(source, store)
    store.write(name, b"the user's")
    source.write("deep/é 5", b"changed")
    with pytest.raises(UserError, match=f"holds {name}, which is not a copy"):
        copy(source, store)
    assert held(store) == FILES | {name: b"the user's"}


def test_a_copy_of_something_else_is_not_replaced(source, store, tmp_path):
    copy(source, store)
    (other := open_store(tmp_path / "other")).write("last", b"other")
    with pytest.raises(UserError, match="Choose a new target"):
        copy(other, store)
    assert held(store) == FILES


@pytest.mark.parametrize("name", ["deep/é 3", "absent"])
def test_a_damaged_source_is_named(source, store, name):
    with pytest.raises(StorageError, match=f"{name} is missing or fails its checksum"):
        copy(source, store, **{name: hashlib.sha256(b"other").hexdigest()})
    assert not store.exists(name) and not store.exists("last")


@pytest.mark.parametrize("change", ["write", "add", "delete"])
def test_a_source_that_changes_meanwhile_gives_no_mixture(source, store, change):
    def meddle(done, total):
        if done == total and change == "delete":
            source.delete("deep/é 1")
        elif done == total:
            source.write("new" if change == "add" else "deep/é 1", b"changed")

    with pytest.raises(StorageError, match="changed during the copy"):
        copy(source, store, meddle)
    assert not store.exists("last")
    copy(source, store)
    assert held(store) == held(source)


def test_a_target_that_spoils_a_file_is_found_out(source, tmp_path):
    class Spoiling(FolderStore):
        def write(self, name, data):
            super().write(name, data[::2] if name == "deep/é 7" else data)

    with pytest.raises(StorageError, match="é 7 twice read back otherwise"):
        copy(source, target := Spoiling(tmp_path / "target"))
    assert not target.exists("deep/é 7") and not target.exists("last")


@pytest.mark.parametrize("place", ["source", "source/inside", "."])
def test_places_that_overlap_are_refused(source, tmp_path, place):
    with pytest.raises(UserError, match="overlap"):
        copy(source, open_store(tmp_path / place))
