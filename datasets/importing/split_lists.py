"""Splits that are given as lists of ids or row numbers, in files of their own.

A list of numbers can mean ids, rows from 0 or rows from 1, and a wrong guess puts test subjects
into training. So a reading is taken only where the options or the lists themselves settle it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from cbmtune.cluster.errors import UserError
from cbmtune.datasets.format.audit import Finding, finding
from cbmtune.datasets.importing.list_files import Listing, read_listing
from cbmtune.datasets.importing.lookup import cell_finder, plain_number
from cbmtune.datasets.importing.recipe import Recipe
from cbmtune.datasets.importing.split_names import is_for_development, usual_name
from cbmtune.datasets.spreadsheet.tables import Table
from cbmtune.datasets.words import normalise, some

Lists = Sequence[tuple[str, Listing]]
"""Each list, after the name of its split."""


@dataclass(frozen=True)
class _Reading:
    """One way to understand the lists, and the rows that each entry then stands for."""

    meaning: str
    option: str
    rows: Mapping[str, Sequence[int]]

    @property
    def unknown(self) -> set[str]:
        return {entry for entry, rows in self.rows.items() if not rows}


def with_listed_splits(table: Table, recipe: Recipe) -> tuple[Table, list[Finding]]:
    """The table with its splits. Unlisted rows are for training, or blank if it has a list."""
    named = [recipe.list_column] if recipe.list_column else recipe.naming_columns
    columns = list(dict.fromkeys(map(normalise, named)))
    values = {normalise(cell) for name in columns for cell in set(table.column(name))}
    lists = [
        (split, read_listing(path, columns, values))
        for split, paths in recipe.split_lists.items()
        for path in paths
    ]
    reading = _choose_reading(table, recipe, lists, columns)
    claims: dict[int, tuple[str, str]] = {}
    for split, listing in lists:
        for place, entry in listing.entries:
            for row in reading.rows[entry]:
                first_split, first_place = claims.setdefault(row, (split, place))
                if first_split != split:
                    raise UserError(
                        f"'{entry}' is in both {first_split} ({first_place}) and {split} "
                        f"({place}). Take it out of one, or out of both if it is a heading."
                    )
    names = (usual_name(normalise(split)) for split in recipe.split_lists)
    has_training = any(is_for_development(name) and name != "val" for name in names)
    rest = "" if has_training else "train"
    splits = [claims[row][0] if row in claims else rest for row in range(len(table))]
    unlisted = (place for place, split in zip(table.places, splits, strict=True) if not split)
    return replace(table, splits=splits), [
        *finding("unlisted", "Rows left out because no list names them", unlisted),
        *finding("listed-no-row", "Entries of lists that name no row", _unknown(lists, reading)),
    ]


def _choose_reading(table: Table, recipe: Recipe, lists: Lists, columns: list[str]) -> _Reading:
    entries = dict.fromkeys(entry for _, listing in lists for _, entry in listing.entries)

    def reading(meaning: str, option: str, find: Callable[[str], Sequence[int]]) -> _Reading:
        return _Reading(meaning, option, {entry: find(entry) for entry in entries})

    by_row = [
        reading(f"row numbers from {first}", f"--first-row {first}", _row_finder(table, first))
        for first in (0, 1)
    ]
    complete = [
        each
        for each in by_row
        if not each.unknown and len({rows[0] for rows in each.rows.values()}) == len(table)
    ]
    if recipe.first_row is not None:
        if not complete:
            _check_countable(table)
        return _all_known(lists, by_row[recipe.first_row], f"The table has {len(table):,} rows.")

    headed = [name for name in columns if any(name == listing.heading for _, listing in lists)]
    by_cell = [
        reading(f"values of {name}", f"--list-column '{name}'", cell_finder(table.column(name)))
        for name in headed or columns
    ]
    best = min(by_cell, key=lambda each: len(each.unknown))
    finds_some = all(any(best.rows[entry] for _, entry in own.entries) for _, own in lists)
    if recipe.list_column and finds_some:
        return best
    fitting = [each for each in by_cell if not each.unknown]
    if not (headed or recipe.list_column):
        fitting += [each for each in by_row if not each.unknown]
    if not fitting:
        advice = (
            f"To import without them, add {best.option}."
            if finds_some
            else "Name the column that they list with --list-column, or add --first-row 0 or 1."
        )
        return _all_known(lists, best, advice)
    agree = all(each.rows == fitting[0].rows for each in fitting)
    if agree and (fitting[0] in by_cell or complete):
        return fitting[0]
    if best not in fitting and finds_some:
        fitting.append(best)
    raise UserError(
        f"The lists could hold {' or '.join(each.meaning for each in fitting)}, and do not show "
        f"which is meant. Add {' or '.join(each.option for each in fitting)}."
    )


def _all_known(lists: Lists, reading: _Reading, advice: str) -> _Reading:
    if unknown := _unknown(lists, reading):
        raise UserError(
            f"{len(unknown):,} of the lists' entries are not {reading.meaning}: "
            f"{some(unknown, 3)}. {advice}"
        )
    return reading


def _unknown(lists: Lists, reading: _Reading) -> list[str]:
    entries = (each for _, listing in lists for each in listing.entries)
    return [f"'{entry}' ({place})" for place, entry in entries if not reading.rows[entry]]


def _check_countable(table: Table) -> None:
    if gaps := [table.places[at] for at, number in enumerate(table.numbers) if at != number]:
        raise UserError(
            f"The rows before {gaps[0]} are interrupted by an empty row, a header or the "
            "end of a table, so row numbers could be counted in two ways. Make one unbroken "
            "table, or list ids."
        )


def _row_finder(table: Table, first: int) -> Callable[[str], Sequence[int]]:
    def find(entry: str) -> Sequence[int]:
        number = plain_number(normalise(entry))
        is_row = number.isdecimal() and len(number) < 10 and 0 <= int(number) - first < len(table)
        return [int(number) - first] if is_row else []

    return find
