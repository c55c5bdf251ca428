"""The commands `train`, `predict` and `evaluate`."""

import shlex
from typing import Any

import click

from cbmtune.cluster.errors import UserError
from cbmtune.tuning.cli.runs import choice_options

_TRUST = click.option("--trust", is_flag=True, help="Let it import the user's code that it names.")
_SPLIT = click.option("--split", help="Default: the test split, or all subjects if there is none.")


@click.command()
@click.argument("source", metavar="RUN|CONFIG")
@click.argument("words", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--out", required=True, help="Folder or s3:// URI for the model.")
@click.option("--overwrite", is_flag=True, help="Replace a model that is there.")
@click.option("--ensemble", is_flag=True, help="Average the run's fold models, with no training.")
@click.option("--sensitivity", type=float, metavar="RATE", help="Set the threshold to reach this.")
@click.option("--specificity", type=float, metavar="RATE", help="Or this.")
@choice_options
@_TRUST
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
    mask = " --mask MASK" if card.preparation.cut or card.config.silhouette else ""
    click.echo("\n".join(decision_text(card)))
    click.echo(f"The model is in {place}, and {CARD_TEXT} there describes it.")
    click.echo(f"Next: cbm-tune predict {shlex.quote(place)} IMAGE...{mask}")


@click.command()
@click.argument("model")
@click.argument("images", nargs=-1, metavar="[IMAGE]...")
@click.option("--set", "known", multiple=True, metavar="CONCEPT=VALUE", help="Correct a concept.")
@click.option("--mask", "masks", multiple=True, help="Each image's mask, if the model needs them.")
@click.option("--json", "as_json", is_flag=True, help="Print the answer as JSON.")
@click.option("--data", help="Predict for every subject of this data set.")
@click.option("--split", default="all", show_default=True, help="Which split of --data.")
@click.option("--out", metavar="FILE.csv", help="Where the rows for --data go.")
@_TRUST
def predict_command(
    model: str,
    images: tuple[str, ...],
    known: tuple[str, ...],
    masks: tuple[str, ...],
    as_json: bool,
    data: str | None,
    split: str,
    out: str | None,
    trust: bool,
) -> None:
    """Predict for one subject's views, or for a whole data set."""
    if bool(images) == bool(data) or bool(data) != bool(out):
        raise UserError("Give one subject's images, or else both --data DATA and --out FILE.csv.")
    if wrong := next((word for word in known if "=" not in word), None):
        raise UserError(f"--set is '{wrong}'. Write CONCEPT=VALUE.")
    corrections = {name: value for name, _, value in (word.partition("=") for word in known)}

    from cbmtune.cbm.tables import to_csv
    from cbmtune.cluster.storage.paths import resolve_output
    from cbmtune.cluster.storage.uris import open_file
    from cbmtune.tuning.api.predict import predict, predict_data
    from cbmtune.tuning.cli.display import describe_answer

    if data and out:
        folder, name = open_file(resolve_output(out))
        rows = predict_data(model, data, split, corrections, trust)
        folder.write(name, to_csv(rows, list(rows[0])))
        click.echo(f"Predictions for {len(rows)} subjects are in {folder}/{name}")
    else:
        answer = predict(model, images, corrections, masks, trust)
        click.echo(_json(answer) if as_json else describe_answer(answer))


@click.command()
@click.argument("model")
@click.argument("words", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--data", required=True, help="An imported data set.")
@_SPLIT
@click.option("--by", multiple=True, metavar="COL", help="Score each value of a kept column apart.")
@click.option("--specificity", default=0.9, show_default=True, help="Give the sensitivity at this.")
@click.option("--json", "as_json", is_flag=True, help="Print the scores as JSON.")
@click.option("--hard", is_flag=True, help="Round the predicted concepts to 0 or 1.")
@click.option("--impurity", is_flag=True, help="Add the oracle impurity score.")
@_TRUST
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


@click.command()
@click.argument("source", metavar="RUN|MODEL")
@click.option("--data", help="For a model: the data set to correct it on.")
@_SPLIT
@click.option("--metric", default="auroc", show_default=True)
@click.option("--error", default=0.0, help="How often the supervisor is wrong.")
@click.option("--mix", nargs=3, default=(1.0, 1.0, 1.0), help="Weights of CUS, CWS and SCS.")
@click.option("--json", "as_json", is_flag=True, help="Print every count, by class, as JSON.")
@_TRUST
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
