"""Training a refit's stages with checkpoints, so that the same command goes on where it stopped."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from cbmtune.cbm.saved.refit import require_finite
from cbmtune.cbm.training.stack import Stack
from cbmtune.cluster.runtime.preemption import checkpoint_requested
from cbmtune.cluster.storage.uris import Store
from cbmtune.tuning.outputs.progress import say
from cbmtune.tuning.state.ledger import DamagedError, pack, unpack

_PREFIX = "train-checkpoint-"


@dataclass(frozen=True)
class ResumableRefit:
    """Keeps one checkpoint for each stage in the model's folder."""

    store: Store
    key: str
    """A hash of all that decides the result. Another training's checkpoints are never read."""
    seconds: float
    show: Callable[[str, float, float, str], None]

    def __call__(self, stack: Stack, epochs: int) -> None:
        name, saved = f"{_PREFIX}{self.key}-{stack.stage}.npz", time.monotonic()
        unit = "concept epochs" if stack.stage == "concepts" else "epochs"
        self._restore(stack, name, f"{epochs} {unit}")
        remark = ""

        def note_step() -> None:
            nonlocal saved
            self.show(unit, stack.epoch + stack.step / stack.lengths[0], epochs, remark)
            due = time.monotonic() > saved + self.seconds or checkpoint_requested(saved)
            if due or stack.epoch == epochs:
                state = {own: tensor.cpu().numpy() for own, tensor in stack.state().items()}
                self.store.write(name, pack(f"{stack.epoch} {stack.step}", state))
                saved = time.monotonic()

        while stack.epoch < epochs:
            for _ in stack.steps():
                note_step()
            remark = f"loss {require_finite(stack):.3g}"
            note_step()

    def clear(self) -> None:
        for name in self.store.list(_PREFIX):
            self.store.delete(name)

    def _restore(self, stack: Stack, name: str, total: str) -> None:
        try:
            place, arrays = unpack(self.store, name)
        except FileNotFoundError:
            return
        except DamagedError:
            say(f"{self.store.uri}/{name} is damaged, so this stage starts again.")
            return
        state = {own: torch.from_numpy(array) for own, array in arrays.items()}
        stack.restore(state, *map(int, place.split()))
        say(f"Resuming from a checkpoint, with {stack.epoch} of {total} done.")
