"""What the leases on a folder and on S3 share: their interface, file name and messages."""

import os
import socket
import time
from typing import Protocol

from cbmtune.cluster.errors import UserError
from cbmtune.cluster.storage.store import SCRATCH, Store

LEASE = f"{SCRATCH}lease"


class Lease(Protocol):
    def check(self) -> None:
        """Raise a UserError if the run now belongs to another driver. Cheap to call often."""


def this_driver() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}, since {time.strftime('%F %T %Z')}"


def in_use_error(store: Store, holder: str) -> UserError:
    return UserError(
        f"{store.uri} is in use by another sweep ({holder}). "
        "Wait for it, stop it, or choose another `out`."
    )


def taken_over_error(store: Store) -> UserError:
    return UserError(
        f"{store.uri} was removed or taken over by another sweep, so this one stops. "
        "Run the same command again to resume."
    )
