"""Filling the cluster: how many trials run at once, and each one's share."""

from cbmtune.cluster.runtime.connect import Cluster
from cbmtune.tuning.search.tasks import TrialResources
from cbmtune.tuning.spec.sweep_spec import Resources

_MOST_PER_GPU = 4
_HEADROOM = 1.5
"""A share is this many times the most memory that any trial has held."""


class Allocation:
    """Trials start with a GPU each. They share once memory is measured and there is work for all.

    The share seldom changes, since Tune reuses an actor only for a trial of the same share.
    """

    def __init__(self, wanted: Resources, tasks: int) -> None:
        self.wanted, self.tasks = wanted, tasks
        self._per_gpu: int | None = None
        self._retried = False

    def share(self, cluster: Cluster) -> TrialResources:
        gpus = self.wanted.gpus
        if self._per_gpu is not None and (gpus is None or self._retried):
            gpus = 1 / self._per_gpu
        elif gpus is None:
            gpus = float(cluster.gpus > 0)
        spare = min(
            cluster.cpus // (self.wanted.slots or self.tasks), cluster.cpus // cluster.nodes
        )
        return TrialResources(self.wanted.cpus or (1 if gpus else max(1, spare)), gpus)

    def capacity(self, cluster: Cluster) -> int:
        """How many trials the cluster has room for now."""
        return self.share(cluster).room(cluster)

    def slots(self, cluster: Cluster) -> int:
        """An autoscaling cluster gets one more than it has room for, which makes it grow."""
        return self.wanted.slots or max(1, self.capacity(cluster) + cluster.autoscales)

    def measured(self, memory: float, cluster: Cluster, tasks_left: int) -> None:
        """Note that a trial held this share of its GPU's memory."""
        if memory and cluster.gpus:
            enough = min(tasks_left, cluster.cpus) // cluster.gpus
            most = self._per_gpu or min(_MOST_PER_GPU, enough)
            self._per_gpu = max(1, min(most, int(1 / (_HEADROOM * memory))))

    def grow(self, failed: TrialResources) -> bool:
        """After running out of memory in this share, give larger ones, if there are any."""
        if not 0 < failed.gpus < 1:
            return False
        larger = max(1, int(1 / failed.gpus) // 2)
        self._per_gpu, self._retried = min(larger, self._per_gpu or larger), True
        return True
