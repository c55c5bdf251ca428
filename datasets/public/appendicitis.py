"""Regensburg Pediatric Appendicitis, with the eleven concepts of the MVCBM paper."""

import re
from dataclasses import replace
from pathlib import Path

from cbmtune.cluster.errors import UserError
from cbmtune.datasets.importing.recipe import Recipe
from cbmtune.datasets.public.files import find, locate, records
from cbmtune.datasets.spreadsheet.readers import read_text
from cbmtune.datasets.spreadsheet.tables import MissingColumn, Table, read_table
from cbmtune.datasets.words import normalise, tidy

KEY = "US_Number"
CONCEPTS = (
    "Surrounding_Tissue_Reaction",
    "Free_Fluids",
    "Bowel_Wall_Thickening",
    "Enteritis",
    "Appendix_on_US",
    "Pathological_Lymph_Nodes",
    "Coprostasis",
    "Meteorism",
    "Appendix_Wall_Layers",
    "Target_Sign",
    "Gynecological_Findings",
)
_CLASSES = {
    "diagnosis": ["no appendicitis", "appendicitis"],
    "management": [
        "conservative",
        "surgical=primary surgical,secondary surgical,simultaneous appendectomy",
    ],
    "severity": ["uncomplicated", "complicated"],
}
_MEANS_ABSENT = {
    "appendix_wall_layers": re.compile("intact"),
    "gynecological_findings": re.compile(r"(keine?|unauffällig|ausschluss)\b"),
}


def load(folder: Path, given: Recipe) -> tuple[Table, Recipe]:
    path = locate(folder, "app_data.xlsx")
    label = given.label or "Diagnosis"
    recipe = given.with_defaults(
        images=f"US_Pictures/{{{KEY}}}*",
        id=KEY,
        label=label,
        classes=_CLASSES.get(normalise(label), []),
        concepts=CONCEPTS,
        blank="absent",
        ultrasound=True,
    )
    try:
        read_table(path, [KEY, "Age"], recipe.sheet)
    except MissingColumn:
        raise UserError(
            f"{path} has no {KEY}, so it is the older release, whose rows cannot be matched with "
            "images. Download the release of 2023 (Zenodo record 7711412)."
        ) from None
    table = read_table(path, recipe.wanted, recipe.sheet)

    rules = {
        name: {
            "map": {
                c: "no" if absent.match(normalise(c)) else "yes" for c in table.column(name) if c
            }
        }
        for name in recipe.concepts
        if (absent := _MEANS_ABSENT.get(normalise(name)))
    }
    codes = locate(path.parent, "test_set_codes.csv")
    test = {tidy(code) for row in records(codes) for code in row}
    splits = ["test" if tidy(key) in test else "train" for key in table.column(KEY)]
    if "test" not in splits:
        raise UserError(f"{codes} names no {KEY} of the table. Download it again.")
    montages = find(path.parent, "multiple_in_one", "multiple_in_one.*")
    table = replace(table, splits=splits, unwanted_images=_listed(montages))
    return table, recipe.with_defaults(columns=rules)


def _listed(path: Path | None) -> frozenset[str]:
    """The image names in a list, one to a line, or in a folder."""
    if path is None:
        return frozenset()
    if path.is_dir():
        return frozenset(normalise(file.name) for file in path.iterdir())
    return frozenset(
        normalise(line.strip("\"', ").split("/")[-1]) for line in read_text(path).splitlines()
    )
