"""Where each kind of work runs, and which of the waiting fits can start now.

| Work | Runs on |
|---|---|
| Feature extraction | Whole GPUs |
| Fine-tuning, CLIP, and heads that are large | A share of a GPU |
| Other heads, target stages, solvers and interventions | CPU cores |
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from cbmtune.cbm.config import Config, Stage, widths
from cbmtune.cluster.runtime.connect import Cluster
from cbmtune.tuning.search.allocation import Allocation
from cbmtune.tuning.search.extractions import suits_gpu
from cbmtune.tuning.search.planner import Unit
from cbmtune.tuning.search.tasks import FeatureTask, TrialResources, WarmUpTask
from cbmtune.tuning.state.run import Run

_LARGE_HEAD = 30_000_000
"""A head with so many multiplications in a member's step goes to a GPU. It is an estimate."""
_POOLED_WIDTH = 4096
"""About what heads read of a row that holds every pooling."""
_RANDOM_TRIALS = 10
"""Optuna draws so many configurations at random, so they lose nothing by being drawn early."""


def memory_kind(config: Config, stage: Stage) -> Hashable:
    """Equal for fits that need about the same GPU memory."""
    if config.finetune == "none":
        return config.stack_key(stage)
    network = config.encoder, config.finetune, config.encoders, config.branches
    return (*network, config.size, config.silhouette, config.batch)


@dataclass(frozen=True)
class Placement:
    """A view of a search's waiting `units` on the cluster as it is now."""

    run: Run
    allocation: Allocation
    cluster: Cluster
    units: Sequence[Unit]

    def extraction(self) -> FeatureTask | None:
        """A part of the features that a unit waits for, if there is room for one."""
        for config, resources in self._extractions():
            if self.allocation.has_room(resources, self.cluster):
                room = self.allocation.slots(resources, self.cluster)
                return self.allocation.extractions.start(self.run, config, resources, room)
        return None

    def startable(self, unproposed_fits: int) -> tuple[list[Unit], TrialResources]:
        """Units that can start now, all on one kind of device, with the resources of the first."""
        allocation, cluster = self.allocation, self.cluster
        ready = [unit for unit in self.units if self._has_features(unit)]
        for_gpu = [unit for unit in ready if self._on_gpu(unit)]
        if for_gpu and not any(resources.gpus for _, resources in self._extractions()):
            first, waiting = for_gpu[0], sum(unit.eager for unit in for_gpu) + unproposed_fits
            resources = allocation.on_gpu(cluster, memory_kind(first.config, first.stage), waiting)
            # A fit that may prove needless is worth an idle GPU, and not a share of a busy one.
            worthwhile = first.eager or allocation.in_flight(on_gpu=True) < cluster.gpus
            if worthwhile and allocation.has_room(resources, cluster):
                return for_gpu, resources
        resources = allocation.on_cpus(cluster)
        room = allocation.has_room(resources, cluster)
        return [unit for unit in ready if room and not self._on_gpu(unit)], resources

    def has_backlog(self, startable: Sequence[Unit]) -> bool:
        """Whether so much work waits that the sampler should learn more before it proposes."""
        eager = [unit for unit in self.units if unit.eager]
        ready = sum(map(self._has_features, eager))
        slots = self.allocation.slots(self.allocation.on_cpus(self.cluster), self.cluster)
        if self.allocation.uses_gpus(self.cluster):  # All their features in one visit to the GPUs.
            slots = max(slots, _RANDOM_TRIALS)
        return len(eager) - ready >= slots or ready > sum(unit.eager for unit in startable)

    def warm_up(self) -> WarmUpTask | None:
        """Start the CPUs' actors while heads wait for their features."""
        allocation, resources = self.allocation, self.allocation.on_cpus(self.cluster)
        wanted = min(allocation.tasks, resources.room(self.cluster), len(self.units))
        heads_wait = any(
            u.config.finetune == "none" and not self._has_features(u) for u in self.units
        )
        room = allocation.cpu_starts < wanted and allocation.has_room(resources, self.cluster)
        return WarmUpTask(run=self.run) if heads_wait and room else None

    def member_size(self, unit: Unit) -> int:
        """About how many parameters a member's heads have, or logits a target stage reads."""
        if unit.stage == "target":
            return self.run.read_split().subjects * self.allocation.extractions.columns
        if unit.config.finetune != "none":
            return 0
        config, width = unit.config, self.allocation.extractions.row_size(unit.config)
        width = config.projection or (min(width, _POOLED_WIDTH) if config.depths else width)
        layers = (width, *widths(config.concept_layers), self.allocation.extractions.columns)
        fusion = {"lstm": 8 * width, "attention": 64}.get(config.fusion, 0) * width
        return fusion + sum(inputs * outputs for inputs, outputs in pairwise(layers))

    def _extractions(self) -> list[tuple[Config, TrialResources]]:
        allocation, cluster = self.allocation, self.cluster
        configs = (unit.config for unit in self.units if self._reads_features(unit))
        gpus = allocation.uses_gpus(cluster)
        return [
            (
                c,
                allocation.on_gpu(cluster)
                if gpus and suits_gpu(c)
                else allocation.on_cpus(cluster),
            )
            for c in configs
            if allocation.extractions.has_tasks(c)
        ]

    def _reads_features(self, unit: Unit) -> bool:
        """The target stage above a trained encoder reads stored logits instead."""
        return unit.config.finetune == "none" or (
            unit.config.finetune == "last" and unit.stage != "target"
        )

    def _has_features(self, unit: Unit) -> bool:
        return not self._reads_features(unit) or self.allocation.extractions.is_ready(unit.config)

    def _on_gpu(self, unit: Unit) -> bool:
        config = unit.config
        if unit.stage == "target" or not self.allocation.uses_gpus(self.cluster):
            return False
        if config.kind.solver:
            return config.kind.solver == "label-free"
        work = self.member_size(unit) * max(config.batch, 16)
        return config.finetune != "none" or work >= _LARGE_HEAD
