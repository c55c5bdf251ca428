import http.client
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from cbmtune.cluster.storage import open_store


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path):
    return open_store(
        request.getfixturevalue("s3_uri") if request.param == "s3" else tmp_path / "a"
    )


class Relay(BaseHTTPRequestHandler):
    """Passes a request on to the real S3 server, or meets it with the next planned fault."""

    protocol_version = "HTTP/1.1"

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.faults.pop(0) if self.server.faults else None
        self.close_connection = True
        if fault == "silence":
            return
        if isinstance(fault, int):
            self.send_error(fault)
            return
        upstream = http.client.HTTPConnection(self.server.upstream)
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
def faults(s3_server, monkeypatch):
    """Puts a proxy before the S3 server. Each entry added to this list spoils one request."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Relay) as proxy:
        proxy.upstream = s3_server.removeprefix("http://")
        proxy.faults = []
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{proxy.server_port}")
        yield proxy.faults
        proxy.shutdown()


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
