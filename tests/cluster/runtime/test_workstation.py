"""Machines as people have them: behind a proxy, and with temporary folders of their own."""

import os
import re
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

from cbmtune.cluster.errors import UserError
from cbmtune.cluster.proxies import no_proxy
from cbmtune.cluster.runtime import head, node
from cbmtune.cluster.runtime.connect import connect
from cbmtune.tuning.cli.cluster import cluster_command

LONG = "a folder with a very long name/" * 4
DRIVER = """
import time, ray
from cbmtune.cluster.runtime.connect import connect
with connect():
    print(ray.get(ray.remote(lambda: "ran").remote()), flush=True)
    time.sleep(float(input()))
"""


@pytest.fixture
def proxied(monkeypatch):
    """Names a proxy in the environment, and gives the list of what it was sent."""
    received = []

    def serve(server):
        while (request := server.accept()[0].recv(200)) != b"end":
            received.append(request)

    with socket.create_server(("127.0.0.1", 0)) as server:
        (thread := threading.Thread(target=serve, args=(server,), daemon=True)).start()
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.setenv(name, ".example.org")
        for name in ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{server.getsockname()[1]}")
        yield received
        with socket.create_connection(server.getsockname()) as last:
            last.send(b"end")
        thread.join()


@pytest.fixture
def long_relative_tmpdir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_TMPDIR", LONG)
    monkeypatch.setenv("CBM_TUNE_CACHE", str(tmp_path / "cache"))
    yield tmp_path / LONG
    links = [link for link in Path("/tmp").glob("cbm-*") if link.is_symlink()]
    assert not [link for link in links if link.resolve().is_relative_to(tmp_path)]


def test_a_private_cluster_that_ends_by_sigterm_in_silence(
    long_relative_tmpdir, proxied, survivors
):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", DRIVER], text=True, **pipes) as driver:
        try:
            assert driver.stdout.readline() == "ran\n"
            assert list(long_relative_tmpdir.glob("cbm-*/ray/session_latest/logs/raylet.out"))
            family = psutil.Process(driver.pid).children(recursive=True)
            driver.send_signal(signal.SIGTERM)
            assert driver.communicate("600\n", timeout=120)[1] == ""
        finally:
            driver.kill()
    assert not survivors(family)
    assert list(long_relative_tmpdir.iterdir()) == []
    assert proxied == []


@pytest.mark.long
def test_a_head_and_the_job_that_it_suggests(long_relative_tmpdir, proxied, free_port, monkeypatch):
    monkeypatch.setenv("RAY_metrics_report_interval_ms", "500")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    try:
        said = CliRunner().invoke(cluster_command, ["up", "--port", str(free_port)]).output
        submit = re.search("Next: (.* --) ", said)[1]
        job = subprocess.run(f"{submit} echo ran", shell=True, capture_output=True, timeout=300)
        assert b"\nran\n" in job.stdout, job
        joined = os.environ | {"RAY_ADDRESS": head.running().address}
        subprocess.run([sys.executable, "-c", DRIVER], input=b"1\n", env=joined, check=True)
    finally:
        head.down()
    assert proxied == []
    assert not (long_relative_tmpdir / "ray" / "ray_current_cluster").exists()


def test_an_unusable_tmpdir_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path / "file" / "ray"))
    with pytest.raises(UserError, match=r"file/ray: .* Set RAY_TMPDIR"), connect():
        pass


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, "127.0.0.1,localhost,::1"),
        ({"NO_PROXY": "s3.lab,localhost"}, "s3.lab,localhost,127.0.0.1,::1"),
        ({"no_proxy": "*", "NO_PROXY": "s3.lab"}, "*"),
    ],
)
def test_the_users_own_exemptions_are_kept(given, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", given)
    assert no_proxy() == {"no_proxy": expected, "no_grpc_proxy": expected}


def test_workers_find_a_ca_bundle_with_a_relative_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AWS_CA_BUNDLE", "ca.pem")
    assert node.environment()["AWS_CA_BUNDLE"] == str(tmp_path / "ca.pem")
