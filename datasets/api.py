"""`import_data` and `inspect`: the Python API of the `import` and `inspect` commands."""

import io
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack

from cbmtune.cluster.errors import UserError, nearest
from cbmtune.cluster.storage.uris import open_store
from cbmtune.datasets.dataset import data_store, open_dataset
from cbmtune.datasets.format.audit import Audit, finding
from cbmtune.datasets.format.manifest import read_manifest
from cbmtune.datasets.importing.option_checks import check_steps
from cbmtune.datasets.importing.pipeline import import_table, preparation_to_follow
from cbmtune.datasets.importing.recipe import Blank, Recipe, anchored, make_recipe, read_recipe
from cbmtune.datasets.importing.split_names import is_for_development, is_sealed
from cbmtune.datasets.importing.writer import Options, Progress, check_destination
from cbmtune.datasets.inspection.audit_text import describe
from cbmtune.datasets.inspection.contact_sheet import contact_sheet
from cbmtune.datasets.public import PUBLIC
from cbmtune.datasets.spreadsheet.tables import Table, read_splits, read_tables
from cbmtune.datasets.words import normalise

Files = str | Path | Sequence[str | Path]


class ImportOptions(TypedDict, total=False):
    """The keys of a recipe, which docs/data.md describes."""

    sheet: str
    images: str | Sequence[str] | Mapping[str, str | Sequence[str]]
    embeddings: Files | Mapping[str, Files]
    embedding_columns: str
    mask: str
    id: str
    group: str
    not_patient: Sequence[str]
    label: str
    classes: Sequence[str] | Mapping[str, Sequence[str]]
    concepts: Sequence[str]
    inputs: Sequence[str]
    keep: Sequence[str]
    columns: Mapping[str, Mapping[str, Any]]
    missing: Sequence[str]
    blank: Blank
    decimal: Literal["point", "comma"]
    fold: str
    split: str
    split_lists: Mapping[str, Files]
    list_column: str
    first_row: Literal[0, 1]
    test: float
    seed: int
    concept_set: Literal[312, 112]
    skip_unreadable: bool
    like: str | Path
    frames: int
    window: Sequence[float] | Literal["image", "dataset"]
    crop: Sequence[int]
    ultrasound: bool
    cut: bool
    mask_margin: float
    patches: int
    size: int
    square: Literal["pad", "stretch", "crop"]


@dataclass(frozen=True)
class Inspection:
    """A data set's audit. `str()` gives the text that the commands print."""

    uri: str
    fingerprint: str
    audit: Audit
    sheet: Path | None = None

    def __str__(self) -> str:
        return describe(self.audit, self.uri)


def import_data(
    source: Files | Mapping[str, Files],
    folder: str | Path | None = None,
    *,
    out: str | Path,
    overwrite: bool = False,
    address: str | None = None,
    progress: Progress | None = None,
    **options: Unpack[ImportOptions],
) -> Inspection:
    """Make a data set at `out`, a folder or an `s3://` URI.

    `source` is a table or a list of them, a mapping from split names to either, a YAML recipe,
    or the name of a public data set that was downloaded to `folder`. `address` names a Ray cluster
    to prepare the images on, and `progress` is called with the subjects done and their total.

        import_data("cases.csv", out="data", images="{case}_*.png", id="case",
                    label="diagnosis", classes=["benign", "malignant"], concepts=["shape"])
    """
    given = _recipe(source, folder, options)
    store = open_store(out)
    check_destination(store, overwrite)
    if address and given.embeddings:
        raise UserError("--address has no effect: embeddings need no preparation. Leave it out.")
    like = preparation_to_follow(given)
    followed: dict[str, object] = {"cut": like.cut} if like else {}
    if like and like.embedding and not given.embedding_columns:
        followed |= {"embedding_columns": like.embedding.columns}
    table, recipe = _load(given.model_copy(update=followed))
    check_steps(given, recipe)
    how = Options(recipe.skip_unreadable, address, progress, given.given())
    manifest, audit = import_table(table, recipe, like, store, how)
    return Inspection(store.uri, manifest.fingerprint, audit)


def inspect(
    data: str | Path, *, sheet: str | Path | None = None, size: int = 160, verify: bool = False
) -> Inspection:
    """What was imported and what looks wrong.

    `sheet` is a PNG file to draw views of `size` pixels in. They are of development subjects,
    unless every split is sealed. `verify` checks every file against its checksum.
    """
    uri = str(data)
    store = data_store(uri)
    manifest = read_manifest(store)
    if verify:
        for part in manifest.parts:
            part.fetch(store)
    audit = Audit.model_validate_json(manifest.audit.fetch(store))
    # Release 0.1.0 sealed only the splits named like `test`, and did not record which they were.
    sealed = tuple(split.name for split in manifest.splits if split.sealed)
    unsealed = finding(
        "unsealed-splits",
        "Splits that sweeps train on, whatever their names suggest; import again to seal them",
        (name for name in audit.splits if name not in sealed and not is_for_development(name)),
    )
    audit = audit.model_copy(update={"sealed": sealed, "findings": (*audit.findings, *unsealed)})
    inspection = Inspection(uri, manifest.fingerprint, audit)
    if sheet is None:
        return inspection
    if not 8 <= size <= 1024:
        raise UserError(f"The contact sheet's size is {size}. Choose one from 8 to 1024.")
    path = Path(sheet).expanduser()
    if path.suffix.lower() != ".png":
        raise UserError(f"The contact sheet is a PNG image. Give '{sheet}' the ending .png.")
    split = "all" if len(sealed) == len(audit.splits) else "development"
    contact_sheet(open_dataset(uri, split), size).save(png := io.BytesIO(), "PNG")
    open_store(path.parent).write(path.name, png.getvalue())
    return replace(inspection, sheet=path)


def _recipe(
    source: Files | Mapping[str, Files], folder: str | Path | None, options: ImportOptions
) -> Recipe:
    if re.match(r"\w+://", str(source)):
        raise UserError(f"{source} is not on this machine. Copy it and its images here first.")
    if folder is not None or (isinstance(source, str) and source in PUBLIC):
        origin: dict[str, object] = {"public": str(source), "folder": folder}
    elif not isinstance(source, str | Path) or Path(source).suffix.lower() not in (".yaml", ".yml"):
        origin = {"table": source}
    else:
        return read_recipe(Path(source).expanduser(), options)
    return anchored(make_recipe(origin, options, "import"), Path.cwd())


def _load(recipe: Recipe) -> tuple[Table, Recipe]:
    """The table, and the recipe with any defaults that a public data set brings."""
    if recipe.public is not None:
        if recipe.public not in PUBLIC:
            advice = nearest(recipe.public, PUBLIC)
            raise UserError(f"'{recipe.public}' is not a public data set. {advice}")
        if recipe.folder is None:
            raise UserError(f"Name the download's folder: cbm-tune import {recipe.public} FOLDER")
        return PUBLIC[recipe.public](recipe.folder, recipe)
    if not recipe.table:
        raise UserError("The recipe names no table. Add `table: FILE`.")
    needed = {"images": recipe.views, "label": recipe.label, "concepts": recipe.concepts}
    if lacking := [key for key, given in needed.items() if not given]:
        raise UserError(
            f"An import needs --{' and --'.join(lacking)}. See `cbm-tune import --help`."
        )
    if isinstance(recipe.table, dict):
        by_split = {split: _several(paths) for split, paths in recipe.table.items()}
        return read_splits(by_split, recipe.wanted, recipe.sheet), recipe
    paths = _several(recipe.table)
    if len(paths) > 1 and not (recipe.split or recipe.split_lists):
        _refuse_test_tables(paths)
    return read_tables(paths, recipe.wanted, recipe.sheet), recipe


def _several(paths: Path | Sequence[Path]) -> Sequence[Path]:
    return [paths] if isinstance(paths, Path) else paths


def _refuse_test_tables(paths: Sequence[Path]) -> None:
    """Tables with no split are trained on, which nobody wants for `test.csv` or `test/a.csv`."""
    shared = os.path.commonpath(paths)
    for own in (path.relative_to(shared) for path in paths):
        if any(is_sealed(normalise(part)) for part in own.parts):
            raise UserError(
                f"{own} is named like a test split, but tables without a split are all trained "
                "on. Name each table's split, as in train=a.csv train=b.csv test=c.csv."
            )
