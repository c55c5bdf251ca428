"""Stratified folds that keep every group whole."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cbmtune.cluster.errors import UserError
from cbmtune.datasets.dataset import Dataset, open_dataset
from cbmtune.datasets.groups import classes_by_group, rarest_class, straddling

# StratifiedGroupKFold spends a fraction of a millisecond on each group and fold. Beyond this many
# groups, dealing them out by their rarest class balances as well and takes no time.
_MANY_GROUPS = 2000
_ENOUGH_TO_VALIDATE = 500
"""A validation split of fewer subjects is too noisy to take the place of folds."""


@dataclass(frozen=True)
class Folds:
    """The subject indices of each validation fold. `withheld` subjects are in no part of any."""

    subjects: int
    validation: list[NDArray[np.int64]]
    withheld: NDArray[np.int64]

    @classmethod
    def of(cls, subjects: int, validation: Sequence[ArrayLike], withheld: ArrayLike = ()) -> Self:
        parts = [np.asarray(part, np.int64) for part in validation]
        return cls(subjects, parts, np.asarray(withheld, np.int64))

    def training(self, fold: int) -> NDArray[np.int64]:
        return np.delete(np.arange(self.subjects), np.append(self.validation[fold], self.withheld))

    def plain(self) -> dict[str, Any]:
        """The arguments of `of`, as JSON data."""
        return {
            "subjects": self.subjects,
            "validation": [fold.tolist() for fold in self.validation],
            "withheld": self.withheld.tolist(),
        }

    def only(self, fold: int) -> "Folds":
        return Folds(self.subjects, [self.validation[fold]], self.withheld)

    def inner(self, dataset: Dataset, fold: int, count: int, seed: int) -> "Folds":
        """The inner folds for nested cross-validation: the other given folds, or else new ones."""
        training, kept = self.training(fold), np.zeros(self.subjects, bool)
        kept[training] = True
        if dataset.given_folds is not None and len(self.validation) > 2:
            parts = self.validation[:fold] + self.validation[fold + 1 :]
        else:
            within = replace(dataset.where(kept), given_folds=None)
            parts = [training[part] for part in validation_sets(within, count, seed)]
        return Folds.of(self.subjects, parts, np.flatnonzero(~kept))


def given_validation(dataset: Dataset) -> Folds | None:
    """A large validation split as the only fold. Subjects that share its groups are withheld."""
    if "val" not in dataset.split_names or dataset.given_folds is not None:
        return None
    held = np.isin(dataset.ids, open_dataset(dataset.uri, "val").ids)
    if not _ENOUGH_TO_VALIDATE <= held.sum() <= len(dataset) / 2:
        return None
    related = np.isin(dataset.groups, dataset.groups[held]) & ~held
    return Folds.of(len(dataset), [np.flatnonzero(held)], np.flatnonzero(related))


def draw_folds(dataset: Dataset, folds: int, seed: int) -> NDArray[np.int64]:
    """Each subject's fold [N]: the data set's own if it has them, and otherwise drawn."""
    groups = np.unique(dataset.groups, return_inverse=True)[1]
    if dataset.given_folds is not None:
        _check_given(dataset, dataset.given_folds, groups)
        return dataset.given_folds
    if folds < 2:
        raise UserError(f"folds is {folds}, and cross-validation needs at least 2.")
    holds = classes_by_group(dataset.labels, groups, len(dataset.schema.classes))
    for name, count in zip(dataset.schema.classes, holds.sum(axis=0), strict=True):
        if count < folds:
            raise UserError(
                f"Class '{name}' of {dataset.uri} occurs in {count} group(s), too few for {folds} "
                "folds. Lower `folds`, or import again with --class to merge or leave out classes."
            )
    if len(holds) < len(dataset) and len(holds) <= _MANY_GROUPS:
        drawn = _balanced(dataset.labels, groups, folds, seed)
        if classes_by_group(dataset.labels, drawn, holds.shape[1]).all():
            return drawn
    # Dealt like cards, class by class. Importing scikit-learn for this would take seconds.
    order = np.lexsort((np.random.default_rng(seed).random(len(holds)), rarest_class(holds)))
    return (np.argsort(order) % folds)[groups]


def validation_sets(
    dataset: Dataset, folds: int, seed: int, repeats: int = 1, holdout: float | None = None
) -> list[NDArray[np.int64]]:
    """Each fold's validation subjects, over several draws of the folds.

    With `holdout`, each fold is instead its own draw of that share of the subjects (Monte Carlo).
    """
    if dataset.given_folds is not None and (repeats > 1 or holdout):
        raise UserError(
            f"{dataset.uri} brings its own folds, so `repeats` and `holdout` cannot apply."
        )
    seeds = [seed + 2**31 * draw for draw in range(repeats * (folds if holdout else 1))]
    if holdout is None:
        drawn = [draw_folds(dataset, folds, own) for own in seeds]
        return [np.flatnonzero(each == fold) for each in drawn for fold in range(each.max() + 1)]
    share = Fraction(holdout).limit_denominator(20)
    drawn = [draw_folds(dataset, share.denominator, own) for own in seeds]
    return [np.flatnonzero(each < share.numerator) for each in drawn]


def _balanced(
    labels: NDArray[np.int64], groups: NDArray[np.int64], folds: int, seed: int
) -> NDArray[np.int64]:
    from sklearn.model_selection import StratifiedGroupKFold

    splitter = StratifiedGroupKFold(folds, shuffle=True, random_state=seed % (2**32 - 5))
    drawn = np.empty(len(labels), np.int64)
    # A stratum may be small although its class is not, when it shares groups with a rarer one.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        for fold, (_, members) in enumerate(splitter.split(labels, labels, groups)):
            drawn[members] = fold
    return drawn


def _check_given(dataset: Dataset, given: NDArray[np.int64], groups: NDArray[np.int64]) -> None:
    if not given.any():
        raise UserError(f"{dataset.uri} has one fold only. Import it with more, or without --fold.")
    if pairs := straddling(groups.tolist(), given.tolist()):
        one, other = dataset.ids[list(pairs[0])]
        raise UserError(
            f"The folds of {dataset.uri} separate '{one}' and '{other}', which share a group or "
            "an image. Put them in one fold, or import without --fold."
        )
