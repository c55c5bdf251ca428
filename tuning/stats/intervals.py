"""95% intervals that stay honest when a score rests on few subjects or few groups."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from cbmtune.cbm.evaluation.metrics import Array, Metric
from cbmtune.tuning.stats.design import Design

Z = 1.959964


@dataclass(frozen=True)
class Estimate:
    """Both ends of `interval` are NaN where the data cannot support one."""

    value: float
    interval: tuple[float, float] = (math.nan, math.nan)


def wilson(value: float, count: float, quantile: float = Z) -> tuple[float, float]:
    """Wilson's interval for a share of `count` subjects."""
    extra = quantile**2 / count
    half = math.sqrt(extra * value * (1 - value) + extra**2 / 4)
    low, high = ((value + extra / 2 + sign * half) / (1 + extra) for sign in (-1, 1))
    return max(0.0, min(value, low)), min(1.0, max(value, high))


def student(design: Design) -> float:
    """The quantile that takes the place of `Z` when the variance is estimated from the groups."""
    return float(stdtrit(max(1.0, design.freedom), 0.975))


def interval(value: float, variance: float, metric: Metric, design: Design) -> tuple[float, float]:
    """A score interval like Wilson's, with Student's quantile for the design's degrees of freedom.

    The variance is taken to shrink towards the ends of the metric's range, as that of a share does.
    A few subjects can agree by chance, so a metric from 0 to 1 is given at least a usual variance.
    That is a share's, or for a mean over classes a third of it, as a guess's AUROC has.
    """
    reach = student(design) * math.sqrt(variance)
    if math.isinf(metric.ceiling):
        factor = math.exp(2 * math.asinh(reach / max(value, 1e-12) / 2))
        return value / factor, value * factor
    least = Z / math.sqrt(design.effective_subjects * (3 if metric.averages_classes else 1))
    spread = math.sqrt(value * (1 - value))
    return wilson(value, 1, max(least, reach / spread if spread > 1e-4 else 0))


def paired_interval(a: Estimate, b: Estimate, x: Array, y: Array) -> tuple[float, float]:
    """The interval of b less a, by squaring and adding their own intervals, as Newcombe's is.

    `x` and `y` are paired samples that vary as the two scores do, and give their correlation. The
    result is no wider than the two intervals allow, so it stays within the metric's range.
    """
    varies = min(np.ptp(x), np.ptp(y)) > 1e-9
    correlation = float(np.corrcoef(x, y)[0, 1]) if varies else 0.0

    def reach(up: Estimate, down: Estimate) -> float:
        rise, fall = up.interval[1] - up.value, down.value - down.interval[0]
        return math.sqrt(abs(rise**2 + fall**2 - 2 * correlation * rise * fall))

    return b.value - a.value - reach(a, b), b.value - a.value + reach(b, a)
