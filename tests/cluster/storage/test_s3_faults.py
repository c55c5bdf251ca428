import pickle

import pytest

from cbmtune.cluster.errors import StorageError
from cbmtune.cluster.storage.uris import open_store

pytestmark = pytest.mark.usefixtures("clock")


@pytest.mark.parametrize("fault", [409, 500, 503, "silence", "lost answer"])
def test_every_request_outlasts_a_fault(s3_uri, faults, fault, tmp_path):
    store = open_store(s3_uri)
    (tmp_path / "source").write_bytes(b"uploaded")
    for request, expected in [
        (lambda: store.write("a", b"written"), None),
        (lambda: store.upload("b", tmp_path / "source"), None),
        (lambda: store.read("a"), b"written"),
        (lambda: store.download("b", tmp_path / "target"), None),
        (lambda: store.delete("a"), None),
        (lambda: store.exists("b"), True),
        (store.list, ["b"]),
    ]:
        faults.extend([fault] * 2)
        assert request() == expected
        assert not faults
    assert (tmp_path / "target").read_bytes() == b"uploaded"


def test_half_an_answer_is_never_taken_for_the_file(s3_uri, faults, tmp_path):
    store = open_store(s3_uri)
    store.write("a", content := bytes(range(256)) * 100)
    faults.append("half answer")
    assert store.read("a") == content
    faults.append("half answer")
    store.download("a", tmp_path / "target")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [content]


def test_an_outage_is_waited_out_with_growing_pauses(s3_uri, faults, clock):
    store = open_store(s3_uri)
    store.write("a", b"content")
    faults.extend(["silence"] * 18)
    assert store.read("a") == b"content"
    assert sum(clock.pauses) > 30
    assert clock.pauses[0] < clock.pauses[3] < clock.pauses[6]


def test_a_long_outage_is_announced_once_and_ends_with_its_cause(s3_uri, faults, caplog):
    faults.extend([503] * 100)
    with pytest.raises(StorageError, match=r"/a: HTTP 503 from .* for 90 s. Run the same command"):
        open_store(s3_uri).read("a")
    assert caplog.text.count("Retrying for up to 90 s.") == 1


def test_an_endpoint_that_never_answered_is_not_waited_for(monkeypatch, free_port, clock):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port}")
    with pytest.raises(StorageError, match=rf"no answer .*:{free_port}. Check AWS_ENDPOINT_URL"):
        open_store("s3://bucket/a").list()
    assert len(clock.pauses) < 8


def test_a_worker_that_starts_during_an_outage_waits(s3_uri, faults):
    faults.extend(["silence"] * 18)
    assert pickle.loads(pickle.dumps(open_store(s3_uri))).list() == []


@pytest.mark.parametrize("request_", ["exists", "read", "list"])
def test_a_wrong_bucket_is_named_at_once(s3_server, request_, clock):
    with pytest.raises(StorageError, match=r"s3://mistyped/a.*no such bucket"):
        getattr(open_store("s3://mistyped/a"), request_)("file")
    assert not clock.pauses


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "wrong"}, "access was refused"),
        ({"AWS_PROFILE": "absent"}, r"profile \(absent\)"),
        ({"AWS_ENDPOINT_URL": "no endpoint"}, "Invalid endpoint: no endpoint"),
    ],
)
def test_wrong_settings_are_named_at_once(s3_uri, settings, cause, monkeypatch, clock):
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(StorageError, match=cause):
        open_store(s3_uri).exists("a")
    assert not clock.pauses
