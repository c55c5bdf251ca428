"""The commands `train`, `predict` and `evaluate`."""

import re
import shlex
from collections.abc import Callable, Iterator
from functools import wraps
from itertools import chain
from pathlib import Path
from typing import Any

import click

from cbmtune.cluster.errors import UserError
from cbmtune.tuning.cli.runs import choice_options

TRUST = click.option("--trust", is_flag=True, help="Let it import the user's code that it names.")
_SPLIT = click.option("--split", help="Default: the sealed splits, or all subjects if none is.")
_MAPS = {
    "class": ("DATA=MODEL", "Match a class of the data with one of the model's."),
    "concept": ("DATA=MODEL", "Match a concept of the data with one of the model's."),
    "value": ("CONCEPT:DATA=MODEL", "Match a value of a concept with one of the model's."),
}
_PREDICT_OPTIONS = {
    "one subject's images": {"mask", "as_json", "maps", "inputs"},
    "a folder or a table": {
        "out",
        "images",
        "mask",
        "id",
        "label",
        "keep",
        "sheet",
        "maps",
        "inputs",
    },
    "--data": {"out", "data", "split", "names", "maps"},
}


def map_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds --map-class, --map-concept and --map-value, and passes them on as `names`."""

    @wraps(command)
    def run(**options: Any) -> None:
        classes, concepts, values = (
            _pairs(options.pop(f"map_{n}"), f"--map-{n}", _MAPS[n][0]) for n in _MAPS
        )
        by_concept: dict[str, dict[str, str]] = {}
        for both, new in values.items():
            concept, _, old = both.rpartition(":")
            if not concept:
                raise UserError(
                    f"--map-value '{both}={new}' names no concept. Write CONCEPT:{both}={new}"
                )
            by_concept.setdefault(concept, {})[old] = new
        names = {"classes": classes, "concepts": concepts, "values": by_concept}
        command(names={kind: pairs for kind, pairs in names.items() if pairs}, **options)

    for name, (form, text) in reversed(_MAPS.items()):
        click.option(f"--map-{name}", multiple=True, metavar=form, help=text)(run)
    return run


def _pairs(words: tuple[str, ...], option: str, form: str) -> dict[str, str]:
    """Words split at their first equals sign. That of `<=` or `>=` belongs to a value."""
    pairs: dict[str, str] = {}
    for word in words:
        name, *value = re.split("(?<![<>])=", word, maxsplit=1)
        if not value:
            raise UserError(f"{option} is '{word}'. Write {form}.")
        if pairs.setdefault(name, value[0]) != value[0]:
            raise UserError(f"{option} gives '{name}' two values. Keep one.")
    return pairs


@click.command()
@click.argument("source", metavar="RUN|CONFIG")
@click.argument("words", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--out", required=True, help="Folder or s3:// URI for the model.")
@click.option("--overwrite", is_flag=True, help="Replace a model that is there.")
@click.option("--ensemble", is_flag=True, help="Average the run's fold models, with no training.")
@click.option("--sensitivity", type=float, metavar="RATE", help="Set the threshold to reach this.")
@click.option("--specificity", type=float, metavar="RATE", help="Or this.")
@choice_options
@TRUST
def train_command(words: tuple[str, ...], **options: Any) -> None:
    """Make a model from a run's winner, or from a YAML configuration.

    It is refitted on all development subjects, and calibrated on the run's out-of-fold
    predictions. KEY=VALUE overrides data, seed or a setting.
    """
    from cbmtune.cluster.storage.paths import resolve_output
    from cbmtune.tuning.api.train import train
    from cbmtune.tuning.spec.sweep_spec import parse_overrides

    overrides = parse_overrides(words)
    if misplaced := overrides.keys() & options.keys():
        raise UserError(f"'{misplaced.pop()}' is not a setting. See `cbm-tune train --help`.")
    card = train(**options, **overrides).card

    from cbmtune.cbm.saved.card_text import decision_text
    from cbmtune.cbm.saved.model import CARD_TEXT

    place = resolve_output(options["out"])
    mask = " --mask MASK" if card.needs_masks else ""
    inputs = "".join(f" --input {shlex.quote(f'{v.name}=VALUE')}" for v in card.meaning.variables)
    click.echo("\n".join(decision_text(card)))
    click.echo(f"The model is in {place}, and {CARD_TEXT} there describes it.")
    file = "FILE.npy" if card.embeddings else "IMAGE"
    views = " ".join(f"{name}={file}" for name in card.meaning.views) or f"{file}..."
    click.echo(f"Next: cbm-tune predict {shlex.quote(place)} {views}{mask}{inputs}")


@click.command()
@click.argument("model")
@click.argument("paths", nargs=-1, metavar="[[NAME=]IMAGE... | FOLDER | TABLE]")
@click.option("--set", "known", multiple=True, metavar="CONCEPT=VALUE", help="Correct a concept.")
@click.option(
    "--input",
    "inputs",
    multiple=True,
    metavar="NAME=VALUE",
    help="A clinical variable; no value if unknown.",
)
@click.option("--mask", multiple=True, help="Each image's mask; for a folder or table, a pattern.")
@click.option("--json", "as_json", is_flag=True, help="Print one subject's answer as JSON.")
@click.option(
    "--maps", metavar="FOLDER", help="Draw where each concept was seen, into this folder."
)
@click.option("--out", metavar="FILE.csv", help="Write a row for each subject here.")
@click.option(
    "--images", multiple=True, metavar="[NAME=]PATTERN", help="A subject's files: '{case}_*.png'."
)
@click.option("--id", metavar="COL", help="The table's column that names each subject.")
@click.option(
    "--label", metavar="COL", help="The table's column with the true class, if it has one."
)
@click.option("--keep", multiple=True, metavar="COLS", help="Columns of the table to copy.")
@click.option("--sheet", help="The table's sheet.")
@click.option("--data", help="Predict for every subject of this imported data set.")
@click.option("--split", help="Only this split of --data.")
@map_options
@TRUST
def predict_command(
    model: str, paths: tuple[str, ...], known: tuple[str, ...], trust: bool, **options: Any
) -> None:
    """Predict for one subject's images, or for each subject of a folder, table or data set."""
    corrections, data, out = (
        _pairs(known, "--set", "CONCEPT=VALUE"),
        options["data"],
        options["out"],
    )
    inputs = _pairs(options["inputs"], "--input", "NAME=VALUE")
    many = bool(data) or (len(paths) == 1 and Path(paths[0]).is_dir())
    if bool(paths) == bool(data) or (many and not out) or (out and len(paths) > 1):
        raise UserError(
            "Give one subject's images. For many subjects, give one FOLDER, one TABLE or "
            "--data DATA, with --out FILE.csv."
        )
    use = "--data" if data else "a folder or a table" if out else "one subject's images"
    given = {name for name, value in options.items() if value}
    if idle := sorted(given - _PREDICT_OPTIONS[use]):
        option = {"names": "map-...", "as_json": "json", "inputs": "input"}.get(idle[0], idle[0])
        raise UserError(f"--{option} has no effect with {use}. Leave it out.")
    if out and len(options["mask"]) > 1:
        raise UserError("--mask is given twice. Give one pattern, which may have a * in it.")

    from cbmtune.cbm.saved.model import Model
    from cbmtune.datasets.importing.patterns import by_view_name
    from cbmtune.tuning.api.predict import predict
    from cbmtune.tuning.api.predict_many import data_rows, file_rows
    from cbmtune.tuning.cli.display import describe_answer

    loaded = Model.load(model, trust)
    named = bool(loaded.card.meaning.views)
    if corrections and not loaded.card.config.kind.has_concepts:
        raise UserError(f"{model} is a black box with no concepts. Leave out --set.")
    if data:
        split = options["split"] or "all"
        _write(data_rows(loaded, data, split, corrections, options["names"], options["maps"]), out)
    elif out:
        own = {name: options[name] for name in ("images", "id", "label", "sheet", "maps")}
        own["images"] = by_view_name(own["images"], "--images") if named else own["images"]
        own["mask"] = next(iter(options["mask"]), None)
        own["keep"] = [name.strip() for names in options["keep"] for name in names.split(",")]
        _write(file_rows(loaded, paths[0], corrections, inputs=inputs, **own), out, paths[0])
    elif loaded.card.config.kind.oracle and not corrections:
        raise UserError(f"{model} reads recorded concepts and no image. Give them with --set.")
    else:
        images = by_view_name(paths, "The image") if named else paths
        answer = predict(
            loaded, images, corrections, options["mask"], inputs=inputs, maps=options["maps"]
        )
        click.echo(_json(answer) if options["as_json"] else describe_answer(answer))
    if options["maps"]:
        click.echo(f"The maps are in {options['maps']}. Start with an overview.png.", err=True)


def _write(rows: Iterator[dict[str, object]], out: str, source: str = "") -> None:
    from cbmtune.cbm.table_formats import to_csv
    from cbmtune.cluster.storage.paths import resolve_output
    from cbmtune.cluster.storage.uris import open_file
    from cbmtune.datasets.words import printable

    place = resolve_output(out)
    if Path(place).resolve() == Path(source).resolve():
        raise UserError(f"--out would replace the table {source}. Choose another file.")
    if Path(place).is_dir():
        raise UserError(f"--out is the folder {out}. Name a file, such as predictions.csv.")
    folder, name = open_file(place)
    problems = []

    def noted(row: dict[str, object]) -> dict[str, object]:
        problems.append(row["problem"])
        return row

    first = next(rows)
    folder.write(name, to_csv(map(noted, chain([first], rows)), list(first)))
    faults = list(filter(None, problems))
    click.echo(f"Predictions for {len(problems) - len(faults)} subjects are in {folder}/{name}")
    if faults:
        told = f"{len(faults)} more have none, and the column `problem` says why. {faults[0]}"
        click.echo(printable(told), err=True)


@click.command()
@click.argument("model")
@click.argument("words", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--data", required=True, help="An imported data set.")
@_SPLIT
@click.option("--by", multiple=True, metavar="COL", help="Score each value of a kept column apart.")
@click.option("--specificity", default=0.9, show_default=True, help="Give the sensitivity at this.")
@click.option("--json", "as_json", is_flag=True, help="Print the scores as JSON.")
@click.option("--report", metavar="FOLDER", help="Write a page, tables and figures here.")
@click.option("--hard", is_flag=True, help="Round the predicted concepts to 0 or 1.")
@click.option("--impurity", is_flag=True, help="Add the oracle impurity score.")
@map_options
@TRUST
def evaluate_command(model: str, words: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Score a model on subjects that it has not seen.

    KEY=VALUE shifts the data, as in corruption=fog severity=3, background=0.3, or attribute=NAME
    agreement=0.5.
    """
    from cbmtune.cluster.documents import validate
    from cbmtune.datasets.shifts.shift import Shift
    from cbmtune.tuning.spec.sweep_spec import parse_overrides

    shift = validate(Shift, parse_overrides(words), "evaluate")

    from cbmtune.tuning.api.evaluate import evaluate
    from cbmtune.tuning.cli.display import describe_evaluation

    found = evaluate(model, **options, **shift.model_dump())
    click.echo(_json(found) if as_json else describe_evaluation(found))
    if options["report"]:
        click.echo(f"Each split's report.html is in its folder in {options['report']}.", err=True)


@click.command()
@click.argument("source", metavar="RUN|MODEL")
@click.option("--data", help="For a model: the data set to correct it on.")
@_SPLIT
@click.option("--metric", default="auroc", show_default=True)
@click.option("--error", default=0.0, help="How often the supervisor is wrong.")
@click.option("--mix", nargs=3, default=(1.0, 1.0, 1.0), help="Weights of CUS, CWS and SCS.")
@click.option("--json", "as_json", is_flag=True, help="Print every count, by class, as JSON.")
@map_options
@TRUST
def interventions_command(source: str, as_json: bool, **options: Any) -> None:
    """Show how the score changes as concepts are corrected, in several orders."""
    from cbmtune.tuning.api.interventions import interventions
    from cbmtune.tuning.cli.display import describe_curves

    curves = interventions(source, **options)
    click.echo(_json(curves) if as_json else describe_curves(curves))


def _json(result: object) -> str:
    """Strict JSON, in which an undefined number is null."""
    from pydantic_core import to_json

    return to_json(result, indent=2, inf_nan_mode="null").decode()
