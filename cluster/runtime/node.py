"""Start and end a Ray node that contacts no outside host, and by default listens on loopback.

The node belongs to a process of its own (`node_process`). So the caller's environment is never
changed, any thread may start one, and the caller can import torch while Ray comes up.
"""

import json
import os
import secrets
import site
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from cbmtune.cluster.errors import UserError
from cbmtune.cluster.processes import is_running
from cbmtune.cluster.proxies import no_proxy
from cbmtune.cluster.storage.folder import disk_errors
from cbmtune.cluster.storage.paths import cache_home

PACKAGE = Path(__file__).absolute().parents[2]
"""The `cbmtune` folder that this process imported. Unresolved, since a checkout's holds links."""

NO_OUTSIDE_TRAFFIC = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://",
    # Despite its name, this makes every port bind loopback, on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
READY = "ready.json"
# Workers run in other folders, where a relative path in one of these would lead nowhere.
_PATH_VARIABLES = ("AWS_CA_BUNDLE", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE")


@dataclass(frozen=True)
class Node:
    """A running node. `started` distinguishes its process from a later one with the same id."""

    address: str
    dashboard: str | None
    pid: int
    started: float
    temp: str = ""
    """The name under which Ray knows its temporary folder."""

    @classmethod
    def of(cls, folder: Path) -> "Node":
        """The node that was last started with this folder."""
        return cls(**json.loads((folder / READY).read_text()))

    def is_running(self) -> bool:
        return is_running(self.pid, self.started)


def launch(
    folder: Path, temp: Path, *, private: bool, **options: object
) -> subprocess.Popen[bytes]:
    """Begin starting a node. A private one ends with this process, however that ends.

    `folder` takes the node's log and its record, and `temp` Ray's own files. `options` are Ray's.
    """
    (folder / READY).unlink(missing_ok=True)
    with (folder / "node.log").open("wb") as log:
        return subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                "cbmtune.cluster.runtime.node_process",
                str(folder),
                "private" if private else "head",
                json.dumps(options),
            ],
            stdin=subprocess.PIPE if private else subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=environment() | {"RAY_TMPDIR": str(temp)},
            start_new_session=True,
        )


def wait_until_ready(process: subprocess.Popen[bytes], folder: Path) -> Node:
    """Wait until drivers can connect to the node, and return it."""
    while not (folder / READY).exists():
        if process.poll() is not None:
            log = (folder / "node.log").read_text(errors="replace").strip()
            raise UserError(
                f"Ray did not start: {log.splitlines()[-1] if log else 'no cause given'}"
            )
        time.sleep(0.02)
    return Node.of(folder)


def end(pid: int) -> None:
    """End a node's process and all that descend from it, and no other Ray process."""
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        family = [*root.children(recursive=True), root]
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def environment() -> dict[str, str]:
    """A node's environment: the user's, plus the token and the settings for loopback only."""
    inherited = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    variables = {
        **inherited,
        **{name: _absolute(inherited[name]) for name in _PATH_VARIABLES if inherited.get(name)},
        **no_proxy(),
        **NO_OUTSIDE_TRAFFIC,
        **_token(),
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "CBM_TUNE_CACHE": str(cache_home()),
        "PYTHONUSERBASE": site.getuserbase(),
        # A job's `python` is this environment's, whether or not it is activated.
        "PATH": _first_on("PATH", Path(sys.executable).parent),
    }
    if PACKAGE.parent.name != "site-packages":
        variables["PYTHONPATH"] = _first_on("PYTHONPATH", PACKAGE.parent)
    return variables


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())


def _first_on(variable: str, folder: Path) -> str:
    return os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))


def _token() -> dict[str, str]:
    """The user's own Ray token, made if there is none, so that their `ray job submit` works."""
    if (mode := os.environ.get("RAY_AUTH_MODE", "token")).lower() != "token":
        raise UserError(
            f"RAY_AUTH_MODE is '{mode}', but a cluster that cbm-tune starts always wants a token. "
            "Unset it."
        )
    if os.environ.get("RAY_AUTH_TOKEN"):
        return {}
    path = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray" / "auth_token")
    with disk_errors("write", path):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with (
            suppress(FileExistsError),
            os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file,
        ):
            file.write(secrets.token_hex(32))
    return {"RAY_AUTH_TOKEN_PATH": str(path.absolute())}
