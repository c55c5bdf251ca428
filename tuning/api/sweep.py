"""`sweep`, from a spec to a finished run."""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from cbmtune.cluster.errors import UserError
from cbmtune.cluster.storage.lease import lease
from cbmtune.cluster.storage.paths import resolve_output
from cbmtune.cluster.storage.uris import open_store
from cbmtune.datasets.in_use import in_use
from cbmtune.tuning.api.monitor import announce, watch
from cbmtune.tuning.api.prefetch import warm_cache
from cbmtune.tuning.api.preflight import check
from cbmtune.tuning.api.widening import go_on
from cbmtune.tuning.execution.connection import join
from cbmtune.tuning.outputs.publisher import Publisher
from cbmtune.tuning.report import write_report
from cbmtune.tuning.search.nested import NestedSearch
from cbmtune.tuning.search.scheduler import Search
from cbmtune.tuning.spec.sweep_spec import load_spec
from cbmtune.tuning.state.ledger import at_once
from cbmtune.tuning.state.run import FEATURES, FOLDS, RUN, default_out, read_run
from cbmtune.tuning.state.summary import INTERVENTIONS, Results, status


def sweep(spec: str | Path | Mapping[str, Any] | None = None, **overrides: Any) -> Results:
    """Search for the best configuration, or resume or widen that search.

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

    with lease(store) as held, in_use(dataset.uri), ExitStack() as stack:
        hardware = None
        if checked and not store.exists(RUN):
            stack.enter_context(warm_cache(checked))
            hardware = join(stack, given)
            cpus, gpus = hardware.cluster.cpus, hardware.gpu_count
            run = checked.start(cpus, gpus, hardware.precision(given))
        else:
            run = go_on(read_run(store.uri), given, dataset)
        search = NestedSearch(run, started, dataset) if given.nested else Search(run, started)
        publisher = Publisher(search.leaderboard, dataset, started)
        if search.left:
            store.delete(INTERVENTIONS)  # The same winner may come to train for longer.
            hardware = hardware or join(stack, given)
            search.allocation.use(hardware.gpus, hardware.cluster)
            announce(search, dataset, hardware)
            watch(search, publisher, held)
        stack.close()
        held.check()
        more = search.may_go_on
        if not more:
            at_once(store, store.delete, store.list(f"{FEATURES}/"))
        nested = search.result() if isinstance(search, NestedSearch) else None
        publisher.publish("out of time" if more else "finished", search.planned, nested)
        write_report(search.leaderboard, dataset)
    if not search.leaderboard.count("complete"):
        cause = next((s.cause for s in search.leaderboard.all.values() if s.cause), None)
        if cause and not search.left:
            raise UserError(f"Every configuration failed. The first did in {cause}")
        raise UserError(
            f"No configuration was complete in {given.hours} hours. Run again to go on."
        )
    return status(store.uri)


def _holds_others(names: list[str]) -> bool:
    return any(not name.startswith(("encoders/", ".")) for name in names)
