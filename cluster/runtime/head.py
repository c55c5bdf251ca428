"""A head on this machine, with dashboard and token, that stays up for `ray job submit`."""

import os
import socket
import sys
import tempfile
from pathlib import Path

from cbmtune.cluster.errors import UserError
from cbmtune.cluster.ray_internals import DEFAULT_CLUSTER_FILE
from cbmtune.cluster.runtime import node
from cbmtune.cluster.runtime.node import Node
from cbmtune.cluster.storage.folder import disk_errors
from cbmtune.cluster.storage.paths import cache_home

DASHBOARD_PORT = 8265


def up(dashboard_port: int = DASHBOARD_PORT) -> Node:
    """Start the head in the current folder, where jobs without `--working-dir` will run."""
    if head := running():
        raise UserError(
            f"A head is already up, at {head.dashboard}. Use it, or run `cbm-tune cluster down`."
        )
    try:
        socket.create_server(("127.0.0.1", dashboard_port)).close()
    except OSError as error:
        raise UserError(
            f"The dashboard cannot use port {dashboard_port}: {os.strerror(error.errno or 0)}. "
            "Choose another with --port."
        ) from error
    with disk_errors("write", folder := _folder()):
        folder.mkdir(parents=True, exist_ok=True)
    process = node.launch(folder, private=False, dashboard_port=dashboard_port)
    try:
        return node.wait_until_ready(process, folder)
    except BaseException:
        node.end(process.pid)
        raise


def down() -> bool:
    """End the head that `up` started, and its jobs. Returns whether one was running."""
    if not (head := running()):
        return False
    node.end(head.pid)
    (_folder() / node.READY).unlink()
    if _default_cluster().exists() and _default_cluster().read_text() == _advertised(head):
        _default_cluster().unlink()
    return True


def running() -> Node | None:
    """The head that `up` started on this machine, if it is still there."""
    try:
        head = Node.of(_folder())
    except FileNotFoundError:
        return None
    return head if head.is_running() else None


def advertise(head: Node) -> None:
    """Make this head the one that Ray's commands use when they are given no address."""
    _default_cluster().write_text(_advertised(head))


def _advertised(head: Node) -> str:
    # Ray's commands swap a plain 127.0.0.1 for the machine's outside address, where this head
    # does not listen. They leave this other spelling of it alone.
    return head.address.replace("127.0.0.1", "[::ffff:127.0.0.1]")


def _default_cluster() -> Path:
    system = tempfile.gettempdir() if sys.platform == "linux" else "/tmp"
    return Path(os.environ.get("RAY_TMPDIR", system), DEFAULT_CLUSTER_FILE)


def _folder() -> Path:
    return cache_home() / "heads" / socket.gethostname()  # Machines may share a home folder.
