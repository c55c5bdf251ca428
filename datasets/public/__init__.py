"""The papers' data sets, as downloaded. Each module makes a table and a recipe of its files."""

from collections.abc import Callable
from pathlib import Path

from cbmtune.datasets.importing.recipe import Recipe
from cbmtune.datasets.public import appendicitis, awa2, celeba, cub
from cbmtune.datasets.spreadsheet.tables import Table

PUBLIC: dict[str, Callable[[Path, Recipe], tuple[Table, Recipe]]] = {
    "appendicitis": appendicitis.load,
    "awa2": awa2.load,
    "celeba": celeba.load,
    "cub": cub.load,
}
