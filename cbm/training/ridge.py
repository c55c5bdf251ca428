"""Ridge regression to many targets, with exact leave-group-out predictions.

One eigendecomposition gives every penalty's fit and its held-out predictions, which choose the
penalty. Rows are read in chunks, so memory does not grow with the number of subjects.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.layers import stream
from cbmtune.cbm.training.linear import Affine

_PENALTIES = np.logspace(-2, 2, 9).tolist()
"""For standardised features that are scaled to a mean square norm of 1."""
_CHUNK = 4096
_HELD_OUT, _FEWEST_GROUPS = 8192, 5
"""Held-out predictions are made for about so many subjects, from at least so many groups."""
_OWN_PENALTY = 2000
"""With so many subjects each target chooses its penalty. With fewer, that choice would be noise."""
_MOSTLY_KNOWN = 0.9
_WORK = 2e10
"""The multiplications to spend on separate fits for targets with missing values."""


@dataclass(frozen=True)
class RidgeFit:
    model: Affine
    sample: Array
    """Places among the training subjects."""
    held_out: Array
    """[sample, K] predictions from a fit without the subject's group."""


def fit_ridge(rows: Array, subjects: Array, targets: Array, groups: Array) -> RidgeFit:
    """From `rows[subjects]` to `targets` [n, K], which are NaN where missing."""
    groups = np.unique(groups, return_inverse=True)[1]
    sample, known = _sample(groups), ~np.isnan(targets)
    weight, bias = np.zeros((rows.shape[1], known.shape[1])), np.zeros(known.shape[1])
    held_out = np.zeros((len(sample), known.shape[1]))
    for chosen, columns in _patterns(known, rows.shape[1]):
        inside, own = chosen[sample], np.cumsum(chosen) - 1
        fit = _fit(
            rows, subjects[chosen], targets[chosen][:, columns], groups[chosen], own[sample[inside]]
        )
        weight[:, columns], bias[columns] = fit.model.weight, fit.model.bias
        held_out[np.ix_(inside, columns)] = fit.held_out
        held_out[np.ix_(~inside, columns)] = fit.model(rows[subjects[sample[~inside]]])
    return RidgeFit(Affine(weight, bias), sample, held_out)


def principal_axes(chunks: Iterable[Tensor], rows: int) -> tuple[Tensor, Tensor]:
    """The eigenvalues [r] of XᵀX in rising order and its eigenvectors [D, r], without the null."""
    chunks = iter(chunks)
    x = next(chunks)
    if wide := rows < x.shape[1]:
        x = torch.cat([x, *chunks])
    gram = x @ x.T if wide else x.T @ x
    for chunk in chunks:
        gram.addmm_(chunk.T, chunk)
    values, vectors = torch.linalg.eigh(gram)
    kept = values > 1e-7 * values[-1].clamp(min=1e-6)
    values, vectors = values[kept], vectors[:, kept]
    return values, x.T @ (vectors / values.sqrt()) if wide else vectors


def _sample(groups: Array) -> Array:
    order = stream((), "held out").permutation(groups.max() + 1)
    count = np.searchsorted(np.bincount(groups)[order].cumsum(), _HELD_OUT) + 1
    return np.flatnonzero(np.isin(groups, order[: max(count, _FEWEST_GROUPS)]))


def _patterns(known: Array, width: int) -> Iterator[tuple[Array, Array]]:
    """The subjects and the columns of each fit.

    Columns that miss the same subjects are fitted on the others alone, the sparsest first. Once
    that would take long, or where few are missing, they share one fit with gaps at their mean.
    """
    shared, work = known.sum(0) > 0, 0.0
    for column in np.argsort(known.sum(0), kind="stable"):
        chosen, count = known[:, column], int(known[:, column].sum())
        if shared[column] and 1 < count < _MOSTLY_KNOWN * len(known):
            if (work := work + count * width * min(count, width)) > _WORK:
                break
            alike = (known == chosen[:, None]).all(0)
            shared &= ~alike
            yield chosen, np.flatnonzero(alike)
    if shared.any():
        yield np.ones(len(known), bool), np.flatnonzero(shared)


def _fit(rows: Array, subjects: Array, targets: Array, groups: Array, sample: Array) -> RidgeFit:
    count, known = len(subjects), torch.from_numpy(~np.isnan(targets[sample]))
    centre = np.nanmean(targets, 0, dtype=float)
    y = torch.tensor(np.nan_to_num(targets - centre), dtype=torch.float32)
    mean, gain = _moments(rows, subjects)

    def chunks(chosen: Array) -> Iterator[Tensor]:
        return (chunk.sub_(mean).mul_(gain) for chunk in _chunks(rows, chosen))

    values, axes = principal_axes(chunks(subjects), count)
    products = [x.T @ own for x, own in zip(chunks(subjects), y.split(_CHUNK), strict=True)]
    along = axes.T @ torch.stack(products).sum(0)
    z = torch.cat([x @ axes for x in chunks(subjects[sample])])
    with_intercept = torch.cat([z, torch.ones(len(z), 1)], 1)
    own = groups[sample] if len(np.unique(groups)) > 1 else sample
    buckets = [(each, with_intercept[each]) for each in _by_size(own)]
    truth, variances = y[sample], y.square().mean(0) + 1e-12

    def held_out(penalty: float) -> tuple[Tensor, Tensor, Tensor]:
        shrink = 1 / (values + penalty)
        residuals = truth - z @ (weight := along * shrink[:, None])
        leverage = torch.cat([shrink, torch.tensor([1 / count])])
        for members, x in buckets:
            # A group's absence moves the mean against it, which would make noise look harmful.
            moved = truth[members].sum(1, keepdim=True) / max(1, count - members.shape[1])
            residuals[members] = _without_group(x * leverage.sqrt(), residuals[members]) - moved
        errors = (residuals.square() * known).sum(0, keepdim=True) / variances
        return errors.nan_to_num(torch.inf, torch.inf), truth - residuals, weight

    penalties = _PENALTIES[::-1] if count > 1 else _PENALTIES[-1:]
    errors, *found = map(torch.stack, zip(*map(held_out, penalties), strict=True))
    best = (errors if len(sample) >= _OWN_PENALTY else errors.sum(2, True)).argmin(0, True)
    predicted, weight = (each.take_along_dim(best, 0)[0] for each in found)
    weight = (axes @ weight * gain[:, None]).double()
    model = Affine(weight.numpy(), centre - (mean.double() @ weight).numpy())
    return RidgeFit(model, sample, predicted.nan_to_num(0, 0, 0).numpy() + centre)


def _chunks(rows: Array, subjects: Array) -> Iterator[Tensor]:
    for part in np.split(subjects, range(_CHUNK, len(subjects), _CHUNK)):
        yield torch.from_numpy(rows[part]).float()


def _moments(rows: Array, subjects: Array) -> tuple[Tensor, Tensor]:
    """The mean, and the gain that standardises. A floor keeps near-constant features small."""
    mean = torch.stack([x.sum(0) for x in _chunks(rows, subjects)]).sum(0) / len(subjects)
    squares = torch.stack([x.sub_(mean).square_().sum(0) for x in _chunks(rows, subjects)])
    spread = (squares.sum(0) / len(subjects)).sqrt()
    floor = 0.1 * float(spread.mean()) or 1.0
    return mean, 1 / (spread.clamp(min=floor) * len(mean) ** 0.5)


def _by_size(groups: Array) -> Iterator[Tensor]:
    """[groups, size] the members of all groups of one size."""
    order = np.argsort(groups, kind="stable")
    _, starts, sizes = np.unique(groups[order], return_index=True, return_counts=True)
    for size in np.unique(sizes):
        yield torch.from_numpy(order[starts[sizes == size, None] + np.arange(size)])


def _without_group(x: Tensor, residuals: Tensor) -> Tensor:
    """(I − XXᵀ)⁻¹ e for each group [G, size, ...], solved in the smaller dimension."""
    _, size, width = x.shape
    if size <= width:
        return torch.linalg.solve_ex(torch.eye(size) - x @ x.mT, residuals)[0]  # type: ignore[no-any-return]
    inner = torch.linalg.solve_ex(torch.eye(width) - x.mT @ x, x.mT @ residuals)[0]
    return residuals.baddbmm(x, inner)
