"""A small S3 server over HTTPS, which a test gives the habits of one real store or another."""

import hashlib
import ssl
import threading
import time
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import pytest
import trustme

from cbmtune.cluster.storage import s3_client


@pytest.fixture
def clock(monkeypatch):
    """Pauses between tries move this clock on, instead of taking time."""
    clock = SimpleNamespace(now=time.monotonic(), pauses=[])
    clock.sleep = clock.pauses.append
    clock.monotonic = lambda: clock.now + sum(clock.pauses)
    monkeypatch.setattr(s3_client, "time", clock)
    return clock


class QuirkyStore(ThreadingHTTPServer):
    """It always refuses `aws-chunked` bodies, and any body without the right Content-MD5."""

    daemon_threads = True
    quotes = "optional"
    """Around the ETag in If-Match: optional, required or refused."""
    ignored = ()
    """The conditional headers that it overlooks."""
    largest_put = 1 << 30

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.objects, self.parts, self.requests = {}, {}, []
        self.intercept = lambda handler: False
        """Called first with each request. Returns whether it has dealt with it."""

    def handle_error(self, *_):
        pass  # Clients hang up on purpose.


def etag(content):
    return f'"{hashlib.md5(content).hexdigest()}"'


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
        return True

    def refuse(self, status, code):
        return self.answer(status, f"<Error><Code>{code}</Code></Error>".encode())

    def handle_request(self):
        url = urlsplit(self.path)
        self.key, self.query = url.path, dict(parse_qsl(url.query, keep_blank_values=True))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path))
        if not self.server.intercept(self):
            getattr(self, self.command.lower())(self.server)

    do_GET = do_PUT = do_POST = do_DELETE = handle_request

    def get(self, server):
        if (content := server.objects.get(self.key)) is None:
            return self.refuse(404, "NoSuchKey")
        return self.answer(200, content, ETag=etag(content))

    def put(self, server):
        if "aws-chunked" in self.headers.get("Content-Encoding", ""):
            self.close_connection = True
            return self.refuse(400, "XAmzContentSHA256Mismatch")
        if self.headers["Content-MD5"] != b64encode(hashlib.md5(self.body).digest()).decode():
            return self.refuse(400, "BadDigest")
        if len(self.body) > server.largest_put:
            return self.refuse(400, "EntityTooLarge")
        if not self.conditions_hold(server, server.objects.get(self.key)):
            return self.refuse(412, "PreconditionFailed")
        if "partNumber" in self.query:
            server.parts[int(self.query["partNumber"])] = self.body
        else:
            server.objects[self.key] = self.body
        return self.answer(200, ETag=etag(self.body))

    def conditions_hold(self, server, present):
        sent = {name: value for name, value in self.headers.items() if name not in server.ignored}
        if "If-Match" not in sent:
            return "If-None-Match" not in sent or present is None
        quoted = etag(present or b"")
        accepted = {"required": [quoted], "refused": [quoted.strip('"')]}
        return sent["If-Match"] in accepted.get(server.quotes, [quoted, quoted.strip('"')])

    def post(self, server):
        if "uploadId" in self.query:
            server.objects[self.key] = b"".join(part for _, part in sorted(server.parts.items()))
        return self.answer(200, b"<Result><UploadId>1</UploadId></Result>")

    def delete(self, server):
        server.objects.pop(self.key, None)
        return self.answer(204)

    def log_message(self, *_):
        pass


@pytest.fixture
def quirky(monkeypatch, tmp_path_factory):
    """The endpoint for this test. AWS_CA_BUNDLE names the private CA that signed it."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(bundle := tmp_path_factory.mktemp("ca") / "ca.pem")
    with QuirkyStore() as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("AWS_CA_BUNDLE", str(bundle))
        yield server
        server.shutdown()
