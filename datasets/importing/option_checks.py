"""Refusing options that contradict each other, or that would have no effect."""

from collections import Counter

from cbmtune.cluster.errors import UserError, nearest
from cbmtune.datasets.images.steps import Steps
from cbmtune.datasets.importing.patterns import VIEW_NAME
from cbmtune.datasets.importing.recipe import Recipe
from cbmtune.datasets.spreadsheet.readers import PARQUET
from cbmtune.datasets.spreadsheet.tables import Table
from cbmtune.datasets.words import normalise

_OPTIONS = {"map": "--map", "separators": "--multi", "bins": "--bins"}


def check_steps(given: Recipe, recipe: Recipe) -> None:
    """Refuse idle options in `given`. `recipe` is that with a public data set's defaults."""
    steps = recipe.steps
    needs = {
        "cut": (recipe.mask or not given.cut, "--mask"),
        "mask_margin": (steps.cut, "cutting around a --mask"),
        "seed": (recipe.test or steps.patches or recipe.like, "--test or --patches"),
        "list_column": (recipe.split_lists, "--split-list"),
        "first_row": (recipe.split_lists, "--split-list"),
        "embedding_columns": (
            any(text.lower().endswith(PARQUET) for _, text in recipe.views),
            "--embeddings in a Parquet file",
        ),
        "concept_set": (recipe.public == "cub", "the cub data set"),
        "folder": (recipe.public or not given.folder, "a public data set"),
    }
    for option, (is_met, what) in needs.items():
        if option in given.model_fields_set and not is_met:
            raise UserError(
                f"--{option.replace('_', '-')} has no effect without {what}. Leave it out."
            )
    if recipe.list_column and recipe.first_row is not None:
        raise UserError("Lists hold ids or row numbers. Keep --list-column or --first-row.")
    if len({text for _, text in recipe.views}) < len(recipe.views):
        option = "--embeddings" if recipe.embeddings else "--images"
        raise UserError(f"{option} has the same pattern twice. Give it once.")
    _check_view_names(recipe)
    if recipe.embeddings:
        _check_embeddings(given, recipe)


def _check_view_names(recipe: Recipe) -> None:
    names = recipe.view_names
    for name in (name for name, _ in recipe.views if names):
        if not VIEW_NAME.fullmatch(name) or name.casefold() in ("image", "mask", "set", "inputs"):
            raise UserError(
                f"'{name}' cannot name a view. Use letters, digits, _ and -, and none of the "
                "words image, mask, set and inputs."
            )
    if len(set(map(str.casefold, names))) < len(names):
        raise UserError("The options spell one view's name in two ways. Spell it in one.")


def _check_embeddings(given: Recipe, recipe: Recipe) -> None:
    if recipe.images:
        raise UserError("Give --images or --embeddings, and not both.")
    if for_images := sorted(given.model_fields_set & {"mask", *Steps.model_fields} - {"seed"}):
        raise UserError(
            f"--{for_images[0].replace('_', '-')} changes images, and embeddings have no pixels. "
            "Leave it out."
        )
    if 0 < len(recipe.patterns) < len(recipe.views):
        raise UserError("--embeddings has both patterns and single files. Give only one kind.")


def check_columns(table: Table, recipe: Recipe) -> None:
    times = Counter(map(normalise, recipe.concepts))
    if normalise(recipe.label) in times:
        raise UserError(f"{recipe.label} is the label. Leave it out of --concepts.")
    if twice := [name for name in recipe.concepts if times[normalise(name)] > 1]:
        raise UserError(f"--concepts names {twice[0]} twice. Name it once.")
    if sum(map(bool, (table.splits, recipe.split, recipe.split_lists, recipe.test))) > 1:
        raise UserError(
            "The splits are given in more than one way. Keep one of: named tables or a public "
            "data set's own splits, --split, --split-list, --test."
        )
    if len({normalise(name) for name in recipe.columns}) < len(recipe.columns):
        raise UserError("The options spell one column's name in two ways. Spell it in one.")
    for name in recipe.columns.keys() - recipe.concepts:
        _check_rule(name, table, recipe)


def _check_rule(name: str, table: Table, recipe: Recipe) -> None:
    """Refuse a rule that does nothing on this column. Concepts and inputs take every kind."""

    def among(*names: str | None) -> bool:
        return normalise(name) in map(normalise, filter(None, names))

    # A public data set brings rules for concepts that the user may have left out.
    is_spare = recipe.public and among(*table.columns) and not among(*recipe.wanted)
    if among(*recipe.concepts, *recipe.inputs) or is_spare:
        return
    if not among(*recipe.wanted, *table.columns):
        advice = nearest(name, recipe.wanted)
        raise UserError(f"There is a rule for '{name}', a column that is not used. {advice}")
    roles = recipe.id, recipe.group, recipe.label, recipe.fold, recipe.split, *recipe.keep
    read = {
        "map": among(*roles) or not among(*recipe.wanted),
        "bins": among(*recipe.keep),
        "blank": among(recipe.label),
        "values": among(*roles),
    }
    rule = recipe.column(name)
    for key in rule.model_dump(exclude_defaults=True):
        if not read.get(key):
            option = f"--{rule.kind}" if key == "kind" else _OPTIONS.get(key, f"`{key}`")
            advice = " --class groups the values of a label." if among(recipe.label) else ""
            raise UserError(
                f"{option} has no effect on '{name}', which is not a concept. Leave it out.{advice}"
            )
