"""The clinical variables that `--inputs` names. A model is given them beside the images."""

import numpy as np

from cbmtune.cluster.errors import UserError
from cbmtune.datasets.importing.cells import Cells, Members
from cbmtune.datasets.importing.concepts import Encoded, encode_column
from cbmtune.datasets.importing.recipe import Recipe
from cbmtune.datasets.schema import Concept
from cbmtune.datasets.spreadsheet.tables import Table
from cbmtune.datasets.words import normalise


def encode_variables(table: Table, recipe: Recipe, members: Members) -> list[Encoded]:
    """Columns are read as concepts are, but `--blank` is for findings and `--bins` for `--keep`."""
    _check(recipe)
    rules = {
        name: rule.model_copy(update={"bins": (), "kind": "continuous"}) if rule.bins else rule
        for name, rule in recipe.columns.items()
    }
    own = recipe.model_copy(update={"blank": "missing", "columns": rules})
    return [_encode(Cells.read(table, name, own, members), own) for name in recipe.inputs]


def _encode(cells: Cells, recipe: Recipe) -> Encoded:
    """One site's column may hold one value or none, and still serve a model from elsewhere."""
    rule = recipe.column(cells.name)
    if len(cells.counts) > 1 or rule.values or rule.kind == "continuous" or rule.blank == "absent":
        return encode_column(cells, recipe)
    values = tuple(cells.spelling[word] for word in cells.counts)
    variable = Concept(
        name=cells.name, kind="categorical" if values else "continuous", values=values
    )
    columns = np.array([[1 if word else np.nan] for word in cells.agreed()], np.float32)
    what = f"is '{values[0]}' wherever it is filled in" if values else "is empty"
    doubt = f"{cells.name} {what}, so a model that is trained on these data ignores it"
    return Encoded([variable], columns, doubts=[doubt])


def _check(recipe: Recipe) -> None:
    roles = {recipe.label: "the label", recipe.id: "the id", recipe.fold: "the fold"}
    roles |= {recipe.split: "the split"} | dict.fromkeys(recipe.concepts, "a concept")
    taken = {normalise(name): role for name, role in roles.items() if name}
    for name in recipe.inputs:
        if role := taken.get(normalise(name)):
            raise UserError(f"{name} is {role} already. Leave it out of --inputs.")
        taken[normalise(name)] = "an input"
        rule, is_kept = recipe.column(name), normalise(name) in map(normalise, recipe.keep)
        if rule.separators or (rule.bins and not is_kept):
            raise UserError(
                f"{name} is an input, which new subjects give as one plain value. Leave out its "
                "--bins or --multi."
            )
