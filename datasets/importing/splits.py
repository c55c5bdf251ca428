"""Which split and which given fold each subject is in."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from natsort import natsorted

from cbmtune.cluster.errors import UserError
from cbmtune.datasets.format.manifest import digest
from cbmtune.datasets.groups import Indices, classes_by_group, connected, rarest_class, tied_pairs
from cbmtune.datasets.importing.cells import Cells
from cbmtune.datasets.importing.cohort import Subject
from cbmtune.datasets.importing.split_names import is_for_development, is_sealed, usual_name

_HOLDOUT = ("holdout", "hold-out", "held-out", "hold out")


def given_splits(cells: Cells, way_out: str) -> list[str]:
    """Each subject's split. A name that does not show whether to seal it is refused.

    `way_out` says how to rename the split `{old}` to `{new}`.
    """
    words = required(cells, cells.agreed(usual_name), "split")
    names = {word: usual_name(word) for word in dict.fromkeys(words)}
    for word, name in names.items():
        if not is_sealed(name) and not is_for_development(name):
            old = cells.spelling[word]
            sealed = f"test {old}" if is_sealed(f"test {word}") else "test"
            train, test = (way_out.format(old=old, new=new) for new in ("train", sealed))
            raise UserError(
                f"{cells.place(word)}, which does not say whether sweeps may train on it. "
                f"If they may, use {train}. To seal it, use {test}."
            )
    if "test" not in names.values():
        names |= {word: "test" for word in names if word in _HOLDOUT}
    return [names[word] for word in words]


def given_folds(cells: Cells, splits: Sequence[str]) -> list[int]:
    """Each subject's fold from 0, and -1 for test subjects, which need none."""
    words = cells.agreed()
    searched = [at for at, split in enumerate(splits) if not is_sealed(split)]
    members = [cells.members[at] for at in searched]
    names = required(replace(cells, members=members), [words[at] for at in searched], "fold")
    number = {name: at for at, name in enumerate(natsorted(set(names)))}
    folds = dict(zip(searched, map(number.__getitem__, names), strict=True))
    return [folds.get(at, -1) for at in range(len(splits))]


def required(cells: Cells, words: Sequence[str | None], role: str) -> list[str]:
    """The subjects' words, none of which may be blank."""
    for word, rows in zip(words, cells.members, strict=True):
        if not word:
            raise UserError(
                f"{cells.places[rows[0]]} has no {cells.name}, so no {role}. Fill it in."
            )
    return list(filter(None, words))


def seal_share(
    subjects: Sequence[Subject], sharing: Indices, share: float, seed: int
) -> list[Subject]:
    """Move about this share of each class to the test split, by whole groups.

    `sharing` holds the pairs of subjects that share an image, which land on one side.
    """
    given = tied_pairs([subject.group] for subject in subjects)
    groups = np.unique(connected(len(subjects), given, sharing), return_inverse=True)[1]
    labels = np.array([subject.label for subject in subjects])
    strata = rarest_class(classes_by_group(labels, groups, labels.max() + 1))
    members = defaultdict(list)
    for subject, group in zip(subjects, groups.tolist(), strict=True):
        members[group].append(subject.id.casefold())

    wanted = share * np.bincount(strata[groups])
    sealed = set()
    for group in sorted(members, key=lambda group: digest(seed, min(members[group]))):
        if len(members[group]) / 2 <= wanted[strata[group]]:
            wanted[strata[group]] -= len(members[group])
            sealed.add(group)
    if not 0 < len(sealed) < len(members):
        raise UserError(
            f"--test {share} of {len(members)} group(s) leaves one side empty. Change the share."
        )
    return [
        replace(subject, split="test", fold=-1) if group in sealed else subject
        for subject, group in zip(subjects, groups.tolist(), strict=True)
    ]
