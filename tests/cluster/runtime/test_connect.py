import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import ray
from click.testing import CliRunner

from cbmtune.cluster.errors import UserError
from cbmtune.cluster.runtime.connect import connect, resources
from cbmtune.cluster.runtime.node import PACKAGE
from cbmtune.cluster.runtime.visibility import require_visible
from cbmtune.tuning.cli.cluster import cluster_command

LOOPBACK = {"127.0.0.1", "::1", "::ffff:127.0.0.1"}

DRIVER = """
import contextlib, json, sys
sys.path.insert(0, sys.argv[1])
import ray
from cbmtune.cluster.runtime.connect import connect
with contextlib.suppress(PermissionError):
    sys.audit("socket.getaddrinfo", "self-test")  # Only the event, to show that the guard sees it.
with connect():
    source = ray.remote(lambda: __import__("cbmtune").__file__)
    print(json.dumps(ray.get(source.remote())), flush=True)
    input()
"""


def test_a_private_cluster_from_another_thread_leaves_nothing_behind(survivors):
    environment, others = dict(os.environ), set(psutil.Process().children(recursive=True))
    connection = connect()
    with ThreadPoolExecutor(1) as pool:
        cluster = pool.submit(connection.__enter__).result()
    try:
        assert (cluster.private, cluster.nodes) == (True, 1)
        assert 1 <= cluster.cpus <= os.cpu_count()
        seen = ray.get(ray.remote(lambda: dict(os.environ)).remote())
        for name in ("HOME", "CBM_TUNE_CACHE", "HF_HOME", "AWS_ENDPOINT_URL"):
            assert seen[name] == environment[name]
        with connect() as reused:
            assert reused == cluster
        assert ray.is_initialized()
        started = set(psutil.Process().children(recursive=True)) - others
        assert "raylet" in {process.name() for process in started}
    finally:
        connection.__exit__(None, None, None)
    assert not ray.is_initialized()
    assert not survivors(started)
    assert dict(os.environ) == environment
    assert not list(Path(os.environ["RAY_TMPDIR"]).glob("cbm-*"))


def test_a_users_private_cluster_stays_on_loopback_and_dies_with_its_driver(
    tmp_path, survivors, guard
):
    """The driver has none of the tests' switches, and runs a copy that is not installed."""
    shutil.copytree(PACKAGE, copy := tmp_path / "checkout" / "cbmtune")
    command = [sys.executable, "-c", DRIVER, copy.parent]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=guard.environment, cwd=PACKAGE.parent, **pipes) as driver:
        try:
            imported = json.loads(driver.stdout.readline())
            processes = [psutil.Process(driver.pid), *psutil.Process(driver.pid).children(True)]
            sockets = [each for process in processes for each in process.net_connections()]
        finally:
            driver.kill()
    assert not survivors(processes)

    assert imported == str(copy / "__init__.py")
    assert any(each.status == psutil.CONN_LISTEN for each in sockets)
    assert {end.ip for each in sockets for end in (each.laddr, each.raddr) if end} <= LOOPBACK
    log = guard.log.read_text().splitlines()
    assert any("agent.py" in line for line in log)
    assert [line for line in log if line.startswith("outside")] == ["outside self-test -c"]
    assert (tmp_path / ".ray" / "auth_token").stat().st_mode & 0o077 == 0


def test_a_folder_that_another_node_cannot_see_is_refused(tmp_path, s3_uri, add_node):
    (hidden := tmp_path / "local").mkdir()
    with connect() as alone:
        require_visible(str(hidden), "out")
        add_node(ray.get_runtime_context().gcs_address, gpus=2, disks={hidden: "1m"})
        both = resources()
        assert (both.nodes, both.cpus, both.gpus) == (2, alone.cpus + 1, alone.gpus + 2)
        require_visible(str(tmp_path / "runs" / "new"), "out")
        require_visible("s3://bucket/a", "out")
        with pytest.raises(UserError, match=r"^out is the folder .*local/new, .*s3://"):
            require_visible(str(hidden / "new"), "out")
        assert sorted(tmp_path.rglob("*")) == [hidden]

        (file := tmp_path / "file").touch()
        options = ["check", "--data", s3_uri, "--out", str(file / "run")]
        checked = CliRunner().invoke(cluster_command, options)
    assert checked.exit_code == 1
    assert checked.output.count("holds no files") == checked.output.count("Cannot write") == 2
    assert alone.gpus >= 2 or "Ray offers 2 GPUs here" in checked.output


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("127.0.0.1:{port}", "No Ray cluster answers at '127.0.0.1:"),
        ("http://127.0.0.1:{port}", "ray job submit"),
        ("127.0.0.1", "HOST:PORT"),
    ],
)
def test_a_wrong_address_is_named(address, cause, free_port, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", address.format(port=free_port))
    with pytest.raises(UserError, match=cause), connect():
        pass


def test_the_token_cannot_be_switched_off(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
    with pytest.raises(UserError, match="RAY_AUTH_MODE is 'disabled'"), connect():
        pass
