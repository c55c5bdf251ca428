"""The command `export`."""

from typing import Any

import click

from cbmtune.tuning.cli.models import TRUST


@click.command()
@click.argument("model")
@click.option("--out", required=True, help="Folder or s3:// URI for the files.")
@click.option("--overwrite", is_flag=True, help="Replace an export that is there.")
@TRUST
def export_command(model: str, out: str, **options: Any) -> None:
    """Write a model as an ONNX graph, with a description of its inputs and outputs."""
    from cbmtune.cluster.storage.paths import resolve_output
    from cbmtune.tuning.api.export import DESCRIPTION, GRAPH, export

    agreement, place = export(model, out, **options).agreement, resolve_output(out)
    click.echo(f"The graph is {place}/{GRAPH}, and {DESCRIPTION} there describes it.")
    click.echo(
        f"On {agreement.inputs}, its probabilities are within {agreement.difference:.1g} of those "
        f"that `cbm-tune predict {model}` gives."
    )
