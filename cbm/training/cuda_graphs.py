"""Training steps as CUDA graphs, which launch a step's hundreds of kernels in one call."""

import copy
import os
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import is_dataclass

import torch
from torch import Tensor

from cbmtune.cbm.training.batches import Batch

_MOST_GRAPHS = 32
_MOST_QUEUED = 4
"""The host stays within so many steps of the GPU, which bounds memory and keeps time limits."""


def graphs_wanted() -> bool:
    """Graphs are off unless asked for, until a GPU has shown that they train as eager steps do."""
    return os.environ.get("CBM_TUNE_CUDA_GRAPHS") == "1"


class GraphedSteps:
    """Runs a step eagerly when it first meets a shape of batch, and replays a graph after that.

    Without `capture` every step is eager. So is one that waits for the GPU, as some encoders' do.
    """

    def __init__(self, capture: bool) -> None:
        self.capture, self.pool = capture, torch.cuda.graph_pool_handle() if capture else None
        self.graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, list[Tensor]]] = {}
        self.warm: set[Hashable] = set()
        self.queued: deque[torch.cuda.Event] = deque()

    def run(self, step: Callable[[Batch], None], batch: Batch) -> None:
        tensors = list(_tensors(batch))
        shape = (batch.views.positions.tobytes() * (batch.views.places is not None),)
        key = (*shape, *(tensor.shape for tensor in tensors))
        if key in self.warm and key not in self.graphs and len(self.graphs) < _MOST_GRAPHS:
            graph, static = torch.cuda.CUDAGraph(), copy.deepcopy(batch)
            # Other threads may use the GPU meanwhile, to write weights and checkpoints.
            with torch.cuda.graph(graph, self.pool, capture_error_mode="thread_local"):
                step(static)
            self.graphs[key] = graph, list(_tensors(static))
        if key in self.graphs:
            graph, inputs = self.graphs[key]
            for own, given in zip(inputs, tensors, strict=True):
                own.copy_(given)
            graph.replay()
        elif not self.capture:
            step(batch)
        elif not _waits_for_gpu(lambda: step(batch)):
            self.warm.add(key)
        self.queued.append(torch.cuda.current_stream().record_event())
        if len(self.queued) > _MOST_QUEUED:
            self.queued.popleft().synchronize()


def _waits_for_gpu(action: Callable[[], None]) -> bool:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode(before or "warn")
        try:
            action()
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return any("synchronizing CUDA operation" in str(each.message) for each in caught or ())


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple) or is_dataclass(value):
        for part in value if isinstance(value, tuple) else vars(value).values():
            yield from _tensors(part)
