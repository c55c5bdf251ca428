"""Ordered, parallel maps that hold only a few results at a time."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_threads(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Map on every core. Threads suffice: Pillow, OpenCV and hashlib let go of the GIL."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    with ThreadPoolExecutor(cores) as pool:
        yield from in_order((pool.submit(work, item) for item in items), ahead=3 * cores)


def in_order(started: Iterable[Future[Result]], ahead: int) -> Iterator[Result]:
    """The results of lazily started work, with at most `ahead` pieces under way."""
    pending: deque[Future[Result]] = deque()
    try:
        for future in started:
            pending.append(future)
            if len(pending) >= ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()
