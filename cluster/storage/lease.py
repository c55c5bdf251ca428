"""One driver per run: a file lock in a folder, and a renewed conditional write on S3."""

from contextlib import AbstractContextManager

from cbmtune.cluster.storage.folder_lease import folder_lease
from cbmtune.cluster.storage.lease_base import Lease
from cbmtune.cluster.storage.store import Store

__all__ = ["Lease", "lease"]


def lease(store: Store) -> AbstractContextManager[Lease]:
    """Hold the run in `store`, or raise a UserError that names the driver that holds it."""
    if not store.remote:
        return folder_lease(store)
    from cbmtune.cluster.storage.s3_lease import s3_lease

    return s3_lease(store)
