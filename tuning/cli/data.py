"""The `import` and `inspect` commands."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from cbmtune.cluster.errors import UserError

_NAMED_FILE = re.compile(r"([\w -]+)=(.+)")
_TABLE_FILE = re.compile(r".*\.(csv|tsv|tab|txt|xls[xmb]?|ods|parquet|pq)", re.IGNORECASE)


@click.command("import", short_help="Make a data set from a table and its images.")
@click.argument("sources", nargs=-1, required=True, metavar="TABLE...")
@click.option("--out", required=True, metavar="DATA", help="A folder or an s3:// URI.")
@click.option(
    "--images",
    multiple=True,
    metavar="[NAME=]PATTERN",
    help="A row's files, such as '{case}_*.jpg'. Repeat it for more views, which may have names.",
)
@click.option(
    "--embeddings",
    multiple=True,
    metavar="[NAME=]FILE",
    help="In place of images: a Parquet or .npy file of vectors, or a pattern of .npy files.",
)
@click.option("--embedding-columns", metavar="NAME", help="Those of a Parquet file, such as 'f*'.")
@click.option("--label", metavar="COL", help="The column to predict.")
@click.option("--concepts", multiple=True, metavar="A,B,C", help="The columns of findings.")
@click.option(
    "--inputs",
    multiple=True,
    metavar="A,B",
    help="Clinical variables to give the model, such as age.",
)
@click.option(
    "--class",
    "classes",
    multiple=True,
    metavar="NAME[=V1,V2]",
    help="A class; repeat it, with the positive one last. Other rows are left out.",
)
@click.option("--id", metavar="COL", help="Rows that share it are one subject.")
@click.option("--group", metavar="COL", help="What must never straddle folds, such as the patient.")
@click.option(
    "--not-patient",
    multiple=True,
    metavar="COL",
    help="A column not to take for patients.",
)
@click.option("--keep", multiple=True, metavar="A,B", help="Columns to store for `evaluate --by`.")
@click.option("--fold", metavar="COL", help="Your own folds.")
@click.option("--split", metavar="COL", help="A column that says train, val or test.")
@click.option(
    "--split-list",
    "split_lists",
    multiple=True,
    metavar="SPLIT=FILE",
    help="A file that lists a split's ids or row numbers; repeat it.",
)
@click.option("--list-column", metavar="COL", help="The column whose values the lists hold.")
@click.option(
    "--first-row", type=click.Choice([0, 1]), help="The lists hold row numbers that start here."
)
@click.option("--test", type=float, metavar="SHARE", help="Seal this share as the test split.")
@click.option("--seed", type=int, metavar="N", help="For --test and --patches.  [default: 0]")
@click.option("--sheet", metavar="NAME", help="The sheet of a workbook.")
@click.option("--map", multiple=True, metavar="COL:OLD=NEW", help="Rename a value; repeat it.")
@click.option("--multi", multiple=True, metavar="COL=SEP", help="Cells list several findings.")
@click.option("--bins", multiple=True, metavar="COL=E1,E2", help="Cut a number at these edges.")
@click.option("--continuous", multiple=True, metavar="COL", help="Keep a column as numbers.")
@click.option("--categorical", multiple=True, metavar="COL", help="Read a column as categories.")
@click.option("--missing", multiple=True, metavar="TEXT", help="A value that means not recorded.")
@click.option(
    "--blank",
    type=click.Choice(["missing", "absent"]),
    help="What an empty cell means.  [default: missing]",
)
@click.option("--decimal", type=click.Choice(["point", "comma"]), help="How to read 1,234.")
@click.option("--like", metavar="MODEL", help="Prepare images as for this model or data set.")
@click.option(
    "--window",
    metavar="CENTRE,WIDTH",
    help="The values that become black to white; or `image` or `dataset` for their range.",
)
@click.option("--size", type=int, metavar="N", help="The longest stored side.  [default: 512]")
@click.option("--crop", metavar="L,T,R,B", help="Cut this box, in pixels, from every image.")
@click.option("--mask", metavar="PATTERN", help="A row's masks. Images are cut around them.")
@click.option(
    "--cut/--no-cut",
    default=None,
    help="--no-cut lets masks teach where to look, so new images need none.",
)
@click.option(
    "--mask-margin", type=float, metavar="SHARE", help="Room around a mask.  [default: 0.25]"
)
@click.option(
    "--ultrasound/--no-ultrasound", default=None, help="Inpaint marks, trim and equalise scans."
)
@click.option("--patches", type=int, metavar="N", help="Turn each image into N patch views.")
@click.option(
    "--frames", type=int, metavar="N", help="The most views from one file.  [default: 16]"
)
@click.option(
    "--square",
    type=click.Choice(["pad", "stretch", "crop"]),
    help="How a view is made square for the model.  [default: pad]",
)
@click.option("--concept-set", type=click.Choice([312, 112]), help="For cub.  [default: 312]")
@click.option("--skip-unreadable", is_flag=True, default=None, help="List bad images and go on.")
@click.option("--overwrite", is_flag=True, help="Replace the data set at --out.")
@click.option("--address", metavar="ADDRESS", help="Prepare the images on this Ray cluster.")
def import_command(sources: tuple[str, ...], out: str, **flags: Any) -> None:
    """Make a data set from a CSV, Excel or Parquet table and the images that it names.

    \b
      cbm-tune import cases.xlsx --out data --images 'scans/{case}_*.png' --id case \\
        --label diagnosis --class benign --class malignant --concepts shape,margin
      cbm-tune import train=a.csv train=b.csv test=c.csv --out data ...
      cbm-tune import cases.csv --split-list test=test_ids.txt --out data ...
      cbm-tune import recipe.yaml --out data
      cbm-tune import appendicitis|awa2|celeba|cub FOLDER --out data

    A pattern is relative to the table's folder. In it, {column} stands for a cell and * for any
    text. Every match is a view.
    """
    from cbmtune.datasets.api import import_data
    from cbmtune.datasets.importing.patterns import by_view_name
    from cbmtune.tuning.outputs.progress import progress

    source, folder = _source(sources)
    flags["columns"] = _column_rules(flags)
    flags |= {name: by_view_name(flags[name], f"--{name}") for name in ("images", "embeddings")}
    flags["split_lists"] = _by_split(flags["split_lists"])
    flags |= {
        name: ",".join(flags[name]) or None
        for name in ("concepts", "inputs", "keep", "not_patient")
    }
    options = {name: value for name, value in flags.items() if value not in (None, (), {})}
    with progress("subjects") as update:
        imported = import_data(source, folder, out=out, progress=update, **options)
    click.echo(str(imported))
    data = shlex.quote(out)
    click.echo("" if imported.audit.embeddings else f"\nSee the images:  cbm-tune inspect {data}")
    if len(imported.audit.sealed) < len(imported.audit.splits):
        click.echo(f"Start a search:  cbm-tune sweep data={data}")


@click.command("inspect", short_help="Show what was imported, and what looks wrong.")
@click.argument("data")
@click.option("--all", "everything", is_flag=True, help="List every case of every finding.")
@click.option("--sheet", metavar="FILE.png", help="The contact sheet.  [default: NAME-sheet.png]")
@click.option("--no-sheet", is_flag=True, help="Draw no contact sheet.")
@click.option("--size", type=int, metavar="N", help="A view's side on the sheet.  [default: 160]")
@click.option("--verify", is_flag=True, help="Check every file against its checksum.")
@click.option("--recipe", is_flag=True, help="Print only the recipe that made the data set.")
@click.option("--json", "as_json", is_flag=True, help="Print only the audit, as JSON.")
def inspect_command(
    data: str,
    everything: bool,
    sheet: str | None,
    no_sheet: bool,
    size: int | None,
    verify: bool,
    recipe: bool,
    as_json: bool,
) -> None:
    """Show a data set's counts and audit, and draw its images as a model will see them."""
    from cbmtune.cluster.documents import dump_yaml
    from cbmtune.datasets.api import inspect
    from cbmtune.datasets.inspection.audit_text import describe

    only = [name for name, on in (("--recipe", recipe), ("--json", as_json)) if on]
    if len(only) + everything > 1 or (sheet and no_sheet):
        raise UserError("Choose among --all, --json and --recipe, and --sheet or --no-sheet.")
    if size and not sheet and (no_sheet or only):
        raise UserError("--size has no effect, since no contact sheet is drawn. Leave it out.")
    if not (sheet or no_sheet or recipe or as_json or inspect(data).audit.embeddings):
        sheet = re.sub(r"[^\w.-]+", "-", Path(data).resolve().name) + "-sheet.png"
    found = inspect(
        data, sheet=None if no_sheet else sheet, size=160 if size is None else size, verify=verify
    )
    if recipe:
        click.echo(dump_yaml(found.audit.recipe), nl=False)
    elif as_json:
        click.echo(found.audit.model_dump_json(indent=2))
    else:
        click.echo(describe(found.audit, found.uri, everything))
        if verify:
            click.echo("\nEvery file matches its checksum.")
        if found.sheet:
            click.echo(f"\nContact sheet: {found.sheet}")


def _source(sources: tuple[str, ...]) -> tuple[str | list[str] | dict[str, list[str]], str | None]:
    """The arguments as a recipe, as tables, as named tables, or as a public name and its folder."""
    if any(_NAMED_FILE.fullmatch(each) and not Path(each).exists() for each in sources):
        return _by_split(sources), None
    if len(sources) == 1:
        return sources[0], None
    if len(sources) == 2 and sources[0].isalnum():
        return sources[0], sources[1]
    if others := [each for each in sources if not _TABLE_FILE.fullmatch(each)]:
        raise UserError(
            f"Got {len(sources)} tables, but '{others[0]}' is not named like one. Put quotes "
            "around a pattern, and no spaces in a list."
        )
    return list(sources), None


def _by_split(arguments: tuple[str, ...]) -> dict[str, list[str]]:
    files = defaultdict(list)
    for text in arguments:
        if not (match := _NAMED_FILE.fullmatch(text)):
            raise UserError(f"'{text}' has no split. Write it like train={text} or test={text}.")
        files[match[1]].append(match[2])
    return dict(files)


def _column_rules(flags: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Take the per-column options out of `flags`, in the form that a recipe gives them."""
    rules: dict[str, dict[str, Any]] = defaultdict(dict)

    def parts(option: str, form: str, example: str) -> Iterator[tuple[str, ...]]:
        for text in flags.pop(option):
            if not (match := re.fullmatch(form, text)):
                raise UserError(f"--{option} is '{text}'. Write it like --{option} '{example}'.")
            yield match.groups()

    def once(where: dict[str, Any], key: str, value: str, what: str) -> None:
        if where.setdefault(key, value) != value:
            raise UserError(f"{what} is given twice: '{where[key]}' and '{value}'. Keep one.")

    for column, old, new in parts("map", "([^:]+):(.*)=(.*)", "margin:ill-defined=ill defined"):
        once(rules[column].setdefault("map", {}), old, new, f"--map for {column}:{old}")
    for column, separator in parts("multi", "([^=]+)=(.+)", "margin=&"):
        rules[column].setdefault("separators", []).append(separator)
    for column, edges in parts("bins", "(.+)=(.+)", "age=40,60"):
        once(rules[column], "bins", edges, f"--bins for {column}")
    for kind in ("continuous", "categorical"):
        for column in filter(None, ",".join(flags.pop(kind)).split(",")):
            once(rules[column], "kind", kind, f"The kind of {column}")
    return dict(rules)
