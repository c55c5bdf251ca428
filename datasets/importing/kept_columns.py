"""The columns that `--keep` stores beside the subjects, as text. No model reads them."""

import numpy as np
from natsort import natsorted

from cbmtune.cluster.errors import UserError
from cbmtune.datasets.importing.cells import Cells, Members
from cbmtune.datasets.importing.concepts import encode_column
from cbmtune.datasets.importing.recipe import Recipe
from cbmtune.datasets.spreadsheet.tables import Table
from cbmtune.datasets.words import normalise


def kept_columns(table: Table, recipe: Recipe, members: Members) -> dict[str, list[str]]:
    """Each subject's value of each kept column, or "" where it has none."""
    columns: dict[str, list[str]] = {}
    for name in recipe.keep:
        if normalise(name) in map(normalise, columns):
            raise UserError(f"--keep names {name} twice. Name it once.")
        cells = Cells.read(table, name, recipe, members)
        binned = recipe.column(name).bins and cells.counts
        columns[name] = _ranges(cells, recipe) if binned else _texts(cells)
    return columns


def _texts(cells: Cells) -> list[str]:
    """Each subject's values, joined. They may differ, as when two scanners took its views."""
    words = ({word for row in rows if (word := cells.words[row])} for rows in cells.members)
    return [" + ".join(cells.spelling[word] for word in natsorted(own)) for own in words]


def _ranges(cells: Cells, recipe: Recipe) -> list[str]:
    encoded = encode_column(cells, recipe)
    [concept], values = encoded.concepts, encoded.values
    places = values[:, 0] > 0 if concept.kind == "binary" else values.argmax(1)
    return [
        "" if np.isnan(v) else concept.values[int(at)]
        for v, at in zip(values[:, 0], places, strict=True)
    ]
