"""Filling the cluster: what each kind of task asks for, and whether there is room for it now."""

from collections import Counter
from collections.abc import Hashable

from cbmtune.cbm.gpu_probe import Gpu
from cbmtune.cluster.runtime.connect import Cluster
from cbmtune.tuning.search.extractions import Extractions
from cbmtune.tuning.search.tasks import TrialResources
from cbmtune.tuning.spec.sweep_spec import Resources

_MOST_PER_GPU = 4
_HEADROOM = 1.5
"""A share of a GPU is at least this many times the memory that its kind of fit has held."""
_UNMEASURED_BYTES = 10 * 2**30
"""The share that a kind of fit gets until its memory has been measured."""


class Allocation:
    """The resources of the tasks in flight, and of the next one.

    Tune reuses an actor only for a trial with the same resources, so there are few different
    requests. `tasks` is about how many the search will have.
    """

    def __init__(self, wanted: Resources, tasks: int, began_on_gpus: bool = False) -> None:
        self.wanted, self.tasks, self._began_on_gpus = wanted, tasks, began_on_gpus
        self.running: Counter[TrialResources] = Counter()
        self.cpu_starts = 0
        """How many tasks have been started on CPUs."""
        self.extractions = Extractions()
        self._gpu_bytes = 0
        self._per_gpu: dict[Hashable, int] = {}
        self._ceilings: dict[Hashable, int] = {}
        self._had_gpus = False

    def use(self, gpus: list[Gpu], cluster: Cluster) -> None:
        """Take the kinds of GPU that were found to work. With none, the cluster's stay unused."""
        self._gpu_bytes = min((gpu.bytes for gpu in gpus), default=0)
        if cluster.gpus and not gpus:
            self.wanted = self.wanted.model_copy(update={"gpus": 0})

    def uses_gpus(self, cluster: Cluster) -> bool:
        """Work for a GPU waits for one when the GPU nodes have gone, and never falls to a CPU."""
        self._had_gpus |= cluster.gpus > 0 or (self._began_on_gpus and cluster.autoscales)
        return self._had_gpus if self.wanted.gpus is None else self.wanted.gpus > 0

    def on_cpus(self, cluster: Cluster) -> TrialResources:
        """One core for each trial. With fewer trials than cores, the others become threads."""
        spare = min(
            cluster.cpus // (self.wanted.slots or self.tasks), cluster.cpus // cluster.nodes
        )
        return TrialResources(self.wanted.cpus or max(1, spare))

    def on_gpu(self, cluster: Cluster, kind: Hashable = None, waiting: int = 0) -> TrialResources:
        """For one of `waiting` tasks, where those of one `kind` need the same memory.

        Ray packs shares onto as few GPUs as it can. Several GPUs are therefore shared only while
        enough tasks wait to keep all of them busy until the shared ones are free again.
        """
        if self.wanted.gpus:
            share = 1 / self._ceilings[kind] if kind in self._ceilings else self.wanted.gpus
            return TrialResources(self.wanted.cpus or 0, share)
        count = self._per_gpu.get(kind, self._gpu_bytes // _UNMEASURED_BYTES)
        cores = cluster.cpus // (max(1, cluster.gpus) * (self.wanted.cpus or 1))
        count = max(1, min(count, cores, self._ceilings.get(kind, _MOST_PER_GPU)))
        if kind is None or (cluster.gpus != 1 and waiting <= (count + 1) * cluster.gpus):
            count = 1
        # It reserves no core unless told to, or trials on the CPUs could crowd it off its node.
        return TrialResources(self.wanted.cpus or 0, 1 / count)

    def slots(self, resources: TrialResources, cluster: Cluster) -> int:
        """How many such trials run at once. An autoscaler is asked for one more."""
        return self.wanted.slots or max(1, resources.room(cluster) + cluster.autoscales)

    def has_room(self, resources: TrialResources, cluster: Cluster) -> bool:
        """One trial of each device always has room, so that a missing node comes to light."""
        if self.wanted.slots:
            return self.running.total() < self.wanted.slots
        if not self.in_flight(on_gpu=resources.gpus > 0):
            return True
        held = [*self.running.elements(), *[resources] * (not cluster.autoscales)]
        if resources.gpus:
            return sum(each.gpus for each in held) < cluster.gpus + 1e-6
        return sum(each.threads for each in held) <= resources.cpus * resources.room(cluster)

    def has_any_room(self, cluster: Cluster) -> bool:
        smallest = TrialResources(0, min(self.wanted.gpus or 1, 1 / _MOST_PER_GPU))
        on_gpu = self.uses_gpus(cluster) and self.has_room(smallest, cluster)
        return on_gpu or self.has_room(self.on_cpus(cluster), cluster)

    def take(self, resources: TrialResources) -> None:
        self.running[resources] += 1
        self.cpu_starts += not resources.gpus

    def release(self, resources: TrialResources) -> None:
        self.running[resources] -= 1

    def in_flight(self, on_gpu: bool) -> int:
        return sum(n for each, n in self.running.items() if (each.gpus > 0) == on_gpu)

    def measured(self, kind: Hashable, memory: float) -> None:
        """Note that a task of this kind held this fraction of its GPU's memory."""
        if memory:
            count = int(1 / (_HEADROOM * memory))
            self._per_gpu[kind] = min(count, self._per_gpu.get(kind, count))

    def grow(self, kind: Hashable, failed: TrialResources) -> bool:
        """After running out of memory in a share of a GPU, give that kind one twice as large."""
        if not 0 < failed.gpus < 1:
            return False
        larger = max(1, int(1 / failed.gpus) // 2)
        self._ceilings[kind] = min(larger, self._ceilings.get(kind, larger))
        return True
