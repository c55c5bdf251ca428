"""What all tests share: an environment that keeps them off the network, and real servers."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack, chdir
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BUCKET = "tests"
KEYS = {"accessKey": "test-access-key", "secretKey": "test-secret-key"}


def pytest_configure(config):
    """Set the environment before any test module can import Ray or boto3."""
    config.addinivalue_line("markers", "gpu: needs a CUDA device, and is skipped without one")
    home = Path(tempfile.mkdtemp(prefix="cbt-", dir="/tmp"))  # Short, for Ray's socket paths.
    config.add_cleanup(lambda: shutil.rmtree(home, ignore_errors=True))
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("HF_HOME", str(user_cache / "huggingface"))
    for name in list(os.environ):
        if name.startswith(("AWS_", "RAY_")) or name == "XDG_CACHE_HOME":
            del os.environ[name]
    os.environ.update(
        HOME=str(home),
        CBM_TUNE_CACHE=str(home / "cache"),
        RAY_TMPDIR=str(home),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="disabled://",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
        HF_HUB_DISABLE_TELEMETRY="1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_ACCESS_KEY_ID=KEYS["accessKey"],
        AWS_SECRET_ACCESS_KEY=KEYS["secretKey"],
        # Chosen now, so that no test can reach AWS; the `s3_server` fixture answers there.
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{free_ports(1)[0]}",
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


@pytest.fixture(scope="session")
def tool():
    """Finds a program that `make tools` installs. Without it a test skips, but fails in CI."""

    def find(name):
        folders = [f"{sys.prefix}/tools/bin", f"{sys.prefix}/bin", os.environ["PATH"]]
        if not (path := shutil.which(name, path=os.pathsep.join(folders))):
            reason = f"`{name}` is not on PATH: `make tools` installs it from conda-forge"
            (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
        return path

    return find


@pytest.fixture(scope="session")
def s3_server(tool, tmp_path_factory):
    """The endpoint of a real SeaweedFS server that checks keys and has one bucket."""
    weed = tool("weed")
    folder = tmp_path_factory.mktemp("s3")
    identity = {"name": "tests", "credentials": [KEYS], "actions": ["Admin", "Read", "Write"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    endpoint = os.environ["AWS_ENDPOINT_URL"]
    ports = [
        f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")
    ]
    ports.append("s3.port.grpc")
    command = [
        *(weed, "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
        *(f"-dir={folder}", f"-s3.config={folder / 's3.json'}", "-volume.max=100"),
        *("-master.volumeSizeLimitMB=1024", "-volume.minFreeSpace=0", "-s3.port.iceberg=0"),
        f"-s3.port={endpoint.rpartition(':')[2]}",
        *(f"-{name}={port}" for name, port in zip(ports, free_ports(len(ports)), strict=True)),
    ]
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)
    try:
        _create_bucket(server, folder / "log")
        yield endpoint
    finally:
        server.kill()
        server.wait()


def _create_bucket(server, log):
    import boto3
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError

    client = boto3.session.Session().client("s3", config=Config(retries={"total_max_attempts": 1}))
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        try:
            if not client.list_buckets()["Buckets"]:
                client.create_bucket(Bucket=BUCKET)
            client.put_object(Bucket=BUCKET, Key="ready", Body=b"ready")
            return
        except (BotoCoreError, ClientError):
            time.sleep(0.2)
    pytest.fail(f"SeaweedFS did not start:\n{log.read_text()[-2000:]}")


@pytest.fixture
def s3_uri(s3_server):
    """An empty prefix on the real S3 server, which subprocesses reach too."""
    return f"s3://{BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data sets, which are not part of the project."""
    if not (folder := os.environ.get("CBM_TUNE_DATA")):
        pytest.skip("CBM_TUNE_DATA does not name a folder of real data sets")
    return Path(folder).resolve()


@pytest.fixture
def free_port():
    return free_ports(1)[0]


@dataclass(frozen=True)
class Head:
    address: str
    dashboard: str

    def submit(self, *arguments, **variables):
        """Run `ray job submit *arguments` in the checkout, to the job's end."""
        return subprocess.run(
            [Path(sys.executable).with_name("ray"), "job", "submit", *map(str, arguments)],
            cwd=ROOT,
            env={**os.environ, **variables},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=600,
        )


@pytest.fixture(scope="module")
def head():
    """What `cbm-tune cluster up` starts in the checkout, with no environment activated."""
    from cbmtune.cluster.head import down, up

    with chdir(ROOT), pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", os.defpath)
        node = up(free_ports(1)[0])
    yield Head(node.address, node.dashboard)
    down()
