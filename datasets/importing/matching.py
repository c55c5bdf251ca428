"""Matching subjects with their images and masks, and listing what is left over on either side."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from natsort import natsorted

from cbmtune.cluster.errors import UserError
from cbmtune.datasets.images.decoding import File
from cbmtune.datasets.images.preparation import pair_masks
from cbmtune.datasets.importing.cells import Members
from cbmtune.datasets.importing.cohort import Finding, Source, finding
from cbmtune.datasets.importing.patterns import Finder, Pattern, natural_order
from cbmtune.datasets.importing.recipe import Recipe
from cbmtune.datasets.spreadsheet.tables import Table
from cbmtune.datasets.words import fold


@dataclass(frozen=True)
class Matches:
    """The files of each subject, which may be none."""

    sources: list[tuple[Source, ...]]
    findings: list[Finding]


def match_files(table: Table, recipe: Recipe, members: Members) -> Matches:
    finder = Finder()
    images = _Search(finder, table, recipe.images)
    masks = _Search(finder, table, recipe.mask) if recipe.mask else None
    mask_files = masks.files if masks else set()
    unwanted = {
        path
        for path in images.files
        if table.unwanted_images and {fold(path.name), fold(path.stem)} & table.unwanted_images
    }
    not_views = mask_files | unwanted
    images.check_claims(members)

    sources, no_image, no_mask = [], [], []
    for rows in members:
        own: dict[Path, Source] = {}
        for row in rows:
            paths = [path for path in images.found[row] if path not in not_views]
            own_masks = masks.found[row] if masks else []
            if not paths:
                no_image.append(images.sought(row))
            elif masks and recipe.cut and not own_masks:
                no_mask.append(masks.sought(row))
            else:
                for path, paired in zip(paths, pair_masks(paths, own_masks), strict=True):
                    known = own[path].masks if path in own else ()
                    own[path] = Source(File(path), (*known, *map(File, paired)))
        sources.append(tuple(own[path] for path in natural_order(list(own))))
    if not any(sources):
        what, example = ("mask", no_mask[0]) if no_mask else ("image", no_image[0])
        raise UserError(
            f"No row has its {what}. Tried {example} in {table.folders[members[0][0]]}. "
            "A pattern is relative to the table's folder."
        )

    strays = images.others() - not_views
    return Matches(
        sources,
        [
            *finding("no-image", "Rows left out with no image", no_image),
            *finding("no-mask", "Rows left out with no mask", no_mask),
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
                    self.pattern.shown(list(map(fold, self.cells[r]))) for r in (first, row)
                )
                if one != other:
                    raise UserError(
                        f"{path.name} matches both {self.sought(first)} and {self.sought(row)}. "
                        "Make the pattern tell them apart, or rename the files."
                    )
