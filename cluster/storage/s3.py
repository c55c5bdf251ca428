"""A store under a prefix of an S3 bucket, on AWS or any endpoint that speaks its protocol."""

import builtins
import io
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from boto3.s3.transfer import TransferConfig
from botocore.exceptions import ClientError, ReadTimeoutError, ResponseStreamingError

from cbmtune.cluster.errors import StorageError
from cbmtune.cluster.storage import s3_client
from cbmtune.cluster.storage.folder import replacing
from cbmtune.cluster.storage.store import SCRATCH, Store

T = TypeVar("T")

PART_BYTES = 16 << 20
"""A file larger than this is uploaded in parts of this size."""


class S3Store(Store):
    remote = True

    def __init__(self, bucket: str, prefix: str) -> None:
        self.uri = f"s3://{bucket}/{prefix}".rstrip("/")
        self._bucket = bucket
        self._root = f"{prefix}/" if prefix else ""

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[str]]:
        return _received, (self.uri,)

    def child(self, name: str) -> Store:
        return S3Store(self._bucket, (self._root + name).strip("/"))

    def read(self, name: str) -> bytes:
        return self.read_version(name)[0]

    def read_start(self, name: str, size: int) -> bytes:
        def get(client: Any) -> bytes:
            try:
                answer = client.get_object(**self._address(name), Range=f"bytes=0-{size - 1}")
            except ClientError as error:
                if error.response["ResponseMetadata"].get("HTTPStatusCode") == 416:
                    return b""  # An empty object has no first byte.
                raise
            return bytes(answer["Body"].read())

        return self._request(name, get)

    def read_version(self, name: str) -> tuple[bytes, str]:
        """A file's content, and the ETag with which `write_version` replaces just that version."""

        def get(client: Any) -> tuple[bytes, str]:
            answer = client.get_object(**self._address(name))
            return answer["Body"].read(), answer["ETag"]

        return self._request(name, get)

    def write(self, name: str, data: bytes) -> None:
        if len(data) > PART_BYTES:
            self._write_parts(name, lambda: io.BytesIO(data))
        else:
            self._request(name, lambda client: client.put_object(**self._address(name), Body=data))

    def write_version(self, name: str, data: bytes, replaces: str | None) -> str | None:
        """Write over the version with the ETag `replaces`, or where nothing is.

        Returns the new ETag, or None if the condition failed. `data` must be unique to this call.
        """
        condition = {"IfMatch": replaces} if replaces else {"IfNoneMatch": "*"}
        arguments = {**self._address(name), **condition, "Body": data}
        with suppress(s3_client.PreconditionFailed, FileNotFoundError):
            return self._request(name, lambda client: str(client.put_object(**arguments)["ETag"]))
        with suppress(FileNotFoundError):
            # A write whose answer was lost is sent again, and then fails against its own result.
            found, etag = self.read_version(name)
            if found == data:
                return etag
        return None

    def stamp(self, name: str) -> str | None:
        # The answer to a HEAD has no body, so it cannot tell a missing bucket from a missing file.
        key = self._root + name
        first = self._page(name, MaxKeys=1).get("Contents", [])
        return next((f"{e['Size']} {e.get('ETag')}" for e in first if e["Key"] == key), None)

    def list(self, prefix: str = "") -> builtins.list[str]:
        pages, tokens = [self._page(prefix)], {None}
        while pages[-1].get("IsTruncated"):
            if (token := pages[-1].get("NextContinuationToken")) in tokens:
                raise StorageError(
                    f"{self.uri}: the store does not list past its first pages. "
                    "It must support ListObjectsV2. Upgrade it, or use a folder."
                )
            tokens.add(token)
            pages.append(self._page(prefix, ContinuationToken=token))
        keys = (entry["Key"] for page in pages for entry in page.get("Contents", []))
        files = (key for key in keys if not key.endswith("/") and f"/{SCRATCH}" not in f"/{key}")
        return sorted(key.removeprefix(self._root) for key in files)

    def delete(self, name: str) -> None:
        self._request(name, lambda client: client.delete_object(**self._address(name)))

    def upload(self, name: str, source: Path) -> None:
        if source.stat().st_size > PART_BYTES:
            self._write_parts(name, lambda: source.open("rb"))
        else:
            self.write(name, source.read_bytes())

    def download(self, name: str, target: Path) -> None:
        def get(client: Any) -> None:
            body = client.get_object(**self._address(name))["Body"]
            with replacing(target) as file:
                try:
                    shutil.copyfileobj(body, file, 1 << 20)
                except ReadTimeoutError as error:  # An OSError, which would be blamed on the disk.
                    raise ResponseStreamingError(error=error) from error

        self._request(name, get)

    def _write_parts(self, name: str, open_source: Callable[[], BinaryIO]) -> None:
        """A multipart upload, since a single PUT takes 5 GB at most."""
        config = TransferConfig(PART_BYTES, multipart_chunksize=PART_BYTES)

        def put(client: Any) -> None:
            with open_source() as file:
                client.upload_fileobj(file, **self._address(name), Config=config)

        self._request(name, put, attempts=4)

    def _address(self, name: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._root + name}

    def _page(self, prefix: str, **options: object) -> Any:
        arguments = {"Bucket": self._bucket, "Prefix": self._root + prefix, **options}
        return self._request("", lambda client: client.list_objects_v2(**arguments))

    def _request(self, name: str, send: Callable[[Any], T], attempts: int = 1) -> T:
        return s3_client.connection().request(f"{self.uri}/{name}".rstrip("/"), send, attempts)


def _received(uri: str) -> S3Store:
    """Unpickle a store on a worker. The driver has reached it, so no answer means an outage."""
    s3_client.connection().answered = True
    bucket, _, prefix = uri.removeprefix("s3://").partition("/")
    return S3Store(bucket, prefix)
