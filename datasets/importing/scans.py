"""New scans, found in a folder or through a table, for a prediction without an import."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cbmtune.cluster.errors import UserError
from cbmtune.datasets.images.frames import File
from cbmtune.datasets.importing.cohort import Source
from cbmtune.datasets.importing.matching import match_files
from cbmtune.datasets.importing.patterns import Pattern, natural_order
from cbmtune.datasets.importing.recipe import make_recipe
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
    images: Sequence[str] = (),
    mask: str | None = None,
    id: str | None = None,
    columns: Sequence[str] = (),
    sheet: str | None = None,
) -> list[Scan]:
    """The subjects of a folder or a table.

    Without a pattern, every file under a folder is a subject. With one, the text that stands in
    the place of its braces names the subject. In a table the braces name columns, as on import.
    """
    if not source.exists():
        raise UserError(f"There is no folder or table {source}. Check the path.")
    if source.is_dir() and (id or columns or sheet):
        raise UserError(f"{source} is a folder, and has no columns. Give a table in its place.")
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
        table = _names_as_table(source, images[0], mask)
    else:
        table = read_table(source, recipe.wanted, sheet)
    keys = [id] if id else dict.fromkeys(Pattern.parse(images[0]).columns)
    names = [" ".join(map(tidy, cells)) for cells in zip(*map(table.column, keys), strict=True)]
    rows_of = defaultdict(list)
    for row, name in enumerate(names):
        rows_of[normalise(name) if id and name else row].append(row)
    members = list(rows_of.values())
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
        for rows, sources in zip(members, match_files(table, recipe, members).sources, strict=True)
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


def _names_as_table(folder: Path, images: str, mask: str | None) -> Table:
    """A row for each text that fills the pattern's braces in the name of some image."""
    pattern = Pattern.parse(images)
    masks = _regex(mask) if mask else None
    names = (name for name in _listing(folder) if not (masks and masks.fullmatch(name)))
    matches = filter(None, map(_regex(images).fullmatch, names))
    if not (rows := {match.groups(): match.string for match in matches}):
        raise UserError(f"No file in {folder} matches '{images}'. Check the pattern.")
    columns = dict(zip(pattern.columns, zip(*rows, strict=True), strict=True))
    return Table(columns, list(rows.values()), [folder] * len(rows))


def _regex(pattern: str) -> re.Pattern[str]:
    """Braces take as much as they can, so that `{case}_*` keeps `a_1_x` and `a_2_x` apart."""
    literals = re.split(r"\{[^{}]+\}", pattern.replace("\\", "/").removeprefix("./"))
    escaped = ("[^/]*".join(map(re.escape, re.split(r"\*+", literal))) for literal in literals)
    return re.compile("([^/]+)".join(escaped), re.IGNORECASE)
