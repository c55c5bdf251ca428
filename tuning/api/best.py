"""`best`: a run's winning configuration, or another, as the settings that `train` takes."""

from pathlib import Path

from cbmtune.cluster.documents import parse_yaml, validate
from cbmtune.cluster.storage.uris import open_store
from cbmtune.tuning.state.summary import BEST, Best


def best(
    run: str | Path, id: str | None = None, variant: str | None = None, point: int | None = None
) -> Best:
    """The winning configuration, as the sweep last published it.

    Or else, from the ledger: the one whose `id` starts so, the best of a `variant` (or of a model,
    or a named row), or a `point` on the Pareto front, counted from 1.
    """
    store = open_store(run)
    if (id, variant, point) == (None, None, None) and store.exists(BEST):
        source = f"{store.uri}/{BEST}"
        winner = validate(Best, parse_yaml(store.read(BEST).decode("utf-8-sig"), source), source)
        return winner.model_copy(update={"run": store.uri})

    from cbmtune.tuning.outputs.choice import choose  # Showing the winner needs no NumPy.
    from cbmtune.tuning.state.run import read_run

    return choose(read_run(run), id, variant, point)
