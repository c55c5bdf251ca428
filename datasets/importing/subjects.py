"""From a table and a recipe to a cohort, accounting for every row that is left out."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from cbmtune.cluster.errors import UserError, nearest
from cbmtune.datasets.format.audit import Finding, finding
from cbmtune.datasets.groups import tied_pairs
from cbmtune.datasets.importing.cells import Cells, Members
from cbmtune.datasets.importing.classes import found_classes, named_classes, with_blanks_read
from cbmtune.datasets.importing.cohort import Cohort, Subject
from cbmtune.datasets.importing.concepts import Encoded, encode_column
from cbmtune.datasets.importing.embedding_matching import match_embeddings
from cbmtune.datasets.importing.kept_columns import kept_columns
from cbmtune.datasets.importing.matching import match_files
from cbmtune.datasets.importing.option_checks import check_columns
from cbmtune.datasets.importing.patients import (
    HEADER_PATIENT,
    Names,
    is_nobody,
    join_patients,
    placeholders,
)
from cbmtune.datasets.importing.recipe import Recipe
from cbmtune.datasets.importing.split_lists import with_listed_splits
from cbmtune.datasets.importing.splits import given_folds, given_splits, required
from cbmtune.datasets.importing.variables import encode_variables
from cbmtune.datasets.schema import Schema
from cbmtune.datasets.spreadsheet.patient_columns import may_name_patients
from cbmtune.datasets.spreadsheet.tables import Table
from cbmtune.datasets.words import normalise, tidy


def build_cohort(table: Table, recipe: Recipe) -> Cohort:
    check_columns(table, recipe)
    table, unlisted = with_listed_splits(table, recipe) if recipe.split_lists else (table, [])
    everyone, findings = _identify(table, recipe)
    if unlisted:
        listed = ((name, [r for r in rows if table.splits[r]]) for name, rows in everyone.items())
        everyone = {name: rows for name, rows in listed if rows}
    findings += unlisted + _in_several_tables(table, everyone)
    class_values = [value for values in recipe.classes.values() for value in values]
    labels = Cells.read(table, recipe.label, recipe, list(everyone.values()), keep=class_values)
    labels = with_blanks_read(labels, recipe)
    labelled = _labelled(everyone, labels, recipe, findings)

    match = match_files if recipe.patterns else match_embeddings
    matches = match(table, recipe, list(labelled.values()))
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
    inputs = encode_variables(table, recipe, members)
    findings += _oddities(labels, encoded + inputs) + _unused_maps(table, recipe)

    splits = _splits(table, recipe, members)
    groups, folds = list(sources), [-1] * len(members)
    if recipe.group:
        groups = _given_groups(Cells.read(table, recipe.group, recipe, members), groups, findings)
    if recipe.fold:
        folds = given_folds(Cells.read(table, recipe.fold, recipe, members), splits)
    subjects = [
        Subject(name, groups[at], classes.of_word[words[at] or ""], own, splits[at], folds[at])
        for at, (name, own) in enumerate(sources.items())
    ]
    concepts = tuple(concept for column in encoded for concept in column.concepts)
    variables = tuple(variable for column in inputs for variable in column.concepts)
    cohort = Cohort(
        Schema(
            classes=classes.names, concepts=concepts, variables=variables, views=recipe.view_names
        ),
        subjects,
        np.hstack([column.values for column in encoded]),
        _certainties(table, recipe, members),
        findings,
        kept_columns(table, recipe, members),
        {recipe.group: tied_pairs([group] for group in groups)} if recipe.group else {},
        origin=matches.origin,
        variables=np.hstack([column.values for column in inputs]) if inputs else None,
    )
    return join_patients(cohort, _patient_columns(table, recipe, members))


def _identify(table: Table, recipe: Recipe) -> tuple[dict[str, list[int]], list[Finding]]:
    """The rows of each subject, by its id."""
    subjects: dict[str, list[int]] = defaultdict(list)
    if not (recipe.id or recipe.patterns):
        return {place: [row] for row, place in enumerate(table.places)}, []
    if not recipe.id:
        seen: Counter[str] = Counter()
        patterns = [dict.fromkeys(pattern.columns) for pattern in recipe.patterns]
        by_pattern = (zip(*map(table.column, names), strict=True) for names in patterns)
        for row, choices in enumerate(zip(*by_pattern, strict=True)):
            name = first = " ".join(map(tidy, next(filter(all, choices), choices[0])))
            while name in subjects:
                seen[first] += 1
                name = f"{first} ({seen[first] + 1})"
            subjects[name] = [row]
        return subjects, []

    ids = Cells.read(table, recipe.id, recipe, [])
    repeated = (word for word, count in Counter(ids.words).items() if word and count > 1)
    nobody = set(filter(is_nobody, repeated))
    for row, word in enumerate(ids.words):
        subjects[ids.spelling[word] if word and word not in nobody else ""].append(row)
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


def _in_several_tables(table: Table, subjects: dict[str, list[int]]) -> list[Finding]:
    return finding(
        "ids-across-tables",
        "Ids that are in several tables, and read as one subject; if each table has its own "
        "numbering, leave out --id",
        (
            f"{name} ({table.places[rows[0]]}, {table.places[rows[-1]]})"
            for name, rows in subjects.items()
            if table.files and table.files[rows[0]] != table.files[rows[-1]]
        ),
    )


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
        way_out = f"--map '{recipe.split}:{{old}}={{new}}'"
        return given_splits(Cells.read(table, recipe.split, recipe, members), way_out)
    if table.splits:
        own = replace(table, columns={"the split": table.splits})
        return given_splits(Cells.read(own, "the split", recipe, members), "the name '{new}'")
    return ["train"] * len(members)


def _given_groups(cells: Cells, ids: Sequence[str], findings: list[Finding]) -> list[str]:
    """Each subject's group. One whose patient is withheld, as by `ANONYMOUS`, is in its own."""
    words = ["?" if word is None else word for word in cells.agreed()]
    counts = Counter(required(cells, words, "group"))
    nobody = placeholders(counts)
    findings += finding(
        "placeholders",
        "Values that name no patient, and so join nobody",
        (f"{cells.name}: '{word}' ({counts[word]:,})" for word in sorted(nobody)),
    )
    return [
        f"({name})" if word in nobody else cells.spelling[word]
        for word, name in zip(words, ids, strict=True)
    ]


def _patient_columns(table: Table, recipe: Recipe, members: Members) -> dict[str, Names]:
    for name in recipe.not_patient:
        if normalise(name) not in map(normalise, [*table.columns, HEADER_PATIENT]):
            advice = nearest(name, filter(may_name_patients, [*table.columns, HEADER_PATIENT]))
            raise UserError(f"--not-patient has no effect: '{name}' groups nobody. {advice}")
    roles = [recipe.id, recipe.group, recipe.label, recipe.fold, recipe.split, *recipe.concepts]
    others = set(map(normalise, filter(None, [*roles, *recipe.inputs, *recipe.not_patient])))
    names = {normalise(name): name for name in filter(may_name_patients, table.columns)}
    columns: dict[str, Names] = {}
    for name in (names[key] for key in sorted(names.keys() - others)):
        words = Cells.read(table, name, recipe, members).words
        columns[name] = [frozenset(filter(None, (words[row] for row in rows))) for rows in members]
    return columns


def _unused_maps(table: Table, recipe: Recipe) -> list[Finding]:
    """Mapped values that never occur. They are allowed, since a recipe may serve many tables."""
    cases = []
    for name, rule in recipe.columns.items():
        if rule.map and not rule.separators and normalise(name) in map(normalise, table.columns):
            words = set(map(normalise, set(table.column(name))))
            cases += [f"{name}: '{old}'" for old in rule.map if normalise(old) not in words]
    return finding("unused-maps", "Values of --map that occur nowhere in their column", cases)


def _oddities(labels: Cells, encoded: Sequence[Encoded]) -> list[Finding]:
    return [
        *finding(
            "spellings",
            "Values that look alike; if they are one, merge them with --map 'COLUMN:OLD=NEW'",
            [*labels.lookalikes(), *(each for column in encoded for each in column.lookalikes)],
        ),
        *finding(
            "doubtful-concepts",
            "Columns that may not have been read as you meant",
            (each for column in encoded for each in column.doubts),
        ),
    ]


def _certainties(table: Table, recipe: Recipe, members: Members) -> NDArray[np.float32] | None:
    if not all(name in table.certainties for name in recipe.concepts):
        return None
    first_rows = [rows[0] for rows in members]
    return np.stack([table.certainties[name][first_rows] for name in recipe.concepts], axis=1)
