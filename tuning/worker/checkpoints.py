"""Checkpoints: a stack in mid-training, with what its fits have recorded so far."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import torch

from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.training.stack import Stack
from cbmtune.cluster.storage.uris import Store
from cbmtune.tuning.search.tasks import FitRequest
from cbmtune.tuning.state.artifacts import checkpoint_name
from cbmtune.tuning.state.ledger import DamagedError, Fit, Record, pack, unpack
from cbmtune.tuning.worker.background_writer import BackgroundWriter, snapshot


@dataclass(eq=False)
class RunningFit:
    """A fit in training, with the scores and arrays that it has recorded so far."""

    request: FitRequest
    fit: Fit
    arrays: dict[str, Array] = field(default_factory=dict)
    wide_predictions: dict[str, Array] = field(default_factory=dict)
    """The latest predictions, if they are too large to be among the `arrays`."""

    def update(self, **fields: object) -> None:
        self.fit = self.fit.model_copy(update=fields)


class _Checkpoint(Record):
    epoch: int
    step: int
    fits: list[Fit]


class Checkpoints:
    """The checkpoints of one task. Only the latest is kept."""

    def __init__(self, store: Store, writer: BackgroundWriter) -> None:
        self.store, self.writer = store, writer
        self.latest: str | None = None

    def save(self, stack: Stack, fits: Sequence[RunningFit]) -> None:
        record = _Checkpoint(epoch=stack.epoch, step=stack.step, fits=[each.fit for each in fits])
        arrays = {f"{x.request.key}/{name}": a for x in fits for name, a in x.arrays.items()}
        state, name = snapshot(stack.state()), _name(fits)

        def write() -> None:
            tensors = {f"stack/{own}": tensor.cpu().numpy() for own, tensor in state.items()}
            self.store.write(name, pack(record.model_dump_json(), tensors | arrays))

        self.writer.submit(write)
        if self.latest != name:
            self.clear()
        self.latest = name

    def restore(self, stack: Stack, fits: Sequence[RunningFit]) -> None:
        """Bring the stack and its fits to their checkpoint, if they have a whole one."""
        try:
            record, arrays = unpack(self.store, _name(fits))
        except FileNotFoundError:
            return
        except DamagedError:
            message = "%s/%s is damaged, so its fits start again."
            logging.getLogger(__name__).warning(message, self.store.uri, _name(fits))
            return
        parts: defaultdict[str, dict[str, Array]] = defaultdict(dict)
        for name, array in arrays.items():
            part, _, own = name.partition("/")
            parts[part][own] = array
        checkpoint = _Checkpoint.model_validate_json(record)
        state = {name: torch.from_numpy(array) for name, array in parts["stack"].items()}
        stack.restore(state, checkpoint.epoch, checkpoint.step)
        for each, fit in zip(fits, checkpoint.fits, strict=True):
            each.fit, each.arrays = fit, parts[fit.key]
        self.latest = _name(fits)

    def clear(self) -> None:
        if self.latest:
            self.writer.submit(partial(self.store.delete, self.latest))


def _name(fits: Sequence[RunningFit]) -> str:
    return checkpoint_name(each.request.key for each in fits)
