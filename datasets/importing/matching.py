"""Matching subjects with their images and masks, and listing what is left over on either side."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from natsort import natsorted

from cbmtune.cluster.errors import UserError
from cbmtune.datasets.format.audit import Finding, finding
from cbmtune.datasets.images.frames import File
from cbmtune.datasets.images.preparation import pair_masks
from cbmtune.datasets.importing.cells import Members
from cbmtune.datasets.importing.cohort import Source
from cbmtune.datasets.importing.patterns import Finder, Pattern, natural_order
from cbmtune.datasets.importing.recipe import Recipe
from cbmtune.datasets.spreadsheet.tables import Table
from cbmtune.datasets.words import normalise


@dataclass(frozen=True)
class Matches:
    """The files of each subject, which may be none."""

    sources: list[tuple[Source, ...]]
    findings: list[Finding]
    origin: str = ""
    """For files of many embeddings, which files and columns were read, in words."""


def match_files(table: Table, recipe: Recipe, members: Members) -> Matches:
    finder, noun = Finder(), "embedding" if recipe.embeddings else "image"
    searches = [_Search(finder, table, pattern) for _, pattern in recipe.views]
    masks = _Search(finder, table, recipe.mask) if recipe.mask else None
    matched = set().union(*(search.files for search in searches))
    unwanted = {
        path
        for path in matched
        if table.unwanted_images
        and {normalise(path.name), normalise(path.stem)} & table.unwanted_images
    }
    not_views = unwanted | (masks.files if masks else set())
    for search in searches:
        search.check_claims(members)

    sources, no_image, no_mask, incomplete, unmasked = [], [], [], [], []
    for rows in members:
        masks_of: dict[Path, list[Path]] = {}
        for row in rows:
            found = (path for search in searches for path in search.found[row])
            paths = [path for path in dict.fromkeys(found) if path not in not_views]
            own_masks = masks.found[row] if masks else []
            if not paths:
                no_image.append(searches[0].sought(row))
            elif masks and recipe.cut and not own_masks:
                no_mask.append(masks.sought(row))
            else:
                unmasked += [masks.sought(row)] if masks and not own_masks else []
                for path, paired in zip(paths, pair_masks(paths, own_masks), strict=True):
                    masks_of.setdefault(path, []).extend(paired)
        views: dict[Path, str] = {}
        for (name, _), search in zip(recipe.views, searches, strict=True):
            own = {path for row in rows for path in search.found[row] if path in masks_of}
            views |= dict.fromkeys(natural_order(list(own.difference(views))), name)
            if masks_of and not own and not name:
                incomplete.append(search.sought(rows[0]))
        sources.append(
            tuple(Source(File(v), tuple(map(File, masks_of[v])), n) for v, n in views.items())
        )
    if unmatched := [search for search in searches if not search.files - not_views]:
        no_image, no_mask = [unmatched[0].sought(members[0][0])], []
    if unmatched or not any(sources):
        what, example = ("mask", no_mask[0]) if no_mask else (noun, no_image[0])
        raise UserError(
            f"No row has its {what}. Tried {example} in {table.folders[members[0][0]]}. "
            "A pattern is relative to the table's folder."
        )

    strays = set().union(*(search.others() for search in searches)) - matched - not_views
    return Matches(
        sources,
        [
            *finding("no-image", f"Rows left out with no {noun}", no_image),
            *finding(
                "missing-view",
                "Subjects with no image for one of the patterns; their later views move up",
                incomplete,
            ),
            *missing_views(table, recipe, members, sources),
            *finding("no-mask", "Rows left out with no mask", no_mask),
            *finding("empty-mask", "Rows with no mask, whose outline is empty", unmasked),
            *finding("unwanted", "Images left out as montages", _names(unwanted)),
            *finding("no-row", f"{noun.capitalize()}s that belong to no row", _names(strays)),
        ],
    )


def missing_views(
    table: Table, recipe: Recipe, members: Members, sources: Sequence[Sequence[Source]]
) -> list[Finding]:
    """The subjects that lack a named view. A name that no subject has is refused."""
    cases = []
    owned = [{source.name for source in own} for own in sources]
    for name in recipe.view_names:
        if not any(name in own for own in owned):
            raise UserError(
                f"No subject has a {name} view of its own, since each file belongs to the first "
                "name that matches it. Make the patterns tell the views apart."
            )
        lacking = (
            rows for rows, own in zip(members, owned, strict=True) if own and name not in own
        )
        cases += [f"{table.places[rows[0]]} ({name})" for rows in lacking]
    return finding("missing-named-view", "Subjects that lack a named view; they are kept", cases)


def _names(paths: set[Path]) -> list[str]:
    return natsorted(f"{path.parent.name}/{path.name}" for path in paths)


class _Search:
    """One pattern, tried for every row."""

    def __init__(self, finder: Finder, table: Table, text: str) -> None:
        self.finder, self.table, self.pattern = finder, table, Pattern.parse(text)
        self.cells: Sequence[Sequence[str]] = list(
            zip(*map(table.column, self.pattern.columns), strict=True)
        )
        self.found = [
            finder.find(folder, self.pattern, cells)
            for folder, cells in zip(table.folders, self.cells, strict=True)
        ]
        self.files = {path for paths in self.found for path in paths}

    def sought(self, row: int) -> str:
        wanted = self.pattern.shown(self.cells[row]) if all(self.cells[row]) else "blank cell"
        return f"{self.table.places[row]} ({wanted})"

    def others(self) -> set[Path]:
        folders = dict.fromkeys(self.table.folders)
        alike = (self.finder.others(folder, self.pattern, self.files) for folder in folders)
        return set().union(*alike) - self.files

    def check_claims(self, members: Members) -> None:
        """Two subjects may name one file, but different cells must not lead to it by accident."""
        subject_of = {row: rows[0] for rows in members for row in rows}
        claimant: dict[Path, int] = {}
        for row, paths in enumerate(self.found):
            for path in paths:
                first = claimant.setdefault(path, row)
                if subject_of.get(first, first) == subject_of.get(row, row):
                    continue
                one, other = (
                    self.pattern.shown(list(map(normalise, self.cells[r]))) for r in (first, row)
                )
                if one != other:
                    raise UserError(
                        f"{path.name} matches both {self.sought(first)} and {self.sought(row)}. "
                        "Make the pattern tell them apart, or rename the files."
                    )
