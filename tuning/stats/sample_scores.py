"""Every metric of a fixed model on one sample, each with its 95% interval."""

import math
from collections.abc import Mapping

import numpy as np

from cbmtune.cbm.evaluation.metrics import METRICS, Array, Measured, Metric
from cbmtune.cbm.evaluation.scoring import CONCEPT_METRICS, Scorer
from cbmtune.tuning.stats.design import Design
from cbmtune.tuning.stats.intervals import Estimate, interval


def estimates(
    measured: Mapping[str, Measured], scorer: Scorer, groups: Array
) -> dict[str, Estimate]:
    """For what a scorer with a single fold has measured. `groups` [n] are of that fold."""
    labels, everyone = scorer.labels[scorer.subjects[0]], [np.arange(len(groups))]
    designs: dict[tuple[bool, bool], Design] = {}

    def design(metric: Metric, of_concepts: bool) -> Design:
        if not of_concepts:
            return Design.of(metric, labels, scorer.classes, groups, everyone)
        sides = (
            scorer.sides[0] if metric.averages_classes else scorer.sides[0].max(0, keepdims=True)
        )
        return Design(sides, scorer.weights, labels, groups, everyone)

    found = {}
    for name, own in measured.items():
        metric = (METRICS | CONCEPT_METRICS)[name]
        kind = metric.averages_classes, name in CONCEPT_METRICS
        if kind not in designs:
            designs[kind] = design(metric, kind[1])
        found[name] = estimate(own, metric, designs[kind])
    return found


def estimate(measured: Measured, metric: Metric, design: Design) -> Estimate:
    """A lone positive or a lone group cannot show its variance, and so gives no interval."""
    value = min(float(measured.value), metric.ceiling)
    if math.isnan(value) or design.effective_groups < 1.001:
        return Estimate(value)
    variance = ((design.members @ measured.influence) ** 2).sum() / max(1 - design.leverage, 1e-3)
    return Estimate(value, interval(value, float(variance), metric, design))
