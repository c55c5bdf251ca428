"""The command `copy`."""

import click


@click.command()
@click.argument("source")
@click.argument("target")
def copy_command(source: str, target: str) -> None:
    """Copy a data set, run or model between a folder and S3.

    Every file is checked. The same command resumes a copy, or brings it up to date.
    """
    from cbmtune.tuning.api.copy import copy

    copied = copy(source, target)
    click.echo(
        f"{copied.target} is complete. Copied {copied.transferred} of its {copied.files} files "
        f"({copied.bytes / 1e6:.1f} MB)."
    )
