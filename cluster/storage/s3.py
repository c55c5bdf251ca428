"""A store under a prefix of an S3 bucket, on AWS or any endpoint that speaks its protocol."""

import builtins
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from cbmtune.cluster.storage import s3_client
from cbmtune.cluster.storage.folder import replacing
from cbmtune.cluster.storage.store import SCRATCH, Store

T = TypeVar("T")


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

    def read_version(self, name: str) -> tuple[bytes, str]:
        """A file's content, and the tag that `write_version` takes to replace exactly that."""

        def get(client: Any) -> tuple[bytes, str]:
            answer = client.get_object(**self._address(name))
            return answer["Body"].read(), answer["ETag"]

        return self._request(name, get)

    def write(self, name: str, data: bytes) -> None:
        self._request(name, lambda client: client.put_object(**self._address(name), Body=data))

    def write_version(self, name: str, data: bytes, replaces: str | None) -> str:
        """Write over the version `replaces`, or where nothing is. Raises Conflict otherwise."""
        condition = {"IfMatch": replaces} if replaces else {"IfNoneMatch": "*"}
        arguments = {**self._address(name), **condition, "Body": data}
        return self._request(name, lambda client: str(client.put_object(**arguments)["ETag"]))

    def exists(self, name: str) -> bool:
        # The answer to a HEAD has no body, so it cannot tell a missing bucket from a missing file.
        key = self._root + name
        first = self._page(name, MaxKeys=1).get("Contents", [])
        return any(entry["Key"] == key for entry in first)

    def list(self, prefix: str = "") -> builtins.list[str]:
        pages = [self._page(prefix)]
        while pages[-1].get("IsTruncated"):
            pages.append(self._page(prefix, ContinuationToken=pages[-1]["NextContinuationToken"]))
        keys = (entry["Key"] for page in pages for entry in page.get("Contents", []))
        files = (key for key in keys if not key.endswith("/") and f"/{SCRATCH}" not in f"/{key}")
        return sorted(key.removeprefix(self._root) for key in files)

    def delete(self, name: str) -> None:
        self._request(name, lambda client: client.delete_object(**self._address(name)))

    def upload(self, name: str, source: Path) -> None:
        def put(client: Any) -> None:
            with source.open("rb") as file:
                client.upload_fileobj(file, **self._address(name))

        self._request(name, put)

    def download(self, name: str, target: Path) -> None:
        def get(client: Any) -> None:
            body = client.get_object(**self._address(name))["Body"]
            with replacing(target) as file:
                shutil.copyfileobj(body, file, 1 << 20)

        self._request(name, get)

    def _address(self, name: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._root + name}

    def _page(self, prefix: str, **options: object) -> Any:
        arguments = {"Bucket": self._bucket, "Prefix": self._root + prefix, **options}
        return self._request("", lambda client: client.list_objects_v2(**arguments))

    def _request(self, name: str, send: Callable[[Any], T]) -> T:
        return s3_client.request(f"{self.uri}/{name}".rstrip("/"), send)


def _received(uri: str) -> S3Store:
    """Unpickle a store on a worker. The driver has reached it, so no answer means an outage."""
    s3_client.connection().answered = True
    bucket, _, prefix = uri.removeprefix("s3://").partition("/")
    return S3Store(bucket, prefix)
