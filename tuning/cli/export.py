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
    from cbmtune.tuning.api.export import DESCRIPTION, FLOAT32, GRAPH, export

    agreement, place = export(model, out, **options).agreement, resolve_output(out)
    click.echo(f"The graph is {place}/{GRAPH}, and {DESCRIPTION} there describes it.")
    twin = model if agreement.bfloat16 is None else f"{place}/{FLOAT32}"
    click.echo(
        f"On {agreement.inputs}, its probabilities are within {agreement.float32:.1g} of those "
        f"that `cbm-tune predict {twin}` gives."
    )
    if agreement.bfloat16 is not None:
        click.echo(
            f"That is the same model in float32. {model} rounds to bfloat16, which ONNX Runtime "
            f"cannot, and differs by up to {agreement.bfloat16:.1g}. To score what you hand over, "
            f"evaluate {twin}."
        )
