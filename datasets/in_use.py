"""Who is reading a data set, so that `import --overwrite` does not replace it under them.

A reader keeps a small file under `readers/` and renews it. One that was killed stops counting at
once on its own machine, and elsewhere when its file is five minutes old.
"""

import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from cbmtune.cluster.errors import UserError
from cbmtune.cluster.storage.uris import Store, open_store
from cbmtune.datasets.format.manifest import MANIFEST

_FOLDER = "readers/"
_RENEW_SECONDS = 60
_STALE_SECONDS = 300


@contextmanager
def in_use(uri: str) -> Iterator[None]:
    """Keep the data set from being replaced meanwhile. Read-only storage cannot record that."""
    if uri.startswith("builtin:") or not (store := open_store(uri)).exists(MANIFEST):
        yield
        return
    name, done = f"{_FOLDER}{uuid.uuid4().hex}.json", threading.Event()

    def record() -> None:
        reader = {"host": socket.gethostname(), "process": os.getpid(), "time": time.time()}
        with suppress(UserError):
            store.write(name, json.dumps(reader).encode())

    def renew() -> None:
        while not done.wait(_RENEW_SECONDS):
            record()

    record()
    (renewer := threading.Thread(target=renew, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        renewer.join()
        with suppress(UserError):
            store.delete(name)


def refuse_if_in_use(store: Store) -> None:
    import psutil

    for name in store.list(_FOLDER):
        try:
            reader = json.loads(store.read(name))
            host, process, age = reader["host"], reader["process"], time.time() - reader["time"]
        except (FileNotFoundError, json.JSONDecodeError, KeyError):
            continue
        is_gone = host == socket.gethostname() and not psutil.pid_exists(process)
        if age < _STALE_SECONDS and not is_gone:
            raise UserError(
                f"{store.uri} is being read by a sweep or a training run (process {process} on "
                f"{host}). Wait for it, stop it, or import to another --out."
            )
        store.delete(name)
