"""Try every node of a cluster for what a sweep needs: matching versions, GPUs and storage."""

import os
import platform
import socket
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import metadata

from cbmtune.cluster import head
from cbmtune.cluster.connect import connect
from cbmtune.cluster.errors import UserError
from cbmtune.cluster.folder import FolderStore
from cbmtune.cluster.paths import cache_home
from cbmtune.cluster.storage import Store, open_store
from cbmtune.cluster.store import SCRATCH
from cbmtune.cluster.visibility import living_nodes, on_nodes, require_visible

PACKAGES = ("ray", "torch", "torchvision", "timm", "numpy", "pyarrow")
MISSING = "missing"


@dataclass(frozen=True)
class NodeReport:
    """What one node has. It is fit for a sweep when `problems` is empty."""

    host: str
    cpus: int
    gpus: tuple[str, ...]
    versions: dict[str, str]
    problems: tuple[str, ...]


def check(
    data: str | None = None, out: str | None = None, address: str | None = None
) -> list[NodeReport]:
    """A report per node of the cluster at `address`, of the running head, or of this machine."""
    uris = {what: open_store(uri).uri for what, uri in (("data", data), ("out", out)) if uri}
    local = head.running()
    with connect(address or os.environ.get("RAY_ADDRESS") or (local.address if local else None)):
        for what, uri in uris.items():
            require_visible(uri, what)
        nodes = living_nodes()
        reports = on_nodes(nodes, _examine, _versions(), uris.get("data"), uris.get("out"))
    return [
        _with_declared(report, node["Resources"])
        for report, node in zip(reports, nodes, strict=True)
    ]


def _with_declared(report: NodeReport, declared: dict[str, float]) -> NodeReport:
    problems = report.problems
    if (gpus := int(declared.get("GPU", 0))) > len(report.gpus):
        problems += (
            f"Ray offers {gpus} GPUs here, but torch can use {len(report.gpus)}. "
            "Check the NVIDIA driver and the CUDA build of torch.",
        )
    return replace(report, cpus=int(declared.get("CPU", 0)), problems=problems)


def _examine(expected: dict[str, str], data: str | None, out: str | None) -> NodeReport:
    versions = _versions()
    problems = [
        f"{name} is {version} here and {expected[name]} on the driver. Install the same on both."
        for name, version in versions.items()
        if version == MISSING or version.partition("+")[0] != expected[name].partition("+")[0]
    ]
    problems += _attempt(_write, FolderStore(cache_home()))
    problems += _attempt(_read, open_store(data)) if data else []
    problems += _attempt(_write, open_store(out)) if out else []
    gpus = () if versions["torch"] == MISSING else _gpus()
    return NodeReport(socket.gethostname(), 0, gpus, versions, tuple(problems))


def _versions() -> dict[str, str]:
    versions = {"python": ".".join(platform.python_version_tuple()[:2])}
    for name in PACKAGES:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            versions[name] = MISSING
    return versions


def _gpus() -> tuple[str, ...]:
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return tuple(torch.cuda.get_device_name(index) for index in range(count))


def _attempt(action: Callable[[Store], None], store: Store) -> list[str]:
    try:
        action(store)
    except UserError as error:
        return [str(error)]
    return []


def _read(store: Store) -> None:
    if not (names := store.list()):
        raise UserError(f"data is {store.uri}, which holds no files. Check the location.")
    store.read(min(names, key=lambda name: not name.endswith(".json")))  # A small one, if any.


def _write(store: Store) -> None:
    name = f"{SCRATCH}{uuid.uuid4().hex}"
    store.write(name, b"")
    store.delete(name)
