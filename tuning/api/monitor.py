"""Running a search while people watch: its progress, and its published results."""

import re
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from copy import copy

from cbmtune.cluster.errors import StorageError, UserError
from cbmtune.cluster.runtime.connect import resources
from cbmtune.cluster.storage.lease import Lease
from cbmtune.datasets.dataset import Dataset
from cbmtune.tuning.execution.connection import Hardware
from cbmtune.tuning.outputs.progress import Update, progress, say
from cbmtune.tuning.outputs.publisher import Publisher
from cbmtune.tuning.outputs.status_text import describe_run
from cbmtune.tuning.outputs.text import counted
from cbmtune.tuning.search.scheduler import Search
from cbmtune.tuning.search.tasks import TrialResources
from cbmtune.tuning.state.summary import status

_PUBLISH_EVERY, _PUBLISH_SHARE = 10.0, 0.05
_BOARD_EVERY = 60.0
"""The least seconds between two leaderboards in a log."""


def announce(search: Search, dataset: Dataset, hardware: Hardware) -> None:
    run, done = search.run, len(search.leaderboard.all) - len(search.leaderboard.open)
    subjects = counted(len(dataset), "subject")
    names = ", ".join(dict.fromkeys(gpu.name for gpu in hardware.gpus))
    devices = f"{TrialResources(hardware.cluster.cpus, hardware.gpu_count)}"
    verb = "Resuming" if search.leaderboard.fits else "Starting"
    say(
        f"{verb} {run.spec.out}: {search.left} "
        f"{'more ' if done else ''}configurations, {counted(run.folds, 'fold')} of {subjects}, "
        f"on {devices}{names and f' ({names})'} in {run.precision}."
    )
    if dataset.left_out:
        shown = ", ".join(dataset.left_out[:10]) + (", ..." if len(dataset.left_out) > 10 else "")
        say(f"Left out, for sharing an image or a group with a test subject: {shown}")


def watch(search: Search, publisher: Publisher, held: Lease) -> None:
    from cbmtune.tuning.execution.runner import run_trials

    shown = due = free = float("-inf")
    leader: list[str] = []
    board = _Board(search)
    publishing: Future[None] | None = None

    def publish(snapshot: Publisher, planned: int) -> None:
        nonlocal due, free
        began = time.monotonic()
        snapshot.publish("running", planned)
        board.show(snapshot.leaderboard.count("complete"))
        # It shares a core with the handing out of tasks, so a slow one waits longer for the next.
        free = began + (time.monotonic() - began) / _PUBLISH_SHARE
        due = max(free, began + _PUBLISH_EVERY)

    def tick() -> None:
        nonlocal shown, publishing, leader
        if (now := time.monotonic()) > shown + 0.5:
            shown = now
            held.check()
            _show(search, update)
        if publishing and publishing.done():
            publishing = publishing.result()  # None, or it raises the thread's error.
        leading = [result.proposal.id for result in search.leaderboard.leaders[:1]]
        if not publishing and now > (due if leading == leader else free):
            snapshot, leader = copy(publisher), leading
            snapshot.leaderboard = search.leaderboard.snapshot()
            publishing = thread.submit(publish, snapshot, search.planned)

    with progress("configurations", search.deadline, not search.run.finalists) as update:
        try:
            with ThreadPoolExecutor(1) as thread:
                run_trials(search, tick)
        except StorageError:  # Nothing more can be written.
            raise
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt | SystemExit):  # Ray turns SIGTERM into that.
                say(f"Stopped. The same command resumes {search.run.spec.out}")
            with suppress(UserError):
                held.check()
                publisher.publish("interrupted", search.planned)
            raise


class _Board:
    """The leaderboard in a log, now and then, if more configurations are complete."""

    def __init__(self, search: Search) -> None:
        self.search, self.shown = search, float("-inf")
        self.complete = 0

    def show(self, complete: int) -> None:
        now = time.monotonic()
        if complete > self.complete and now > self.shown + _BOARD_EVERY and not sys.stderr.isatty():
            self.complete, self.shown = complete, now
            text = describe_run(status(str(self.search.run.spec.out)), top=5)
            # Ray's dashboard collapses runs of plain spaces, and with them a table's columns.
            text = re.sub(" {2,}", lambda run: "\N{NO-BREAK SPACE}" * len(run[0]), text)
            say(f"\n{text}\n")


def _show(search: Search, update: Update) -> None:
    leaderboard, metric = search.leaderboard, search.run.spec.metric
    partly = sum(len(s.fits) for s in leaderboard.open.values()) / search.run.folds
    ended = len(leaderboard.all) - len(leaderboard.open)
    remarks = [counted(len(leaderboard.fits), "fit")]
    remarks += [f"{n} {kind}" for kind in ("pruned", "failed") if (n := leaderboard.count(kind))]
    if leaderboard.leaders:
        leader = leaderboard.leaders[0]
        remarks.append(
            f"leader {leader.config.variant} at {metric} {leader.scores(metric).mean():.3f}"
        )
    if activities := list(search.activities.values()):
        remarks.append(
            activities[0] + (f" (and {more} more)" if (more := len(activities) - 1) else "")
        )
    cluster = resources()
    if not all(each.room(cluster) for each in +search.allocation.running):
        remarks.append("waiting for a node")
    update(ended + partly, ended + search.left, ", ".join(remarks))
