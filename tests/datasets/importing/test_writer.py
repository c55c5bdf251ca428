from pathlib import Path

import pytest

from cbmtune.cluster.errors import UserError
from cbmtune.datasets.dataset import open_dataset
from cbmtune.datasets.importing import preparing, writer


@pytest.fixture
def out(study, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 1)
    study.columns(id=range(1, 7))
    return tmp_path / "out"


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def interrupt(done, total):
    if done == 5:
        raise KeyboardInterrupt


def test_unreadable_images_are_all_named_and_skipped_only_on_request(study, out):
    (study.folder / "4.png").write_text("not an image")
    (study.folder / "6.png").write_bytes(b"")
    with pytest.raises(UserError, match=r"2 image.*--skip-unreadable.*\n.*4.png: not.*\n.*6.png"):
        study.run(out=out)
    assert not files(out)
    found = study.findings(out=out, skip_unreadable=True)
    assert (len(found["unreadable"]), found["no-readable-image"]) == (2, ("4", "6"))
    data = open_dataset(str(out))
    assert data.ids.tolist() == list("1235") and data.concepts[:, 0].tolist() == [0, 1, 0, 0]


def test_an_interrupted_import_leaves_no_data_set(study, out):
    def check_then_interrupt(done, total):
        assert not (out / "manifest.json").exists()
        interrupt(done, total)

    with pytest.raises(KeyboardInterrupt):
        study.run(out=out, progress=check_then_interrupt)
    assert not files(out)


def test_a_data_set_is_replaced_only_on_request_and_only_when_whole(study, out):
    study.run(out=out)
    (out / "parts" / "notes.txt").write_text("mine")
    before = files(out)
    study.image("2.png")
    with pytest.raises(UserError, match="--overwrite"):
        study.run(out=out)
    with pytest.raises(KeyboardInterrupt):
        study.run(out=out, overwrite=True, progress=interrupt)
    assert files(out) == before
    fresh = study.run()
    assert study.run(out=out, overwrite=True).fingerprint == fresh.fingerprint
    assert {p.name for p in files(out)} == {p.name for p in files(fresh.uri)} | {"notes.txt"}


def test_another_programs_manifest_is_never_replaced(study, out):
    out.mkdir()
    (out / "manifest.json").write_text("{}")
    with pytest.raises(UserError, match="not from cbm-tune"):
        study.run(out=out, overwrite=True)


def test_images_are_read_only_a_little_ahead_of_the_writer(study, monkeypatch):
    study.columns(id=range(60))
    monkeypatch.setattr(preparing, "_BATCH_SUBJECTS", 1)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1}, raising=False)
    read, prepare, ahead = [], preparing.prepare, []
    monkeypatch.setattr(preparing, "prepare", lambda *each: read.append(1) or prepare(*each))
    study.run(progress=lambda done, total: ahead.append(len(read) - done))
    assert len(ahead) == 60 and max(ahead) <= 6


def test_a_cluster_makes_the_same_data_set(study, out, monkeypatch):
    (study.folder / "4.png").write_text("not an image")
    here = study.run(skip_unreadable=True)
    monkeypatch.delattr(preparing, "in_threads")
    there = study.run(skip_unreadable=True, address="local")
    assert (there.fingerprint, there.audit) == (here.fingerprint, here.audit)
