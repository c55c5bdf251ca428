"""From a table and a recipe to a cohort, accounting for every row that is left out."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from cbmtune.cluster.errors import UserError, nearest
from cbmtune.datasets.importing.cells import Cells, Members
from cbmtune.datasets.importing.classes import found_classes, named_classes
from cbmtune.datasets.importing.cohort import Cohort, Finding, Subject, finding, join_groups
from cbmtune.datasets.importing.concepts import Encoded, encode_column
from cbmtune.datasets.importing.kept_columns import kept_columns
from cbmtune.datasets.importing.matching import match_files
from cbmtune.datasets.importing.patterns import Pattern
from cbmtune.datasets.importing.recipe import Recipe
from cbmtune.datasets.importing.splits import given_folds, given_splits, required, seal_share
from cbmtune.datasets.schema import Schema
from cbmtune.datasets.spreadsheet.tables import PATIENT_COLUMN, Table
from cbmtune.datasets.words import fold, tidy


def build_cohort(table: Table, recipe: Recipe) -> Cohort:
    _check_roles(table, recipe)
    everyone, findings = _identify(table, recipe)
    class_values = [value for values in recipe.classes.values() for value in values]
    labels = Cells.read(table, recipe.label, recipe, list(everyone.values()), keep=class_values)
    labelled = _labelled(everyone, labels, recipe, findings)

    matches = match_files(table, recipe, list(labelled.values()))
    findings += matches.findings
    sources = {name: own for name, own in zip(labelled, matches.sources, strict=True) if own}
    members = [labelled[name] for name in sources]

    # Only now: a note under the table, which has no image, must not become a class or a category.
    pictured = replace(labels, members=members)
    classes = named_classes(labels, recipe.classes) if recipe.classes else found_classes(pictured)
    words = pictured.agreed(classes.of_word.get)
    encoded = [
        encode_column(Cells.read(table, name, recipe, members), recipe) for name in recipe.concepts
    ]
    findings += _oddities(labels, encoded)

    splits = _splits(table, recipe, members)
    groups, folds = list(sources), [-1] * len(members)
    if recipe.group:
        cells = Cells.read(table, recipe.group, recipe, members)
        groups = [cells.spelling[word] for word in required(cells, cells.agreed(), "group")]
    else:
        firsts, found = _patients(table, recipe, members)
        groups, findings = [groups[first] for first in firsts], findings + found
    if recipe.fold:
        folds = given_folds(Cells.read(table, recipe.fold, recipe, members), splits)
    subjects = [
        Subject(name, groups[at], classes.of_word[words[at] or ""], own, splits[at], folds[at])
        for at, (name, own) in enumerate(sources.items())
    ]
    concepts = tuple(concept for column in encoded for concept in column.concepts)
    return Cohort(
        Schema(classes=classes.names, concepts=concepts),
        seal_share(subjects, recipe.test, recipe.seed) if recipe.test else subjects,
        np.hstack([column.values for column in encoded]),
        _certainties(table, recipe, members),
        findings,
        kept_columns(table, recipe, members),
    )


def _check_roles(table: Table, recipe: Recipe) -> None:
    times = Counter(map(fold, recipe.concepts))
    if fold(recipe.label) in times:
        raise UserError(f"{recipe.label} is the label. Leave it out of --concepts.")
    if twice := [name for name in recipe.concepts if times[fold(name)] > 1]:
        raise UserError(f"--concepts names {twice[0]} twice. Name it once.")
    if sum(map(bool, (table.splits, recipe.split, recipe.test))) > 1:
        raise UserError(
            "The splits are given in more than one way. Keep one of: named tables or a public "
            "data set's own splits, --split, --test."
        )
    used = {fold(name) for name in [*recipe.wanted, *table.columns]}
    for name in recipe.columns:
        if fold(name) not in used:
            advice = nearest(name, recipe.wanted)
            raise UserError(f"There is a rule for '{name}', a column that is not used. {advice}")


def _identify(table: Table, recipe: Recipe) -> tuple[dict[str, list[int]], list[Finding]]:
    """The rows of each subject, by its id."""
    subjects: dict[str, list[int]] = defaultdict(list)
    if not recipe.id:
        seen: Counter[str] = Counter()
        columns = map(table.column, dict.fromkeys(Pattern.parse(recipe.images).columns))
        for row, cells in enumerate(zip(*columns, strict=True)):
            name = first = " ".join(map(tidy, cells))
            while name in subjects:
                seen[first] += 1
                name = f"{first} ({seen[first] + 1})"
            subjects[name] = [row]
        return subjects, []

    ids = Cells.read(table, recipe.id, recipe, [])
    for row, word in enumerate(ids.words):
        subjects[ids.spelling[word] if word else ""].append(row)
    nameless = [table.places[row] for row in subjects.pop("", [])]
    typed = table.column(recipe.id)
    spelt = ({tidy(typed[row]) for row in rows} for rows in subjects.values() if len(rows) > 1)
    return subjects, [
        *finding("no-id", f"Rows left out with no {recipe.id}", nameless),
        *finding(
            "ids-joined",
            "Ids spelt in several ways and read as one",
            (" = ".join(sorted(each)) for each in spelt if len(each) > 1),
        ),
    ]


def _labelled(
    subjects: dict[str, list[int]], labels: Cells, recipe: Recipe, findings: list[Finding]
) -> dict[str, list[int]]:
    """The subjects that have a class. The others are added to `findings`."""
    if not labels.counts:
        also = f" and a {recipe.id}" if recipe.id else ""
        raise UserError(f"No row has a {recipe.label}{also}. Check the column's name.")
    # Which values agree is settled once the classes are known; here any value will do.
    words = labels.agreed(lambda _: None)
    chosen = None
    if recipe.classes:
        chosen = named_classes(labels, recipe.classes).of_word
        words = labels.agreed(chosen.get)
        findings += finding(
            "unused-values",
            f"Values of --class that occur nowhere in {recipe.label}",
            (word for word in chosen if word not in labels.counts),
        )
    kept, unlabelled, other = {}, [], []
    for (name, rows), word in zip(subjects.items(), words, strict=True):
        if not word:
            unlabelled += [labels.places[row] for row in rows]
        elif chosen is not None and word not in chosen:
            other += [f"{labels.places[row]} ({labels.spelling[word]})" for row in rows]
        else:
            kept[name] = rows
    findings += finding("no-label", f"Rows left out with no {recipe.label}", unlabelled)
    findings += finding(
        "other-class", "Rows left out because --class does not name their class", other
    )
    return kept


def _splits(table: Table, recipe: Recipe, members: Members) -> list[str]:
    if recipe.split:
        return given_splits(Cells.read(table, recipe.split, recipe, members))
    if table.splits:
        own = replace(table, columns={"the split": table.splits})
        return given_splits(Cells.read(own, "the split", recipe, members))
    return ["train"] * len(members)


def _patients(table: Table, recipe: Recipe, members: Members) -> tuple[list[int], list[Finding]]:
    """Each subject's group by the columns that seem to name patients, as its first subject.

    Their values may identify people, and the user has not asked for them, so none is kept.
    """
    roles = [recipe.label, recipe.fold, recipe.split, *recipe.concepts]
    names = {fold(name): name for name in filter(PATIENT_COLUMN.fullmatch, table.columns)}
    ties: list[set[tuple[str, str]]] = [set() for _ in members]
    cases = []
    for name in (names[key] for key in sorted(names.keys() - map(fold, filter(None, roles)))):
        words = Cells.read(table, name, recipe, members).words
        own = [{word for row in rows if (word := words[row])} for rows in members]
        subjects = Counter(word for each in own for word in each)
        repeated = sum(count > 1 for count in subjects.values())
        if repeated and len(subjects) > 2:  # Two values tell cases from controls.
            cases.append(f"{name}: {repeated:,} values belong to several subjects")
            for tied, each in zip(ties, own, strict=True):
                tied.update((name, word) for word in each)
    summary = "Columns taken to name patients, whose subjects stay together; --group overrides that"
    return join_groups(ties).tolist(), finding("grouped", summary, cases)


def _oddities(labels: Cells, encoded: Sequence[Encoded]) -> list[Finding]:
    return [
        *finding(
            "spellings",
            "Values that look alike; if they are one, merge them with --map 'COLUMN:OLD=NEW'",
            [*labels.lookalikes(), *(each for column in encoded for each in column.lookalikes)],
        ),
        *finding(
            "doubtful-concepts",
            "Concepts that may not have been read as you meant",
            (each for column in encoded for each in column.doubts),
        ),
    ]


def _certainties(table: Table, recipe: Recipe, members: Members) -> NDArray[np.float32] | None:
    if not all(name in table.certainties for name in recipe.concepts):
        return None
    first_rows = [rows[0] for rows in members]
    return np.stack([table.certainties[name][first_rows] for name in recipe.concepts], axis=1)
