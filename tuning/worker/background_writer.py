"""Writing weights and checkpoints while training goes on."""

from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

from torch import Tensor

_MOST_WAITING = 2
"""Training pauses when so many writes wait, which bounds the memory of their snapshots."""


def snapshot(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies on the tensors' own device, which a GPU makes without stopping."""
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


class BackgroundWriter:
    """Runs writes in one other thread, in the order given. A later call raises a write's error."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._waiting: deque[Future[object]] = deque()

    def submit(self, write: Callable[[], object]) -> None:
        self.wait(_MOST_WAITING - 1)
        self._waiting.append(self._thread.submit(write))

    def wait(self, until_left: int = 0) -> None:
        while self._waiting and (len(self._waiting) > until_left or self._waiting[0].done()):
            self._waiting.popleft().result()

    def close(self) -> None:
        """End the thread, after any writes that still wait."""
        self._thread.shutdown()
