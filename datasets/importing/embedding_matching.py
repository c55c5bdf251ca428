"""Matching subjects with their rows in files of embeddings: by id, or else by order."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from cbmtune.cluster.errors import UserError
from cbmtune.datasets.format.audit import finding
from cbmtune.datasets.images.frames import File
from cbmtune.datasets.importing.cells import Members
from cbmtune.datasets.importing.cohort import Source
from cbmtune.datasets.importing.lookup import cell_finder
from cbmtune.datasets.importing.matching import Matches, missing_views
from cbmtune.datasets.importing.recipe import Recipe
from cbmtune.datasets.spreadsheet.embedding_files import EmbeddingFile, read_embeddings
from cbmtune.datasets.spreadsheet.tables import Table, read_table
from cbmtune.datasets.words import normalise, some

_NUMBERING = ("__index_level_0__",)
"""pandas stores a filtered table's old row numbers under this name."""


def match_embeddings(table: Table, recipe: Recipe, members: Members) -> Matches:
    """Each subject's embeddings. Each row of a file is a view."""
    of_row: dict[int, list[tuple[int, Source]]] = defaultdict(list)
    strays, described = [], []
    for order, (name, texts) in enumerate(groupby(recipe.views, key=lambda view: view[0])):
        files = [
            read_embeddings(Path(t), recipe.embedding_columns, recipe.wanted) for _, t in texts
        ]
        described += [" ".join(filter(None, [file.path.name, file.columns])) for file in files]
        for file, owners in zip(files, _owners(table, recipe, files), strict=True):
            image = File(file.path)
            for at, row in enumerate(owners):
                if row is None:
                    strays.append(f"{file.path.name} row {at + 1}")
                elif at not in file.blank:
                    of_row[row].append((order, Source(image, (), name, at, file.rows)))
    found = (
        sorted((s for row in rows for s in of_row[row]), key=lambda s: s[0]) for rows in members
    )
    sources = [tuple(source for _, source in own) for own in found]
    lacking = [table.places[rows[0]] for rows, own in zip(members, sources, strict=True) if not own]
    if not any(sources):
        raise UserError(f"No row has its embedding, {lacking[0]} for one. Check the ids.")
    return Matches(
        sources,
        [
            *finding("no-embedding", "Rows left out with no embedding", lacking),
            *missing_views(table, recipe, members, sources),
            *finding("no-row", "Embeddings that belong to no row", strays),
        ],
        some(described),
    )


def _owners(
    table: Table, recipe: Recipe, files: Sequence[EmbeddingFile]
) -> Iterator[Sequence[int | None]]:
    """For each file, the row of the table that each of its rows belongs to, if any."""
    rows_of: dict[Path, list[int]] = defaultdict(list)
    for row, path in enumerate(table.files):
        rows_of[path].append(row)
    tables = list(rows_of.values())
    one_each = len(files) == len(tables) and len(files[0].rows) != len(table)
    for at, file in enumerate(files):
        rows = tables[at] if one_each else range(len(table))
        if file.path in rows_of:  # It is the table itself.
            row_at = {table.numbers[row]: row for row in rows_of[file.path]}
            yield list(map(row_at.get, range(len(file.rows))))
        elif recipe.id and normalise(recipe.id) in map(normalise, file.others):
            yield _by_id(table.column(recipe.id), file, recipe.id)
        elif others := [name for name in file.others if name not in _NUMBERING]:
            raise UserError(
                f"{file.path.name} has the column(s) {some(others)}, but none that --id names, so "
                "its rows cannot be matched with the table's. Give --id a column that both have. "
                "To match them by their order, save only the embeddings."
            )
        elif len(file.rows) != len(rows):
            raise UserError(
                f"{file.path.name} has {len(file.rows):,} embeddings, but its table has "
                f"{len(rows):,} rows. Without ids they are matched by their order, so each row "
                "needs one. Or give a Parquet file that has the --id column."
            )
        else:
            yield rows


def _by_id(ids: Sequence[str], file: EmbeddingFile, column: str) -> list[int | None]:
    find = cell_finder(ids)
    owners: list[int | None] = [None] * len(file.rows)
    theirs = read_table(file.path, [column])
    for number, cell in zip(theirs.numbers, theirs.column(column), strict=True):
        owners[number] = next(iter(find(cell)), None) if cell else None
    return owners
