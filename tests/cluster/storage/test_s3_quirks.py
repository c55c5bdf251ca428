"""Stores as they are deployed: behind a private CA, and each with its own reading of S3."""

import json
import os
import sys
from functools import partial

import pytest
from botocore.config import Config

from cbmtune.cluster.errors import StorageError, UserError
from cbmtune.cluster.storage import s3, s3_client, s3_lease
from cbmtune.cluster.storage.lease import lease
from cbmtune.cluster.storage.lease_base import LEASE
from cbmtune.cluster.storage.uris import open_store

pytestmark = pytest.mark.usefixtures("clock")
STORE = open_store("s3://bucket/run")


def once(action, when=lambda request: True):
    """An interception of the first request that fits."""
    left = [action]
    return lambda request: left and when(request) and left.pop()(request)


@pytest.mark.parametrize("quotes", ["optional", "required", "refused"])
def test_a_lease_is_renewed_however_the_store_wants_its_etags(quirky, quotes, monkeypatch):
    quirky.quotes = quotes
    monkeypatch.setattr(s3_lease, "EXPIRY_SECONDS", 0)
    STORE.write(LEASE, b"left by a dead driver")
    with lease(STORE) as held:
        first = STORE.read(LEASE)
        held.check()
        assert STORE.read(LEASE) != first
    assert quirky.objects == {}


@pytest.mark.parametrize("ignored", ["If-Match", "If-None-Match"])
def test_a_store_that_ignores_a_condition_is_refused_at_the_start(quirky, ignored):
    quirky.ignored = [ignored]
    with pytest.raises(UserError, match="does not honour conditional writes"), lease(STORE):
        pass
    assert quirky.objects == {}


@pytest.mark.parametrize("header", ["If-Match", "If-None-Match"])
@pytest.mark.parametrize("status", [412, 501])
def test_a_store_that_refuses_a_condition_is_refused_at_the_start(quirky, header, status):
    quirky.intercept = lambda request: header in request.headers and request.refuse(status, "No")
    with pytest.raises(UserError, match="does not honour conditional writes"), lease(STORE):
        pass
    assert quirky.objects == {}


def test_a_lease_that_can_never_be_written_is_not_tried_for_ever(quirky):
    def refuse(request):
        return request.command == "PUT" and LEASE in request.key and request.refuse(412, "No")

    quirky.intercept = refuse
    with pytest.raises(StorageError, match="refused 5 writes of this lease"), lease(STORE):
        pass


def test_writes_that_cross_are_no_takeover(quirky, monkeypatch, clock):
    monkeypatch.setattr(s3_lease, "EXPIRY_SECONDS", 0)
    with lease(STORE) as held:
        quirky.intercept = once(
            lambda request: request.refuse(409, "ConditionalRequestConflict"),
            when=lambda request: request.command == "PUT",
        )
        held.check()
    assert len(clock.pauses) == 1


def test_the_wait_for_another_machines_lease_is_announced(quirky, monkeypatch, caplog):
    monkeypatch.setattr(s3_lease, "EXPIRY_SECONDS", 0)
    record = {"holder": "process 7 on far", "machine": "far", "pid": 7, "started": 0, "beat": ""}
    STORE.write(LEASE, json.dumps(record).encode())
    with lease(STORE):
        assert "held by process 7 on far. Waiting up to" in caplog.text


def test_a_file_too_large_for_one_put_goes_in_parts_and_a_fault_repeats_one(quirky, monkeypatch):
    monkeypatch.setattr(s3, "PART_BYTES", 5 << 20)
    quirky.largest_put = 5 << 20
    quirky.intercept = once(
        lambda request: request.refuse(503, "SlowDown"),
        when=lambda request: request.query.get("partNumber") == "2",
    )
    STORE.write("checkpoint", content := os.urandom(11 << 20))
    assert STORE.read("checkpoint") == content
    assert [method for method, _ in quirky.requests].count("PUT") == 3 + 1


@pytest.mark.parametrize("fault", ["stall", "broken TLS"])
def test_a_download_that_breaks_off_is_retried(quirky, fault, monkeypatch, tmp_path, clock):
    def break_off(request):
        request.answer(200, b"half", **{"Content-Length": 8})
        if fault == "broken TLS":
            os.write(request.connection.fileno(), b"\x17\x03\x03\x00\x20" + bytes(32))
        return True

    def impatient(**options):
        return Config(**options | {"read_timeout": 1})

    monkeypatch.setattr(s3_client, "Config", impatient)
    STORE.write("a", b"halfhalf")
    quirky.intercept = once(break_off)
    STORE.download("a", tmp_path / "a")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"halfhalf"]
    assert clock.pauses


@pytest.mark.parametrize("bundle", [None, "absent.pem", __file__])
def test_an_unknown_authority_is_named_at_once(quirky, bundle, monkeypatch, clock):
    monkeypatch.setenv("AWS_CA_BUNDLE", bundle) if bundle else monkeypatch.delenv("AWS_CA_BUNDLE")
    with pytest.raises(StorageError, match=r"certificate of https://127.*Set AWS_CA_BUNDLE"):
        STORE.read("a")
    assert not clock.pauses


@pytest.fixture
def profile(quirky, tmp_path, monkeypatch):
    """The AWS configuration file, as the only source of credentials."""
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    return lambda *lines: (tmp_path / "config").write_text("\n".join(["[default]", *lines]))


def keys(name):
    return f"aws_access_key_id = {name}", "aws_secret_access_key = secret"


@pytest.mark.parametrize("before", ["", f"credential_process = {sys.executable} -c exit(1)"])
def test_a_failed_search_for_credentials_is_repeated(profile, before, clock, monkeypatch):
    monkeypatch.setattr(s3_client, "FIRST_CONTACT_SECONDS", 0)
    profile(before)
    with pytest.raises(StorageError, match=r"no AWS credentials.*Set AWS_PROFILE"):
        STORE.write("a", b"")
    clock.sleep = lambda _: profile(*keys("found"))
    STORE.write("a", b"content")
    assert STORE.read("a") == b"content"


def test_renewed_credentials_replace_expired_ones(quirky, profile, monkeypatch):
    def expire(request):
        return "=old/" in request.headers["Authorization"] and request.refuse(400, "ExpiredToken")

    profile(*keys("old"))
    STORE.write("a", b"content")
    quirky.intercept = expire
    monkeypatch.setattr(s3_client, "OUTAGE_SECONDS", 0)
    with pytest.raises(StorageError, match=r"expired for 0 s\. Renew them"):
        STORE.read("a")
    profile(*keys("new"))
    assert STORE.read("a") == b"content"


@pytest.mark.parametrize("token", ["", "<NextContinuationToken>same</NextContinuationToken>"])
def test_a_listing_that_never_ends_is_refused(quirky, token):
    page = f"<ListBucketResult><IsTruncated>true</IsTruncated>{token}</ListBucketResult>"
    quirky.intercept = lambda request: request.answer(200, page.encode())
    with pytest.raises(StorageError, match="must support ListObjectsV2"):
        STORE.list()


def test_a_web_server_in_place_of_s3_is_named(quirky):
    quirky.intercept = lambda request: request.answer(404, b"<!doctype html><p>Not here")
    with pytest.raises(StorageError, match=r"from https://127\.0\.0\.1.*Check"):
        STORE.exists("a")


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2"])
def test_a_proxy_is_bypassed_for_this_machine_and_otherwise_named(
    quirky, host, free_port, monkeypatch
):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("https_proxy", f"http://user:password@127.0.0.1:{free_port}")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://{host}:{quirky.server_port}")
    write = partial(STORE.write, "a", b"content")
    if host == "127.0.0.1":
        write()
        assert list(quirky.objects.values()) == [b"content"]
    else:
        with pytest.raises(StorageError, match="through https_proxy, as no_proxy") as refusal:
            write()
        assert "password" not in str(refusal.value)
