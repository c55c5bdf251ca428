"""The command `compare`."""

from typing import Any

import click

from cbmtune.tuning.cli.models import TRUST, map_options


@click.command()
@click.argument("a")
@click.argument("b")
@click.option("--data", help="An imported data set, on which two models are scored.")
@click.option("--split", help="Default: the first sealed split, or all subjects if none is.")
@map_options
@TRUST
def compare_command(**options: Any) -> None:
    """Compare two runs on the same folds, or two models on the same subjects.

    Each score's difference, B less A, has a paired 95% interval.
    """
    from cbmtune.tuning.api.compare import compare

    click.echo(compare(**options))
