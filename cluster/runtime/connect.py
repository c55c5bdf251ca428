"""Join the Ray cluster that this process belongs to, or start a private one."""

import logging
import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cbmtune.cluster import ray_internals
from cbmtune.cluster.errors import UserError
from cbmtune.cluster.proxies import no_proxy
from cbmtune.cluster.runtime import node, temp_folder
from cbmtune.cluster.runtime.nodes import is_managed, living_nodes

_private_addresses: set[str] = set()


@dataclass(frozen=True)
class Cluster:
    """The live nodes' resources. A private cluster ends with the `connect` that started it."""

    cpus: int
    gpus: int
    nodes: int
    private: bool
    autoscales: bool = False
    each: tuple[tuple[int, int], ...] = ()
    """Every node's CPUs and GPUs, where they are known."""

    @property
    def sizes(self) -> tuple[tuple[int, int], ...]:
        return self.each or ((self.cpus // self.nodes, self.gpus // self.nodes),) * self.nodes


def resources() -> Cluster:
    """The connected cluster's resources at this moment, since nodes come and go."""
    import ray

    if not (living := living_nodes()):
        raise UserError("The Ray cluster has lost its last node. Run the same command again.")
    cpus, gpus = ([int(n["Resources"].get(kind, 0)) for n in living] for kind in ("CPU", "GPU"))
    return Cluster(
        cpus=sum(cpus),
        gpus=sum(gpus),
        nodes=len(living),
        private=ray.get_runtime_context().gcs_address in _private_addresses,
        autoscales=any(map(is_managed, living)),
        each=tuple(zip(cpus, gpus, strict=True)),
    )


@contextmanager
def connect(
    address: str | None = None, meanwhile: Callable[[], object] = lambda: None
) -> Iterator[Cluster]:
    """Connect to Ray, with workers that import the same `cbmtune` as this process.

    A connection that already exists is used and left open. Otherwise this joins `address` or
    RAY_ADDRESS, which a submitted job has, and without either it starts a private cluster.
    `meanwhile` is called while a private cluster starts. The context may be left in another thread.
    """
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    with ExitStack() as stack:
        if not _is_connected():
            for name in (*ray_internals.DRIVER_VARIABLES, *no_proxy()):
                stack.callback(_restore_variable, name, os.environ.get(name))
            os.environ.update(no_proxy())  # The driver, too, sends metrics to its node.
            stack.enter_context(_private(meanwhile) if address == "local" else _joined(address))
        yield resources()


def _is_connected() -> bool:
    if "ray" not in sys.modules:  # Spares the import until a private node is under way.
        return False
    import ray

    return bool(ray.is_initialized())


@contextmanager
def _private(meanwhile: Callable[[], object]) -> Iterator[None]:
    with ExitStack() as stack:
        folder = temp_folder.create(private=True)
        stack.callback(temp_folder.remove, folder, private=True)
        process = stack.enter_context(node.launch(folder, folder, private=True))
        stack.callback(node.end, process.pid)
        import ray  # noqa: F401 (takes a while, so do it while the node starts)

        meanwhile()
        address = node.wait_until_ready(process, folder).address
        _private_addresses.add(address)
        stack.callback(_private_addresses.discard, address)
        stack.enter_context(_driver(address, log_to_driver=False))
        yield


@contextmanager
def _joined(address: str) -> Iterator[None]:
    from ray.exceptions import AuthenticationError

    _require_listening(address)
    with ExitStack() as stack:
        try:
            stack.enter_context(_driver(address, runtime_env=_own_code()))
        except AuthenticationError as error:
            raise UserError(
                f"The Ray cluster at {address} wants its token. "
                "Put it in ~/.ray/auth_token or RAY_AUTH_TOKEN."
            ) from error
        except ConnectionError as error:
            raise UserError(
                f"This machine is not a node of a Ray cluster at '{address}'. "
                "Check the address, or run the command through `ray job submit`."
            ) from error
        yield


@contextmanager
def _driver(address: str, **options: Any) -> Iterator[None]:
    import ray

    with ray_internals.driver_settings(loopback=address.startswith(("127.0.0.1:", "localhost:"))):
        try:
            ray.init(address, logging_level=logging.ERROR, **options)
            yield
        finally:
            ray.shutdown()


def _restore_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _own_code() -> dict[str, list[str]] | None:
    """A runtime environment that sends this `cbmtune` to the workers, unless the job does."""
    uploaded = ray_internals.is_uploaded(node.PACKAGE) and Path.cwd() == node.PACKAGE.parent
    if uploaded or "py_modules" in ray_internals.job_runtime_env():
        return None
    return {"py_modules": [str(node.PACKAGE)]}


def _require_listening(address: str) -> None:
    """Refuse an address where nothing listens, which Ray itself would try for minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if "://" in address or not port.isdecimal():
        raise UserError(
            f"The Ray address is '{address}'. Give the head's HOST:PORT, unset RAY_ADDRESS to "
            "use this machine alone, or run the command through `ray job submit`."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except (OSError, OverflowError) as error:
        raise UserError(
            f"No Ray cluster answers at '{address}'. "
            "Check the address, or unset RAY_ADDRESS to use this machine alone."
        ) from error
