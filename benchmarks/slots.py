"""How busy a sweep keeps its slots, and how many fits a second its driver can hand out.

    python benchmarks/slots.py

One node declares 32 CPUs. Each fit sleeps, and then enters a random score.

Every fit is a task of its own, as when an encoder is trained. "Busy" is the share of slot time
spent in fits, from when the last slot began its first until the last fit began. It leaves out the
actors' start and the final fits' tail, which "Overall" includes.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from sleepers import declared_node, simulate

from cbmtune.tuning.search.tasks import Outcome

FOLDS = 5
SPACE = {"finetune": "all", "model": "coop", "training": "joint", "epochs": [10, 20]}


def run(folder: Path, slots: int, fits: int, seconds: float) -> pd.DataFrame:
    return simulate(
        folder / f"{slots}-{fits}",
        lambda _: (seconds * np.random.default_rng().uniform(0.5, 1.5), Outcome()),
        trials=fits // FOLDS,
        folds=FOLDS,
        prune=False,
        references=False,
        space=SPACE,
        resources={"slots": slots, "cpus": 1},
    )


def busy(rows: pd.DataFrame, slots: int, since: float, until: float) -> str:
    spent = np.diff(rows[["began", "ended"]].clip(since, until)).sum()
    return f"{spent / slots / (until - since):.1%}" if until > since else "never full"


def tables(folder: Path) -> Iterator[str]:
    yield "| Slots | Fits of 5 to 15 s | Actors started | Busy | Overall |\n|---|---|---|---|---|"
    for slots, fits in ((8, 25), (32, 180)):
        rows = run(folder, slots, fits, 10)
        firsts = rows.drop_duplicates("actor").began.tolist()
        full = firsts[slots - 1] if len(firsts) >= slots else np.inf
        steady = busy(rows, slots, full, rows.began.max())
        overall = busy(rows, slots, rows.began.min(), rows.ended.max())
        yield f"| {slots} | {len(rows)} | {len(firsts)} | {steady} | {overall} |"

    rows = run(folder, 4, 2000, 0)
    yield "\n| Fits that take no time | A second | Driver, MB | Actor, MB |\n|---|---|---|---|"
    for start in range(0, len(rows), 500):
        part = rows[start : start + 500]
        rate = (len(part) - 1) / np.ptp(part.began)
        memory = f"{part.driver_mb.max():.0f} | {part.actor_mb.max():.0f}"
        yield f"| {start + 1} to {start + len(part)} | {rate:.1f} | {memory} |"


if __name__ == "__main__":
    with declared_node(32) as scratch:
        print("\n".join(list(tables(scratch))))
