"""Check that every node has what a sweep needs: package versions, GPUs and storage."""

import os
import platform
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import metadata

from cbmtune.cluster.errors import UserError
from cbmtune.cluster.runtime import head
from cbmtune.cluster.runtime.connect import connect
from cbmtune.cluster.runtime.nodes import living_nodes, on_nodes
from cbmtune.cluster.runtime.visibility import require_visible
from cbmtune.cluster.storage.paths import cache_home
from cbmtune.cluster.storage.uris import open_store

PACKAGES = ("ray", "torch", "torchvision", "timm", "numpy", "pyarrow")
MISSING = "missing"

Probe = Callable[[], None]
"""A check that runs on each node, and raises a UserError if it fails there."""


@dataclass(frozen=True)
class NodeReport:
    """What one node has. The node can run a sweep when `problems` is empty."""

    host: str
    cpus: int
    gpus: tuple[str, ...]
    versions: dict[str, str]
    problems: tuple[str, ...]


def check(
    data: str | None = None,
    out: str | None = None,
    address: str | None = None,
    probes: Sequence[Probe] = (),
) -> list[NodeReport]:
    """A report per node of the cluster at `address`, of the running head, or of this machine."""
    uris = {what: open_store(uri).uri for what, uri in (("data", data), ("out", out)) if uri}
    local = head.running()
    with connect(address or os.environ.get("RAY_ADDRESS") or (local.address if local else None)):
        for what, uri in uris.items():
            require_visible(uri, what)
        nodes = living_nodes()
        own = [partial(_read if what == "data" else _write, uri) for what, uri in uris.items()]
        reports = on_nodes(nodes, _examine, _versions(), [*own, *probes])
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


def _examine(expected: dict[str, str], probes: Sequence[Probe]) -> NodeReport:
    versions = _versions()
    problems = [
        f"{name} is {version} here and {expected[name]} on the driver. Install the same on both."
        for name, version in versions.items()
        if version == MISSING or version.partition("+")[0] != expected[name].partition("+")[0]
    ]
    cache: Probe = partial(_write, str(cache_home()))
    for probe in (cache, *probes):
        try:
            probe()
        except UserError as error:
            problems.append(str(error))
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


def _read(uri: str) -> None:
    store = open_store(uri)
    if not (names := store.list()):
        raise UserError(f"data is {store.uri}, which holds no files. Check the location.")
    store.read(min(names, key=lambda name: not name.endswith(".json")))  # A small one, if any.


def _write(uri: str) -> None:
    open_store(uri).require_writable()
