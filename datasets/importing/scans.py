"""New scans, found in a folder or through a table, for a prediction without an import."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from cbmtune.cluster.errors import UserError
from cbmtune.datasets.images.frames import File
from cbmtune.datasets.images.steps import Embedding
from cbmtune.datasets.importing.cells import Members
from cbmtune.datasets.importing.cohort import Source
from cbmtune.datasets.importing.matching import match_files
from cbmtune.datasets.importing.patterns import Pattern, natural_order
from cbmtune.datasets.importing.recipe import make_recipe
from cbmtune.datasets.spreadsheet.embedding_files import read_embeddings
from cbmtune.datasets.spreadsheet.readers import PARQUET
from cbmtune.datasets.spreadsheet.tables import Table, read_table
from cbmtune.datasets.words import normalise, tidy

_NOT_SCANS = re.compile(
    r"(\..*|thumbs\.db|desktop\.ini|dicomdir|.*\.(csv|tsv|txt|md|json|xml|ya?ml|html?|xlsx?|ods|pdf))",
    re.IGNORECASE,
)


@dataclass(frozen=True, slots=True)
class Scan:
    """One subject's files, which may be none, and its cells in the columns that were asked for."""

    id: str
    sources: Sequence[Source]
    cells: Mapping[str, str] = field(default_factory=dict)


def find_scans(
    source: Path,
    images: Sequence[str] | Mapping[str, str | Sequence[str]] = (),
    mask: str | None = None,
    id: str | None = None,
    columns: Sequence[str] = (),
    sheet: str | None = None,
    embedding: Embedding | None = None,
) -> list[Scan]:
    """The subjects of a folder or a table.

    Without a pattern, every file under a folder is a subject. With one, the text that stands in
    the place of its braces names the subject. In a table the braces name columns, as on import.
    For a model of embeddings, `source` may also be a file with one in each row.
    """
    if not source.exists():
        raise UserError(f"There is no folder or table {source}. Check the path.")
    if source.is_dir() and (id or columns or sheet):
        raise UserError(f"{source} is a folder, and has no columns. Give a table in its place.")
    if embedding and not images and source.is_file():
        return _embedding_rows(source, embedding, id, columns)
    if not images:
        if mask or not source.is_dir():
            raise UserError(
                f"Say which files of {source} are each subject's images, as in "
                "--images '{case}.png'. For one subject's images, leave out --out."
            )
        return [Scan(name, [Source(File(source / name))]) for name in _listing(source)]
    options = {"images": images, "mask": mask, "id": id}
    recipe = make_recipe(options | {"keep": columns, "cut": False}, {}, "predict")
    if source.is_dir():
        patterns = [text for _, text in recipe.views]
        table = _names_as_table(source, patterns if recipe.view_names else patterns[:1], mask)
    else:
        table = read_table(source, recipe.wanted, sheet)
    keys = [id] if id else dict.fromkeys(recipe.patterns[0].columns)
    names = [" ".join(map(tidy, cells)) for cells in zip(*map(table.column, keys), strict=True)]
    members = _members(names, bool(id))
    return _scans(table, names, members, match_files(table, recipe, members).sources, columns)


def _embedding_rows(
    path: Path, embedding: Embedding, id: str | None, columns: Sequence[str]
) -> list[Scan]:
    """Rows that share an `id` are one subject. Without one, a row is named by its number."""
    wanted = [*filter(None, [id]), *columns]
    file = read_embeddings(path, embedding.columns, wanted)
    numbers = range(len(file.rows))
    if wanted and path.suffix.lower() not in PARQUET:
        raise UserError(
            f"{path} has no column {wanted[0]}, but only numbers. Give a Parquet file that has "
            "it, or import the file with its table and use --data."
        )
    table = Table({}, [f"row {at + 1}" for at in numbers], [])
    if wanted:
        read = read_table(path, wanted)
        cells = {name: dict(zip(read.numbers, read.column(name), strict=True)) for name in wanted}
        table = replace(table, columns={n: [cells[n].get(at, "") for at in numbers] for n in cells})
    names = list(map(tidy, table.column(id))) if id else table.places
    members, image = _members(names, bool(id)), File(path)
    sources = [
        [Source(image, row=row, matrix=file.rows) for row in rows if row not in file.blank]
        for rows in members
    ]
    return _scans(table, names, members, sources, columns)


def _members(names: Sequence[str], joined: bool) -> Members:
    """The rows of each subject: those of one name if they are to be `joined`, or else one each."""
    rows_of = defaultdict(list)
    for row, name in enumerate(names):
        rows_of[normalise(name) if joined and name else row].append(row)
    return list(rows_of.values())


def _scans(
    table: Table,
    names: Sequence[str],
    members: Members,
    found: Sequence[Sequence[Source]],
    columns: Sequence[str],
) -> list[Scan]:
    cells = {column: table.column(column) for column in columns}
    return [
        Scan(
            names[rows[0]] or table.places[rows[0]],
            sources,
            {
                name: "; ".join(dict.fromkeys(own[r] for r in rows if own[r]))
                for name, own in cells.items()
            },
        )
        for rows, sources in zip(members, found, strict=True)
    ]


def _listing(folder: Path) -> list[str]:
    """The files under a folder that may be scans, by their path from it."""

    def refuse(error: OSError) -> None:
        raise UserError(f"Cannot list {error.filename}: {error.strerror}. Grant access.")

    found, visited = [], set()
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := Path(parent).resolve()) in visited:  # A link may lead back to a folder above.
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        found += [Path(parent, name) for name in files if not _NOT_SCANS.fullmatch(name)]
    if not found:
        raise UserError(f"{folder} holds no images. Check the path.")
    return [path.relative_to(folder).as_posix() for path in natural_order(found)]


def _names_as_table(folder: Path, images: Sequence[str], mask: str | None) -> Table:
    """A row for each text that fills a pattern's braces in the name of some image."""
    pattern = Pattern.parse(images[0])
    if others := [text for text in images if Pattern.parse(text).columns != pattern.columns]:
        raise UserError(
            f"'{images[0]}' and '{others[0]}' differ in their braces. In a folder those name the "
            "subject, so write them alike."
        )
    masks = _regex(mask) if mask else None
    names = (name for name in _listing(folder) if not (masks and masks.fullmatch(name)))
    regexes = list(map(_regex, images))
    # Where several patterns match a name, the one that leaves the least to its braces is meant.
    found = (list(filter(None, (regex.fullmatch(name) for regex in regexes))) for name in names)
    matches = (min(own, key=lambda match: len("".join(match.groups()))) for own in found if own)
    if not (rows := {match.groups(): match.string for match in matches}):
        raise UserError(f"No file in {folder} matches '{images[0]}'. Check the pattern.")
    columns = dict(zip(pattern.columns, zip(*rows, strict=True), strict=True))
    return Table(columns, list(rows.values()), [folder] * len(rows))


def _regex(pattern: str) -> re.Pattern[str]:
    """Braces take as much as they can, so that `{case}_*` keeps `a_1_x` and `a_2_x` apart."""
    literals = re.split(r"\{[^{}]+\}", pattern.replace("\\", "/").removeprefix("./"))
    escaped = ("[^/]*".join(map(re.escape, re.split(r"\*+", literal))) for literal in literals)
    return re.compile("([^/]+)".join(escaped), re.IGNORECASE)
