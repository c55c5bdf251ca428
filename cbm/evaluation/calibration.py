"""Calibration of a model's probabilities, and its threshold, fitted to out-of-fold predictions."""

import math
from typing import Literal

import numpy as np
from pydantic import Field
from scipy.special import log_softmax, softmax

from cbmtune.cbm.evaluation.metrics import METRICS, Answers, Array, Measured
from cbmtune.datasets.schema import Frozen

OF_LABELS = ("accuracy", "balanced_accuracy", "macro_f1")
"""The metrics that count called labels, and so depend on a threshold."""
FLOOR = 1e-12
_LEAST_SLOPE = 0.01
"""Above 0, so that calibration never reverses or flattens the order of two-class answers."""
_LEAST_GAIN = 0.01
"""A calibration that fades makes a correction move every reason, so it must gain this log loss."""


class Aim(Frozen):
    """A rate that the threshold must reach."""

    rate: Literal["sensitivity", "specificity"]
    value: float = Field(gt=0, le=1)


class Calibration(Frozen):
    """softmax(slope × log p + offsets): a temperature, and a bias that undoes class weights.

    With two classes this is Platt scaling.
    """

    slope: float
    offsets: tuple[float, ...]

    def __call__(self, probabilities: Array) -> Array:
        return np.asarray(softmax(self.slope * _logs(probabilities) + self.offsets, -1))

    @classmethod
    def fit(cls, probabilities: Array, labels: Array) -> "Calibration":
        """By maximum likelihood. Platt's soft targets keep it finite when no answer is wrong."""
        from scipy.optimize import minimize

        logs, classes = _logs(probabilities), probabilities.shape[1]
        smoothing = 1 / (np.bincount(labels)[labels, None] + 2)
        targets = np.where(
            np.eye(classes, dtype=bool)[labels], 1 - smoothing, smoothing / (classes - 1)
        )

        def loss(x: Array) -> tuple[float, Array]:
            fitted = log_softmax(x[0] * logs + x[1:], -1)
            excess = np.exp(fitted) - targets
            return -np.vdot(targets, fitted), np.hstack([np.vdot(excess, logs), excess.sum(0)])

        bounds = [(_LEAST_SLOPE, None)] + [(None, None)] * classes
        slope, *offsets = minimize(loss, np.eye(1 + classes)[0], jac=True, bounds=bounds).x.tolist()
        return cls(slope=slope, offsets=tuple(offsets))


class Calibrator(Frozen):
    """The default, with nothing learnt, gives raw probabilities and the likeliest class."""

    calibration: Calibration | None = None
    threshold: float | None = None
    """Of two classes, the positive one is called from this calibrated probability up."""
    aim: Aim | None = None
    fades: bool = False
    """Whether the calibration counts only by the share of the concepts that are not set. It was
    fitted to predicted concepts, and would spoil a model that answers well from corrected ones."""

    @classmethod
    def fit(
        cls, probabilities: Array, labels: Array, aim: Aim | None = None, fades: bool = False
    ) -> "Calibrator":
        """Without an aim, the threshold is the prevalence of the positive class.

        For calibrated probabilities that maximises sensitivity plus specificity, and it varies
        less from sample to sample than the best point of an ROC curve does.
        """
        calibration = Calibration.fit(probabilities, labels)
        both = np.stack([probabilities, calibration(probabilities)])
        before, after = METRICS["log_loss"](labels, both).value
        if fades and before - after < _LEAST_GAIN:
            calibration = Calibration(slope=1, offsets=(0,) * probabilities.shape[1])
        if probabilities.shape[1] > 2:
            return cls(calibration=calibration, fades=fades)
        scores = calibration(probabilities)[:, 1]
        threshold = _reaching(aim, scores, labels) if aim else float(labels.mean())
        return cls(calibration=calibration, threshold=threshold, aim=aim, fades=fades)

    def calibrated(self, probabilities: Array) -> Array:
        return self.calibration(probabilities) if self.calibration else probabilities

    def labels(self, calibrated: Array) -> Array:
        """[...] the class that is called, from probabilities [..., C]."""
        if self.threshold is None:
            return np.asarray(calibrated.argmax(-1))
        return (calibrated[..., 1] >= self.threshold).astype(int)

    def measure(
        self, metric: str, labels: Array, calibrated: Array, influence: bool = True
    ) -> Measured:
        """A metric of probabilities [..., n, C]. One that counts labels takes them as called."""
        if metric in OF_LABELS:
            calibrated = np.eye(calibrated.shape[-1])[self.labels(calibrated)]
        return METRICS[metric].measure(Answers(labels, calibrated), influence)


def _reaching(aim: Aim, scores: Array, labels: Array) -> float:
    """The threshold midway between the last score that the aim needs and the next one."""
    sign, own = (1, labels == 0) if aim.rate == "specificity" else (-1, labels == 1)
    needed = max(1, math.ceil(round(aim.value * own.sum(), 6)))
    last = np.sort(sign * scores[own])[needed - 1]
    beyond = np.min(sign * scores, where=sign * scores > last, initial=max(sign, 0))
    return float(sign * (last + beyond) / 2)


def _logs(probabilities: Array) -> Array:
    return np.asarray(np.log(np.maximum(probabilities.astype(float), FLOOR)))
