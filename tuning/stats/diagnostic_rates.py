"""One class against the rest: the rates of a diagnostic test, with 95% intervals."""

import math

import numpy as np

from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.tuning.stats.design import Design
from cbmtune.tuning.stats.intervals import Estimate, Z, student, wilson


def called_rates(truth: Array, called: Array, groups: Array) -> dict[str, Estimate]:
    """From who has the class and who was given it [n]."""
    among = {"sensitivity": truth, "specificity": ~truth, "ppv": called, "npv": ~called}
    return {name: share((truth == called)[own], groups[own]) for name, own in among.items()}


def share(hits: Array, groups: Array) -> Estimate:
    """With Wilson's interval, which unlike a bootstrap's stays wide when all are hits."""
    if not len(hits):
        return Estimate(math.nan)
    return Estimate(float(hits.mean()), wilson(float(hits.mean()), _effective_count(hits, groups)))


def sensitivity_at(specificity: float, truth: Array, scores: Array, groups: Array) -> Estimate:
    """The best sensitivity with at least this specificity, on the ROC curve.

    The interval adds, in quadrature, the doubt about where the threshold lies to that of `share`.
    """
    if truth.all() or not truth.any():
        return Estimate(math.nan)
    positives, negatives = scores[truth], scores[~truth]
    cuts, n = np.r_[-np.inf, np.sort(negatives), np.inf], len(negatives)
    cut = cuts[math.ceil(round(specificity * n, 6))]
    found = share(positives > cut, groups[truth])
    lax, strict = wilson(specificity, _effective_count(negatives <= cut, groups[~truth]))
    # The true threshold may lie beyond every one of a few negatives.
    ends = cuts[math.ceil(strict * (n + 1))], cuts[math.floor(lax * (n + 1))]
    below, above = (
        math.hypot(own - found.value, (positives > end).mean() - found.value)
        for own, end in zip(found.interval, ends, strict=True)
    )
    return Estimate(found.value, (max(0.0, found.value - below), min(1.0, found.value + above)))


def _effective_count(hits: Array, groups: Array) -> float:
    """The subjects, discounted as far as those of a group are alike (Korn and Graubard).

    It is never less than if each group counted as one subject.
    """
    n, value = len(hits), hits.mean()
    design = Design.of_subjects(hits.astype(int), groups)
    variance = ((design.members @ (hits - value)) ** 2).sum() / n**2
    if not variance or design.leverage > 0.999:
        return design.effective_groups
    count = value * (1 - value) / variance * (1 - design.leverage) * (Z / student(design)) ** 2
    return float(max(design.effective_groups, min(n, count)))
