"""The command `serve`."""

from typing import Any

import click

from cbmtune.tuning.cli.models import TRUST, map_options
from cbmtune.tuning.cli.runs import choice_options


@click.command()
@click.argument("source", metavar="MODEL|RUN")
@click.option("--data", help="The data set to show. Default: the one that it was trained on.")
@click.option("--split", help="Show this split. A sealed one is shown only if it is named here.")
@click.option("--corrections", metavar="FOLDER", help="Default: MODEL-corrections, beside it.")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", default=8750, show_default=True, help="0 takes any free port.")
@click.option("--certificate", metavar="FILE", help="Serve HTTPS: a PEM certificate with its key.")
@click.option("--upload-mb", default=64.0, show_default=True, help="The largest upload.")
@choice_options
@map_options
@TRUST
def serve_command(**options: Any) -> None:
    """Look at cases, correct their findings and try new images, in a browser or by a JSON API.

    It prints a link with a token, and runs until Ctrl-C.
    """
    from cbmtune.tuning.serve.server import serve

    serve(**options)
