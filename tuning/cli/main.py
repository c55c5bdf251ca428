"""The `cbm-tune` command."""

import atexit
import gc
import sys
from collections.abc import Sequence

import click

from cbmtune import __version__
from cbmtune.cluster.errors import UserError
from cbmtune.tuning.cli import models, runs
from cbmtune.tuning.cli.cluster import cluster_command
from cbmtune.tuning.cli.compare import compare_command
from cbmtune.tuning.cli.copy import copy_command
from cbmtune.tuning.cli.data import import_command, inspect_command
from cbmtune.tuning.cli.export import export_command
from cbmtune.tuning.cli.repeats import refuse_repeats
from cbmtune.tuning.cli.report import report_command
from cbmtune.tuning.cli.serve import serve_command

_COMMANDS = {
    "import": import_command,
    "inspect": inspect_command,
    "sweep": runs.sweep_command,
    "status": runs.status_command,
    "report": report_command,
    "best": runs.best_command,
    "train": models.train_command,
    "predict": models.predict_command,
    "evaluate": models.evaluate_command,
    "compare": compare_command,
    "interventions": models.interventions_command,
    "export": export_command,
    "serve": serve_command,
    "copy": copy_command,
    "cluster": cluster_command,
}


class _InOrderOfUse(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        refuse_repeats(self, args)
        return super().parse_args(ctx, args)


@click.group(
    cls=_InOrderOfUse, commands=_COMMANDS, context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(__version__)
def cli() -> None:
    """Find the best concept bottleneck model for your images and findings."""


def main(arguments: Sequence[str] | None = None) -> None:
    # Importing torch or Ray makes many objects and little garbage. Collecting among them at the
    # usual pace, and again at exit, adds over a second to `train` and `evaluate`.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    try:
        cli(arguments, prog_name="cbm-tune")
    except UserError as error:
        sys.exit(f"Error: {error}")
