"""Requests to S3: an outage is waited out, and a mistake is reported at once."""

import os
import random
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import boto3
from botocore import exceptions
from botocore.config import Config

from cbmtune.cluster.errors import StorageError

T = TypeVar("T")

PATIENCE_SECONDS = 90.0
"""How long an endpoint that has worked before may fail before the run gives up."""
FIRST_CONTACT_SECONDS = 2.0
"""The same for one that has never answered, which is more likely mistyped than down."""

_NO_ANSWER = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.FlexibleChecksumError,
)
_BUSY_STATUSES = {408, 429, 500, 502, 503, 504}
_BUSY_CODES = {"RequestTimeout", "SlowDown", "InternalError"}
_CONFLICT_STATUSES = {409, 412}


class Conflict(StorageError):
    """A conditional request found the object in another state than it expected."""


class Connection:
    """A boto3 client, and whether its endpoint has ever answered."""

    def __init__(self) -> None:
        session = boto3.session.Session()
        # botocore counts attempts, while an outage is measured in seconds: `request` retries.
        config = Config(
            retries={"total_max_attempts": 1},
            connect_timeout=3,
            read_timeout=30,
            max_pool_connections=32,
        )
        self.client = session.client("s3", config=config)
        self.answered = False

    def request(self, uri: str, send: Callable[[Any], T]) -> T:
        """`send(client)`, repeated while the fault may pass. `uri` is named in errors."""
        failing_since = None
        pause = 0.1
        while True:
            try:
                result = send(self.client)
            except exceptions.ClientError as error:
                self.answered = True
                cause = _passing_fault(uri, error)
            except _NO_ANSWER as error:
                cause = f"no answer ({type(error).__name__})"
            else:
                self.answered = True
                return result
            failing_since = failing_since or time.monotonic()
            patience = PATIENCE_SECONDS if self.answered else FIRST_CONTACT_SECONDS
            if time.monotonic() - failing_since > patience:
                raise self._given_up(uri, cause)
            time.sleep(pause * _jitter.uniform(0.5, 1))
            pause = min(2 * pause, 5.0)

    def _given_up(self, uri: str, cause: str) -> StorageError:
        endpoint = self.client.meta.endpoint_url
        if not self.answered:
            return StorageError(
                f"{uri}: {cause} from {endpoint}. Check AWS_ENDPOINT_URL and the network."
            )
        return StorageError(
            f"{uri}: {cause} from {endpoint} for {PATIENCE_SECONDS:.0f} s. "
            "Run the same command again when it is back."
        )


_jitter = random.Random()  # Retries must not draw from the stream that a fit has seeded.
_connections: dict[object, Connection] = {}
_connections_lock = threading.Lock()


def connection() -> Connection:
    """This process's connection for the AWS settings now in its environment."""
    settings = frozenset((key, os.environ.get(key)) for key in os.environ if key.startswith("AWS_"))
    with _connections_lock:
        if (key := (os.getpid(), settings)) not in _connections:
            _connections[key] = Connection()
        return _connections[key]


def request(uri: str, send: Callable[[Any], T]) -> T:
    """`Connection.request`, with faults in the AWS settings reported like all others."""
    try:
        try:
            current = connection()
        except ValueError as error:
            raise StorageError(f"{uri}: {error}. Check AWS_ENDPOINT_URL.") from error
        return current.request(uri, send)
    except exceptions.NoCredentialsError as error:
        raise StorageError(
            f"{uri}: no AWS credentials were found. "
            "Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        ) from error
    except exceptions.BotoCoreError as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise StorageError(f"{uri}: {cause}. Check your AWS settings.") from error


def _passing_fault(uri: str, error: exceptions.ClientError) -> str:
    """Describe an answer that is worth another try, and raise any other."""
    status = error.response["ResponseMetadata"].get("HTTPStatusCode")
    code = error.response.get("Error", {}).get("Code")
    if status in _BUSY_STATUSES or code in _BUSY_CODES:
        return f"HTTP {status}"
    if status in _CONFLICT_STATUSES:
        raise Conflict(f"{uri}: someone else changed it at the same time. Try again.") from error
    if code == "NoSuchBucket":
        raise StorageError(f"{uri}: there is no such bucket. Check its name, or create it.")
    if status == 404:
        raise FileNotFoundError(uri) from error
    if status in (401, 403):
        raise StorageError(
            f"{uri}: access was refused ({code}). Check your AWS keys and their rights."
        ) from error
    raise StorageError(
        f"{uri}: S3 answered HTTP {status} ({code}). Check the URI and your AWS settings."
    ) from error
