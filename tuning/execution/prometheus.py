"""A sweep's figures, exported with Ray's own metrics for Prometheus."""

import time

from ray.util.metrics import Gauge

from cbmtune.tuning.search.scheduler import Search

_MEANINGS = {
    "fits_done": "Fits in the run's ledger",
    "configurations_left": "Configurations that have not ended",
    "best_score": "The leader's fold mean of the metric, not corrected for selection",
    "images_per_second": "Images trained on by ended tasks, averaged since this command began",
}


class Gauges:
    def __init__(self, search: Search) -> None:
        self.search, self.images, self._began = search, 0, time.monotonic()
        self._gauges = {
            name: Gauge(f"cbm_tune_{name}", meaning, ("run",))
            for name, meaning in _MEANINGS.items()
        }

    def update(self) -> None:
        leaderboard, spec = self.search.leaderboard, self.search.run.spec
        values = {
            "fits_done": len(leaderboard.fits),
            "configurations_left": self.search.left,
            "images_per_second": self.images / (time.monotonic() - self._began),
        }
        if leaderboard.leaders:
            values["best_score"] = float(leaderboard.leaders[0].scores(spec.metric).mean())
        for name, value in values.items():
            self._gauges[name].set(value, {"run": str(spec.out)})
