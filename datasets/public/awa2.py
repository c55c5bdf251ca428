"""Animals with Attributes 2: every image takes the 85 attributes of its class.

Its `trainclasses.txt` is a zero-shot split, which a classifier of all 50 classes cannot use.
"""

from pathlib import Path

from cbmtune.cluster.errors import UserError
from cbmtune.datasets.importing.recipe import Recipe
from cbmtune.datasets.public.files import locate, matrix, pairs
from cbmtune.datasets.spreadsheet.tables import Table


def load(folder: Path, given: Recipe) -> tuple[Table, Recipe]:
    root = locate(folder, "predicate-matrix-binary.txt").parent
    animals = list(pairs(root / "classes.txt").values())
    predicates = list(pairs(root / "predicates.txt").values())
    rows = matrix(root / "predicate-matrix-binary.txt", len(animals), len(predicates))

    images = []
    for number, animal in enumerate(animals):
        if not (paths := sorted((root / "JPEGImages" / animal).glob("[!.]*.jpg"))):
            raise UserError(f"{root}/JPEGImages/{animal} has no images. Unpack the whole download.")
        images += [(number, f"{animal}/{path.name}") for path in paths]

    names = [animal.replace("+", " ") for animal in animals]
    files = [file for _, file in images]
    columns = {"file": files, "animal": [names[number] for number, _ in images]}
    for at, predicate in enumerate(predicates):
        columns[predicate] = [rows[number][at] for number, _ in images]
    recipe = given.with_defaults(
        images="JPEGImages/{file}",
        label="animal",
        classes={name: [name] for name in names},
        concepts=predicates,
    )
    return Table(columns, files, [root] * len(files)), recipe
