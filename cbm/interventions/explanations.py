"""Why a model answered as it did, in the calibrated log-odds of a class against the rest.

There are G concepts, in K columns, and C classes.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.interventions.bottleneck import Bottleneck, Ensemble, calibrated

_STEPS = 128
_EFFECT_SUBJECTS = 64
_FLOOR = 1e-30


def contributions(ensemble: Ensemble, known: Array | None, target: int) -> tuple[float, Array]:
    """One subject's baseline and contributions, which sum to the log-odds of `target`.

    There is one for each concept, and then one for each clinical variable. They are integrated
    gradients from the training subjects' mean to the subject's own values. For one linear head and
    two classes that is exactly weight × (value − mean).
    """
    # The first point is the baseline, and the others are the middles of the steps.
    along = torch.cat([torch.zeros(1), (torch.arange(_STEPS) + 0.5) / _STEPS])[:, None]
    paths, gaps = [], []
    for member in ensemble.members:
        mean = functional.pad(member.mean_inputs(), (0, member.head.variables))
        gaps.append(torch.cat([member.inputs(known), member.variables], 1) - mean)
        paths.append((mean + along * gaps[-1]).requires_grad_())
    with torch.enable_grad():
        log_odds = _head_log_odds(ensemble, paths, known)[:, target]
        gradients = torch.autograd.grad(log_odds[1:].mean(), paths)
    columns = sum((g.sum(0) * gap[0]).double() for g, gap in zip(gradients, gaps, strict=True))
    widths = [len(own.columns) for own in (*ensemble.schema.concepts, *ensemble.schema.variables)]
    shares = np.add.reduceat(np.asarray(columns), np.cumsum([0, *widths[:-1]]))
    answer = float(_log_odds(torch.from_numpy(ensemble.predict(known).classes))[0, target])
    baseline, sizes = float(log_odds[0].detach()), np.abs(shares)
    if not sizes.any():
        return answer, shares
    # The sum's own error, and the effect of CBM-AR's sampling, are shared out by size.
    return baseline, shares + (answer - baseline - shares.sum()) * sizes / sizes.sum()


def expected_shifts(ensemble: Ensemble, known: Array) -> Array:
    """[G] how far one subject's class probabilities are expected to move if a concept is checked.

    Each value weighs by its predicted probability. A continuous concept is tried one typical
    prediction error to either side.
    """
    now, schema = ensemble.predict(known), ensemble.schema
    errors = np.mean([member.scale.errors for member in ensemble.members], 0)
    rows, weights, owners = [], [], []
    for owner, (concept, columns) in enumerate(zip(schema.concepts, schema.slices, strict=True)):
        p = now.concepts[0, columns]
        if concept.kind == "continuous":
            values, chances = p + np.array([[-1], [1]]) * errors[columns], np.ones(2)
        elif concept.kind == "binary":
            values, chances = np.array([[0], [1]]), np.hstack([1 - p, p])
        else:
            values, chances = np.eye(len(p)), p + _FLOOR
        rows.append(np.tile(known, (len(values), 1)))
        rows[-1][:, columns] = values
        weights += list(chances / chances.sum())
        owners += [owner] * len(values)
    answers = ensemble.of(np.zeros(len(owners), int)).predict(np.vstack(rows)).classes
    return np.bincount(owners, np.abs(answers - now.classes).sum(1) / 2 * weights)


@torch.no_grad()
def effects(ensemble: Ensemble) -> Array:
    """[K + T, C] the mean change in log-odds for each column, as `list_effects` words it.

    The concepts' columns come first, and then those of any clinical variables.
    """
    count, schema = len(ensemble.members[0].logits.concepts), ensemble.schema
    ensemble = ensemble.of(evenly_spaced(count))
    predicted = [torch.cat([own.inputs(None), own.variables], 1) for own in ensemble.members]
    both = schema.model_copy(update={"concepts": (*schema.concepts, *schema.variables)})

    def mean_log_odds(columns: slice, values: Array) -> Array:
        known = np.full(len(both.columns), np.nan)
        known[columns] = values
        given = [_as_read(member, known) for member in ensemble.members]
        inputs = [own.where(~own.isnan(), rest) for own, rest in zip(given, predicted, strict=True)]
        return _head_log_odds(ensemble, inputs).mean(0).numpy()

    found, first = [], ensemble.members[0]
    centre, spread = first.scale.centre, first.scale.spread
    if (scaler := first.head.scaler) is not None:
        # A skewed variable's step must lie within its range, where the head still follows it.
        half = (0.5 / scaler.gain).nan_to_num(posinf=0)
        middle = scaler.centre.clamp(scaler.low + half, scaler.high - half)
        centre, spread = centre + middle[0, 0].tolist(), spread + (2 * half[0, 0]).tolist()
    for concept, columns in zip(both.concepts, both.slices, strict=True):
        if concept.kind == "categorical":
            each = np.stack([mean_log_odds(columns, row) for row in np.eye(len(concept.values))])
            found += list((each - each.mean(0)) * len(each) / max(1, len(each) - 1))
            continue
        ends = np.array([0.0, 1.0])
        if concept.kind == "continuous":
            ends = centre[columns.start] + (ends - 0.5) * spread[columns.start]
        found.append(mean_log_odds(columns, ends[1]) - mean_log_odds(columns, ends[0]))
    return np.stack(found)


def _as_read(member: Bottleneck, known: Array) -> Tensor:
    """Concepts and variables [K + T] as the head reads them, and NaN where they are NaN."""
    concepts, others = np.split(known, [len(member.schema.columns)])
    variables = torch.tensor(others, dtype=torch.float32)
    if member.head.scaler is not None:
        variables = variables.where(variables.isnan(), member.head.scaler(variables)[0, 0])
    return torch.cat([member.as_inputs(concepts), variables])


def evenly_spaced(count: int) -> Array:
    """The subjects, out of `count`, that effects are averaged over."""
    return np.linspace(0, count - 1, min(count, _EFFECT_SUBJECTS)).round().astype(int)


def _head_log_odds(
    ensemble: Ensemble, inputs: Sequence[Tensor], known: Array | None = None
) -> Tensor:
    """[n, C] what `Ensemble.predict` computes, from each member's inputs, with gradients."""
    each, given = [], None if known is None else torch.tensor(known)
    for member, values in zip(ensemble.members, inputs, strict=True):
        logs = member.class_logits(values).double().log_softmax(-1)
        each.append(calibrated(logs, ensemble.decision, given))
    return _log_odds(torch.stack(each).mean(0))


def _log_odds(probabilities: Tensor) -> Tensor:
    """The rest is summed, since 1 − p would be 0 for a confident answer."""
    p = probabilities.double()
    rest = p @ (1 - torch.eye(p.shape[-1], dtype=p.dtype))
    return (p + _FLOOR).log() - (rest + _FLOOR).log()
