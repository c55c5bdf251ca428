"""A head on this machine, with dashboard and token, that stays up for `ray job submit`."""

import os
import socket
from contextlib import ExitStack
from pathlib import Path

from cbmtune.cluster.errors import UserError
from cbmtune.cluster.ray_internals import DEFAULT_CLUSTER_FILE
from cbmtune.cluster.runtime import node, temp_folder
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
    temp = temp_folder.create(private=False)
    with ExitStack() as undo:
        undo.callback(temp_folder.remove, temp, private=False)
        process = node.launch(folder, temp, private=False, dashboard_port=dashboard_port)
        undo.callback(node.end, process.pid)
        head = node.wait_until_ready(process, folder)
        undo.pop_all()
    return head


def down() -> bool:
    """End the head that `up` started, and its jobs. Returns whether one was running."""
    if not (head := running()):
        return False
    node.end(head.pid)
    (_folder() / node.READY).unlink()
    if (default := _default_cluster(head)).exists() and default.read_text() == _advertised(head):
        default.unlink()
    temp_folder.remove(Path(head.temp), private=False)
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
    _default_cluster(head).write_text(_advertised(head))


def _advertised(head: Node) -> str:
    # Ray's commands swap a plain 127.0.0.1 for the machine's outside address, where this head
    # does not listen. They leave this other spelling of it alone.
    return head.address.replace("127.0.0.1", "[::ffff:127.0.0.1]")


def _default_cluster(head: Node) -> Path:
    return Path(head.temp or temp_folder.temp_root(), DEFAULT_CLUSTER_FILE)


def _folder() -> Path:
    return cache_home() / "heads" / socket.gethostname()  # Machines may share a home folder.
