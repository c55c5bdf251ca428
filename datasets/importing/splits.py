"""Which split and which given fold each subject is in."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from natsort import natsorted

from cbmtune.cluster.errors import UserError
from cbmtune.datasets.folds import classes_by_group, rarest_class
from cbmtune.datasets.format.manifest import digest, is_sealed
from cbmtune.datasets.importing.cells import Cells
from cbmtune.datasets.importing.cohort import Subject, join_groups
from cbmtune.datasets.threads import in_threads
from cbmtune.datasets.words import some

_USUAL_NAMES = {
    **dict.fromkeys(["train", "training", "development", "all"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing", "holdout", "hold-out", "held-out", "hold out"], "test"),
}


def given_splits(cells: Cells) -> list[str]:
    """Each subject's split. Unless the names show which to seal, nothing is guessed."""

    def name(word: str) -> str:
        return _USUAL_NAMES.get(word, word)

    splits = [name(word) for word in required(cells, cells.agreed(name), "split")]
    names = list(dict.fromkeys(splits))
    if not any(map(is_sealed, names)) and not set(names) <= {"train", "val"}:
        raise UserError(
            f"The splits are {some(names)}, and none is called test. Name the one that sweeps must "
            "not read 'test'; for a column, use --map 'COLUMN:OLD=test'."
        )
    return splits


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


def seal_share(subjects: Sequence[Subject], share: float, seed: int) -> list[Subject]:
    """Move about this share of each class to the test split, by whole groups.

    Copies of a file tie their subjects together first, so that they land on one side.
    """
    roots = join_groups(in_threads(_ties, subjects))
    groups = np.unique(roots, return_inverse=True)[1]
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


def _ties(subject: Subject) -> list[str | bytes]:
    ties: list[str | bytes] = [subject.group]
    for source in subject.sources:
        try:
            with source.image.path.open("rb") as file:
                ties.append(hashlib.file_digest(file, "sha256").digest())
        except OSError:
            continue  # Preparing the image reports it.
    return ties
