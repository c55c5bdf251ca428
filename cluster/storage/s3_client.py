"""Requests to S3: an outage is waited out, and a mistake is reported at once."""

import logging
import os
import random
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import urlsplit

import boto3
from botocore import exceptions
from botocore.config import Config
from botocore.utils import conditionally_calculate_md5, get_environ_proxies
from urllib3.exceptions import HTTPError

from cbmtune.cluster.errors import StorageError
from cbmtune.cluster.proxies import LOOPBACK

T = TypeVar("T")

OUTAGE_SECONDS = 90.0
"""How long an endpoint that has worked before may fail before the run gives up."""
FIRST_CONTACT_SECONDS = 2.0
"""The same for one that has never answered, which is more likely mistyped than down."""
_QUIET_SECONDS = 5.0
"""How long an endpoint may fail before the user is told of the retries."""

_NO_ANSWER = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.FlexibleChecksumError,
    HTTPError,  # botocore passes on urllib3's own errors when TLS breaks in mid-download.
)
_NO_CREDENTIALS = (
    exceptions.NoCredentialsError,
    exceptions.CredentialRetrievalError,
    exceptions.MetadataRetrievalError,
)
# A 409 means that two conditional writes crossed, and says nothing of who won.
_BUSY_STATUSES = {408, 409, 429, 500, 502, 503, 504}
# NoSuchUpload follows when the answer to an upload's last request is lost.
_BUSY_CODES = {"RequestTimeout", "SlowDown", "InternalError", "BadDigest", "NoSuchUpload"}
_RUN_AGAIN = "Run the same command again when it is back."

_log = logging.getLogger(__name__)
_jitter = random.Random()  # Retries must not draw from the stream that a fit has seeded.


class PreconditionFailed(StorageError):
    """A conditional write found the object in another state than it expected."""


class NotImplementedByStore(StorageError):
    """The store does not know a request, or one of its headers."""


class Connection:
    """The boto3 clients for one set of AWS settings, and whether their endpoint has answered."""

    def __init__(self) -> None:
        self.answered = False
        self._clients: dict[int, Any] = {}
        self._warned = float("-inf")
        self._lock = threading.Lock()

    def request(self, uri: str, send: Callable[[Any], T], attempts: int = 1) -> T:
        """Call `send(client)`, and repeat it while the fault may pass. `uri` is named in errors.

        botocore counts attempts, while an outage is measured in seconds. So it retries only if
        `attempts` says so: for a `send` of many requests, which one fault should not undo.
        """
        failing_since, pause = None, 0.1
        while True:
            client = None
            try:
                result = send(client := self._client(uri, attempts))
            except exceptions.ClientError as error:
                self.answered = True
                cause, advice = self._error_answer(uri, error, client)
            except _NO_CREDENTIALS as error:
                self._clients = {}  # A client looks for credentials only when it is made.
                cause = f"no AWS credentials were found ({_one_line(error)})"
                advice = "Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            except _NO_ANSWER as error:
                cause, advice = self._no_answer(uri, error, client)
            except exceptions.BotoCoreError as error:
                raise StorageError(
                    f"{uri}: {_one_line(error)}. Check your AWS settings."
                ) from error
            else:
                self.answered = True
                return result
            now = time.monotonic()
            failing_since = failing_since or now
            if not self.answered and now - failing_since > FIRST_CONTACT_SECONDS:
                raise StorageError(f"{uri}: {cause}. {advice}")
            if now - failing_since > OUTAGE_SECONDS:
                raise StorageError(f"{uri}: {cause} for {OUTAGE_SECONDS:.0f} s. {advice}")
            if now - failing_since > _QUIET_SECONDS and now - self._warned > OUTAGE_SECONDS:
                self._warned = now
                _log.warning("%s: %s. Retrying for up to %.0f s.", uri, cause, OUTAGE_SECONDS)
            time.sleep(pause * _jitter.uniform(0.5, 1))
            pause = min(2 * pause, 5.0)

    def _client(self, uri: str, attempts: int) -> Any:
        with self._lock:
            clients = self._clients
            if attempts not in clients:
                try:
                    clients[attempts] = _new_client(attempts)
                except ValueError as error:
                    raise StorageError(f"{uri}: {error}. Check AWS_ENDPOINT_URL.") from error
            return clients[attempts]

    def _no_answer(self, uri: str, error: Exception, client: Any) -> tuple[str, str]:
        """The cause and the advice for a request with no answer. Raises if retries cannot help."""
        is_tls = isinstance(error, exceptions.SSLError)
        detail = _one_line(error.__context__) if is_tls else type(error).__name__
        if is_tls and ("CERTIFICATE" in detail or "[Errno 2]" in detail):
            raise StorageError(
                f"{uri}: the certificate of {_route(client)} could not be verified ({detail}). "
                "Set AWS_CA_BUNDLE to the PEM file of the authority that signed it, on every node."
            ) from error
        advice = _RUN_AGAIN if self.answered else "Check AWS_ENDPOINT_URL and the network."
        return f"no answer ({detail}) from {_route(client)}", advice

    def _error_answer(
        self, uri: str, error: exceptions.ClientError, client: Any
    ) -> tuple[str, str]:
        """The cause and the advice for an error that may pass. Raises any other."""
        status = error.response["ResponseMetadata"].get("HTTPStatusCode")
        code, message = (error.response.get("Error", {}).get(key) for key in ("Code", "Message"))
        said = ": ".join(filter(None, [code, message and _one_line(message)]))
        if status in _BUSY_STATUSES or code in _BUSY_CODES:
            return f"HTTP {status} from {_route(client)}", _RUN_AGAIN
        if code == "ExpiredToken":
            self._clients = {}  # The credentials file may have been renewed since.
            return (
                "the AWS credentials were refused as expired",
                "Renew them, and run the command again.",
            )
        if status == 412:
            raise PreconditionFailed(f"{uri}: someone else changed it. Try again.") from error
        if code == "NoSuchBucket":
            raise StorageError(f"{uri}: there is no such bucket. Check its name, or create it.")
        if code == "NoSuchKey":
            raise FileNotFoundError(uri) from error
        if status in (401, 403):
            raise StorageError(
                f"{uri}: access was refused ({said}) by {_route(client)}. "
                "Check your AWS keys and their rights."
            ) from error
        raise (NotImplementedByStore if status == 501 else StorageError)(
            f"{uri}: HTTP {status} ({said}) from {_route(client)}. "
            "Check the URI and your AWS settings."
        ) from error


def _new_client(attempts: int) -> Any:
    session = boto3.session.Session()
    config = Config(
        retries={"mode": "standard", "total_max_attempts": attempts},
        connect_timeout=3,
        read_timeout=30,
        max_pool_connections=32,
        # By default, botocore sends checksums in `aws-chunked` trailers, which many stores refuse.
        # Every store checks a Content-MD5 header, so uploads get that instead.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    client = session.client("s3", config=config)
    if urlsplit(client.meta.endpoint_url).hostname in LOOPBACK:
        client = session.client("s3", config=config.merge(Config(proxies={})))
    for operation in ("PutObject", "UploadPart"):
        client.meta.events.register(f"before-call.s3.{operation}", conditionally_calculate_md5)
    return client


def _route(client: Any) -> str:
    """The endpoint, for messages. A proxy is named by its variable: its URL may hold a password."""
    if client is None:
        return "the source of your AWS credentials"
    endpoint = str(client.meta.endpoint_url)
    scheme = urlsplit(endpoint).scheme
    if client.meta.config.proxies is None and scheme in get_environ_proxies(endpoint):
        return f"{endpoint} (through {scheme}_proxy, as no_proxy does not list it)"
    return endpoint


def _one_line(text: object) -> str:
    return " ".join(str(text).split()).rstrip(".")


_connections: dict[object, Connection] = {}


def connection() -> Connection:
    """This process's connection for the AWS settings now in its environment."""
    settings = frozenset((key, os.environ.get(key)) for key in os.environ if key.startswith("AWS_"))
    return _connections.setdefault((os.getpid(), settings), Connection())
