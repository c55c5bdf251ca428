"""A bar on a terminal, and plain periodic lines in a job's log."""

import math
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

_LINE_EVERY = 10.0
"""Seconds between a log's lines at first. Later they thin out."""


class Update(Protocol):
    def __call__(self, done: float, total: float, remark: str = "") -> None: ...


class Show(Protocol):
    def __call__(self, phase: str, done: float, total: float, remark: str = "") -> None: ...


@contextmanager
def progress(unit: str, deadline: float = math.inf, even: bool = True) -> Iterator[Update]:
    """Gives a function to call with how much is done, of how much, and a remark.

    The work ends by `deadline`, on the monotonic clock. The time left is estimated from the
    pace so far only if all units take equally long, which `even` says.
    """
    started = printed = time.monotonic()
    head_start: float | None = None

    def line(done: float, total: float, remark: str) -> str:
        nonlocal head_start
        head_start = done if head_start is None else head_start
        spent = time.monotonic() - started
        parts = [f"[{_clock(spent)}] {int(done)}/{int(total)} {unit}", remark]
        allowed = max(0, deadline - started - spent)
        needed = (
            spent * (total - done) / (done - head_start) if even and done > head_start else math.inf
        )
        if done < total and (left := min(allowed, needed)) < math.inf:
            parts.append(f"{'about' if needed < allowed else 'at most'} {_clock(left)} left")
        return ", ".join(filter(None, parts))

    def log(done: float, total: float, remark: str = "") -> None:
        nonlocal printed
        text = line(done, total, remark)
        if time.monotonic() > printed + min(max(_LINE_EVERY, (printed - started) / 20), 120):
            printed = time.monotonic()
            say(text)

    if not sys.stderr.isatty():
        yield log
        return
    columns = BarColumn(20), TextColumn("{task.description}", markup=False)
    with Progress(
        *columns, console=Console(stderr=True), transient=True, refresh_per_second=2
    ) as bar:
        task = bar.add_task("starting", total=None)
        yield lambda done, total, remark="": bar.update(
            task, completed=done, total=total, description=line(done, total, remark)
        )


@contextmanager
def phases() -> Iterator[Show]:
    """`progress` for work in phases, each of which gets its own count and time left."""
    current: dict[str, Update] = {}
    with ExitStack() as stack:

        def show(phase: str, done: float, total: float, remark: str = "") -> None:
            if phase not in current:
                stack.close()
                current.clear()
                current[phase] = stack.enter_context(progress(phase))
            current[phase](done, total, remark)

        yield show


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
