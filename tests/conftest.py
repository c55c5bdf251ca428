"""What all tests share: an environment that keeps them off the network, and real servers."""

import http.client
import json
import os
import shlex
import shutil
import socket
import ssl
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from contextlib import ExitStack, chdir
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import psutil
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
    if endpoint := os.environ.get("CBM_TUNE_TEST_S3"):  # From tests/platforms/with_store.sh.
        os.environ.update(AWS_ENDPOINT_URL=endpoint, AWS_CA_BUNDLE=os.environ["CBM_TUNE_TEST_CA"])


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


@pytest.fixture
def chromium(tool):
    """Playwright's options for launching a Chromium that contacts no host by itself."""
    quiet = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    quiet += ["--disable-background-networking", "--disable-component-update"]
    return {"executable_path": tool("chromium"), "args": quiet}


@pytest.fixture(scope="session")
def s3_server(tool, tmp_path_factory):
    """The endpoint of a real SeaweedFS server that checks keys and has one bucket."""
    if endpoint := os.environ.get("CBM_TUNE_TEST_S3"):
        _create_bucket(lambda: True, lambda: f"see the messages of the server at {endpoint}")
        yield endpoint
        return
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
        _create_bucket(lambda: server.poll() is None, (folder / "log").read_text)
        yield endpoint
    finally:
        server.kill()
        server.wait()


def _create_bucket(is_running, read_log):
    import boto3
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError

    config = Config(retries={"total_max_attempts": 1}, request_checksum_calculation="when_required")
    client = boto3.session.Session().client("s3", config=config)
    deadline = time.monotonic() + 120
    while is_running() and time.monotonic() < deadline:
        try:
            if not client.list_buckets()["Buckets"]:
                client.create_bucket(Bucket=BUCKET)
            client.put_object(Bucket=BUCKET, Key="ready", Body=b"ready")
            return
        except (BotoCoreError, ClientError):
            time.sleep(0.2)
    pytest.fail(f"The S3 server did not start:\n{read_log()[-2000:]}")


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
    from cbmtune.cluster.runtime.head import down, up

    with chdir(ROOT), pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", os.defpath)
        node = up(free_ports(1)[0])
    yield Head(node.address, node.dashboard)
    down()


class Relay(BaseHTTPRequestHandler):
    """Passes a request on to the real S3 server, or meets it with the next planned fault."""

    protocol_version = "HTTP/1.1"

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.faults.pop(0) if self.server.faults else None
        self.close_connection = True
        if fault == "silence" or self.server.down:
            return
        if isinstance(fault, int):
            self.send_error(fault)
            return
        self.server.served.append((self.command, self.path))
        upstream = self.server.connect_upstream()
        upstream.request(self.command, self.path, body, dict(self.headers))
        answer = upstream.getresponse()
        content = answer.read()
        upstream.close()
        if fault == "lost answer":
            return
        self.send_response(answer.status)
        for name, value in answer.getheaders():
            if name.lower() not in ("content-length", "transfer-encoding"):
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(content[: len(content) // 2] if fault == "half answer" else content)

    do_GET = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *_):
        pass


@pytest.fixture
def s3_proxy(s3_server, monkeypatch):
    """Stands before the S3 server for this test. While it is `down`, nothing is answered."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Relay) as proxy:
        scheme, _, address = s3_server.partition("://")
        trusted = ssl.create_default_context(cafile=os.environ.get("AWS_CA_BUNDLE"))
        proxy.connect_upstream = {
            "http": lambda: http.client.HTTPConnection(address),
            "https": lambda: http.client.HTTPSConnection(address, context=trusted),
        }[scheme]
        proxy.faults, proxy.served, proxy.down = [], [], False
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{proxy.server_port}")
        yield proxy
        proxy.shutdown()


@pytest.fixture
def faults(s3_proxy):
    """Each entry added to this list spoils one request to S3."""
    return s3_proxy.faults


@pytest.fixture
def survivors():
    """Waits for processes to end, and gives those that do not."""

    def alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    def wait(processes):
        deadline = time.monotonic() + 60
        while any(map(alive, processes)) and time.monotonic() < deadline:
            time.sleep(0.05)
        return list(filter(alive, processes))

    return wait


# Loaded by every Python process of the cluster. It notes, and stops, any use of another host.
GUARD = """
import os, sys
def note(*words):
    with open(os.environ["GUARD_LOG"], "a") as log:
        print(*words, file=log)
def guard(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    loopback = {"127.0.0.1", "127.0.0.2", "::1", "::ffff:127.0.0.1"}
    if host not in {"localhost", os.uname().nodename, *loopback}:
        note("outside", host, sys.argv[0])
        raise PermissionError(host)
sys.addaudithook(guard)
note("guarding", *sys.orig_argv[1:3])
"""


@pytest.fixture
def guard(tmp_path):
    """A user's environment, with none of the tests' Ray switches, and a log of outside hosts."""
    (tmp_path / "sitecustomize.py").write_text(GUARD)
    log, switches = tmp_path / "log", ("RAY_", "HF_HUB_")
    environment = {key: value for key, value in os.environ.items() if not key.startswith(switches)}
    environment.update(HOME=str(tmp_path), PYTHONPATH=str(tmp_path), GUARD_LOG=str(log))
    return SimpleNamespace(environment=environment, log=log)


@pytest.fixture(scope="session")
def with_disks():
    """Gives the words that run a command with empty disks of its own: {folder: size}."""

    def words(disks):
        mounts = (
            f"mount -t tmpfs -o size={n} tmpfs {shlex.quote(str(at))}" for at, n in disks.items()
        )
        script = " && ".join([*mounts, 'exec "$@"'])
        prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
        if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
            pytest.skip("needs a mount namespace, to give a process a disk of its own")
        return prefix

    return words


NODE = """
import sys
from ray._private.node import Node
from ray._private.parameter import RayParams
address, cpus, gpus = sys.argv[1:]
settings = RayParams(
    gcs_address=address, num_cpus=int(cpus), num_gpus=int(gpus), node_manager_port=0,
    include_log_monitor=False, object_store_memory=100 << 20, dashboard_agent_listen_port=0,
    min_worker_port=0, max_worker_port=0,
)
node = Node(settings)
print("joined", flush=True)
sys.stdin.read()
"""


@pytest.fixture
def add_node(with_disks):
    """Joins a Ray node to the cluster at an address, and gives a function that kills it."""
    from cbmtune.cluster.runtime.node import end

    with ExitStack() as stack:

        def add(address, cpus=1, gpus=0, disks=None, **variables):
            command = [sys.executable, "-c", NODE, address, str(cpus), str(gpus)]
            node = subprocess.Popen(
                [*(with_disks(disks) if disks else ()), *command],
                env=os.environ | variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,
            )
            stack.enter_context(node)
            stack.callback(end, node.pid)
            assert node.stdout.readline() == b"joined\n"
            return lambda: end(node.pid)

        yield add


@pytest.fixture(scope="session")
def cached_encoder(tmp_path_factory):
    """The name of a very small timm model, and a Hugging Face cache with random weights for it."""
    import timm
    from safetensors.torch import save_file

    name, home, commit = "test_resnet.r160_in1k", tmp_path_factory.mktemp("hf"), "0" * 40
    model = home / "hub" / f"models--timm--{name}"
    (model / "snapshots" / commit).mkdir(parents=True)
    (model / "refs").mkdir()
    (model / "refs" / "main").write_text(commit)
    weights = model / "snapshots" / commit / "model.safetensors"
    save_file(timm.create_model(name).state_dict(), weights)
    return SimpleNamespace(name=name, home=str(home), weights=weights)
