"""`sweep`, from a spec to a finished run."""

import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from cbmtune.cbm.hardware import Precision, native_precision
from cbmtune.cluster.connect import Cluster, connect, require_visible, resources
from cbmtune.cluster.errors import StorageError, UserError
from cbmtune.cluster.lease import Lease, lease
from cbmtune.cluster.paths import resolve_output
from cbmtune.cluster.storage import open_store
from cbmtune.datasets.dataset import BUILTIN, Dataset
from cbmtune.tuning.checks import check
from cbmtune.tuning.progress import Update, progress
from cbmtune.tuning.results import Publisher
from cbmtune.tuning.run import FOLDS, RUN, default_out, read_run
from cbmtune.tuning.search import Search
from cbmtune.tuning.spec import Spec, load_spec
from cbmtune.tuning.summary import Results, status
from cbmtune.tuning.warming import warm_cache

_PUBLISH_EVERY = 10.0


def sweep(spec: str | Path | Mapping[str, Any] | None = None, **overrides: Any) -> Results:
    """Search for the best configuration, or resume that search.

    `spec` is a YAML file or a mapping. Keywords override it: `sweep(space={"lr": 1e-3})`.
    """
    started = time.monotonic()
    given = load_spec(spec, overrides)
    dataset = given.dataset()
    store = open_store(resolve_output(given.out) if given.out else default_out(given, dataset))
    given = given.model_copy(update={"data": dataset.uri, "out": store.uri})
    checked = None if store.exists(RUN) else check(given, dataset)
    if checked and not store.exists(FOLDS) and _holds_others(store.list()):
        raise UserError(f"out is {store.uri}, which holds other files. Choose a new folder.")

    with lease(store) as held, ExitStack() as stack:
        cluster = None
        if checked and not store.exists(RUN):
            stack.enter_context(warm_cache(checked))
            cluster = _join(stack, given)
            run = checked.start(cluster, _precision(given, cluster))
        else:
            run = read_run(store.uri).resumed(given, dataset)
            run.save()
        search = Search(run, started)
        publisher = Publisher(search.standings, dataset)
        if search.left:
            _announce(search, dataset, cluster or _join(stack, given))
            _run(search, publisher, held)
        stack.close()
        held.check()
        publisher.publish("out of time" if search.left else "finished", search.proposer.budget)
    if not search.standings.count("complete"):
        cause = next((s.cause for s in search.standings.all.values() if s.cause), None)
        if cause and not search.left:
            raise UserError(f"Every configuration failed. The first did in {cause}")
        raise UserError(
            f"No configuration was complete in {given.hours} hours. Run again to go on."
        )
    return status(store.uri)


def _holds_others(names: list[str]) -> bool:
    return any(not name.startswith(("encoders/", ".")) for name in names)


def _join(stack: ExitStack, spec: Spec) -> Cluster:
    cluster = stack.enter_context(connect(meanwhile=lambda: import_module("cbmtune.tuning.trials")))
    if spec.data != BUILTIN:
        require_visible(spec.data, "data")
    require_visible(str(spec.out), "out")
    wanted = spec.resources
    if cluster.private and (
        (wanted.gpus and not cluster.gpus) or (wanted.cpus or 0) > cluster.cpus
    ):
        raise UserError(
            f"resources asks for {wanted.cpus or 1} CPUs and {wanted.gpus or 0} GPUs a trial, and "
            f"this machine has {cluster.cpus} and {cluster.gpus}. Lower it, or leave it out."
        )
    return cluster


def _precision(spec: Spec, cluster: Cluster) -> Precision:
    """Asked of a node that will train."""
    if spec.precision != "auto":
        return spec.precision
    gpu = bool(cluster.gpus if spec.resources.gpus is None else spec.resources.gpus)
    if cluster.nodes == 1 and cluster.cpus and gpu <= cluster.gpus:
        return native_precision(gpu)
    import ray

    probe = ray.remote(num_cpus=0.01, num_gpus=0.01 * gpu)(native_precision).remote(gpu)
    if not ray.wait([probe], timeout=10)[0]:
        _say(f"Waiting for a node with a free {'GPU' if gpu else 'CPU'}.")
    precision: Precision = ray.get(probe)
    return precision


def _announce(search: Search, dataset: Dataset, cluster: Cluster) -> None:
    run, done = search.run, len(search.standings.all) - len(search.standings.open)
    _say(
        f"{'Resuming' if search.standings.fits else 'Starting'} {run.spec.out}: {search.left} "
        f"{'more ' if done else ''}configurations, {run.folds} folds of {len(dataset)} subjects, "
        f"on {cluster.cpus} CPUs and {cluster.gpus} GPUs in {run.precision}."
    )
    if dataset.left_out:
        shown = ", ".join(dataset.left_out[:10]) + (", ..." if len(dataset.left_out) > 10 else "")
        _say(f"Left out, for sharing an image or a group with a test subject: {shown}")


def _run(search: Search, publisher: Publisher, held: Lease) -> None:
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
                _say(f"Stopped. The same command resumes {search.run.spec.out}")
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


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
