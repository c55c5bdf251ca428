"""Running a search while people watch: its progress, and its published results."""

import time
from contextlib import suppress

from cbmtune.cluster.connect import Cluster, resources
from cbmtune.cluster.errors import StorageError, UserError
from cbmtune.cluster.lease import Lease
from cbmtune.datasets.dataset import Dataset
from cbmtune.tuning.progress import Update, progress, say
from cbmtune.tuning.results import Publisher
from cbmtune.tuning.search import Search

_PUBLISH_EVERY = 10.0


def announce(search: Search, dataset: Dataset, cluster: Cluster) -> None:
    run, done = search.run, len(search.standings.all) - len(search.standings.open)
    say(
        f"{'Resuming' if search.standings.fits else 'Starting'} {run.spec.out}: {search.left} "
        f"{'more ' if done else ''}configurations, {run.folds} folds of {len(dataset)} subjects, "
        f"on {cluster.cpus} CPUs and {cluster.gpus} GPUs in {run.precision}."
    )
    if dataset.left_out:
        shown = ", ".join(dataset.left_out[:10]) + (", ..." if len(dataset.left_out) > 10 else "")
        say(f"Left out, for sharing an image or a group with a test subject: {shown}")


def watch(search: Search, publisher: Publisher, held: Lease) -> None:
    from cbmtune.tuning.trials import run_trials

    shown = published = float("-inf")

    def tick() -> None:
        nonlocal shown, published
        if (now := time.monotonic()) > shown + 0.5:
            shown = now
            held.check()
            _show(search, update)
        if now > published + _PUBLISH_EVERY:
            publisher.publish("running", search.proposer.budget)
            published = time.monotonic()

    with progress("configurations") as update:
        try:
            run_trials(search, tick)
        except StorageError:
            raise
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt):
                say(f"Stopped. The same command resumes {search.run.spec.out}")
            with suppress(UserError):
                held.check()
                publisher.publish("interrupted", search.proposer.budget)
            raise


def _show(search: Search, update: Update) -> None:
    standings, metric = search.standings, search.run.spec.metric
    partly = sum(len(s.fits) for s in standings.open.values()) / search.run.folds
    ended = len(standings.all) - len(standings.open)
    remarks = [f"{n} {status}" for status in ("pruned", "failed") if (n := standings.count(status))]
    if standings.leaders:
        leader = standings.leaders[0]
        remarks.append(
            f"leader {leader.config.variant} at {metric} {leader.scores(metric).mean():.3f}"
        )
    elif not standings.fits and not search.allocation.capacity(resources()):
        remarks.append("waiting for a node with the resources that a trial asks for")
    update(ended + partly, ended + search.left, ", ".join(remarks))
