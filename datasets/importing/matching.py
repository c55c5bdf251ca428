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


def match_files(table: Table, recipe: Recipe, members: Members) -> Matches:
    finder = Finder()
    searches = [_Search(finder, table, pattern) for pattern in recipe.images]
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
        views: list[Path] = []
        for search in searches:
            own = {path for row in rows for path in search.found[row] if path in masks_of}
            views += natural_order(list(own.difference(views)))
            if masks_of and not own:
                incomplete.append(search.sought(rows[0]))
        sources.append(tuple(Source(File(v), tuple(map(File, masks_of[v]))) for v in views))
    if unmatched := [search for search in searches if not search.files - not_views]:
        no_image, no_mask = [unmatched[0].sought(members[0][0])], []
    if unmatched or not any(sources):
        what, example = ("mask", no_mask[0]) if no_mask else ("image", no_image[0])
        raise UserError(
            f"No row has its {what}. Tried {example} in {table.folders[members[0][0]]}. "
            "A pattern is relative to the table's folder."
        )

    strays = set().union(*(search.others() for search in searches)) - matched - not_views
    return Matches(
        sources,
        [
            *finding("no-image", "Rows left out with no image", no_image),
            *finding(
                "missing-view",
                "Subjects with no image for one of the patterns; their later views move up",
                incomplete,
            ),
            *finding("no-mask", "Rows left out with no mask", no_mask),
            *finding("empty-mask", "Rows with no mask, whose outline is empty", unmasked),
            *finding("unwanted", "Images left out as montages", _names(unwanted)),
            *finding("no-row", "Images that belong to no row", _names(strays)),
        ],
    )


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
