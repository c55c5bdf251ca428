"""When no node has room for a trial: waiting while one may come, and saying so when none will."""

import time

from cbmtune.cluster.errors import UserError
from cbmtune.cluster.ray_internals import autoscaler_refuses
from cbmtune.cluster.runtime.connect import Cluster
from cbmtune.tuning.outputs.progress import say
from cbmtune.tuning.search.tasks import TrialResources

PATIENCE_SECONDS = 120.0
"""For nodes that are started by hand or by a script, and may be on their way."""


class NodeWait:
    def __init__(self) -> None:
        self._hoped: float | None = None

    def check(self, share: TrialResources, cluster: Cluster) -> bool:
        """Whether a trial must wait for a node. Raises once waiting is hopeless."""
        if share.room(cluster):
            self._hoped = None
            return False
        now = time.monotonic()
        if self._hoped is None and not cluster.private:
            limit = "the autoscaler" if cluster.autoscales else f"up to {PATIENCE_SECONDS:.0f} s"
            say(f"No node has the {share} that a trial needs. Waiting for {limit} to add one.")
        if self._hoped is None or (cluster.autoscales and not autoscaler_refuses()):
            self._hoped = now
        if cluster.private or now - self._hoped > PATIENCE_SECONDS:
            cpus, gpus = max(cluster.sizes, key=lambda size: size[::-1] if share.gpus else size)
            place = "this machine" if cluster.private else "the cluster's largest node"
            largest = TrialResources(cpus, gpus)
            raise UserError(
                f"A trial needs {share}, and {place} has {largest}. Lower `resources` or "
                f"leave it out{'' if cluster.private else ', or add a node'}, and run again."
            )
        return True
