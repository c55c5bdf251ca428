"""The commands `sweep`, `status` and `best`."""

from collections.abc import Callable
from typing import Any

import click


def choice_options(command: Callable[..., None]) -> Callable[..., None]:
    """The ways to choose a configuration other than the winner."""
    for option in (
        click.option("--point", type=int, help="This point of the Pareto front, from 1."),
        click.option("--variant", help="The best of this variant, model or row."),
        click.option("--id", help="The configuration whose id starts so."),
    ):
        command = option(command)
    return command


@click.command()
@click.argument("words", nargs=-1, metavar="[SPEC] [KEY=VALUE]...")
def sweep_command(words: tuple[str, ...]) -> None:
    """Search for the best configuration, or resume that search.

    SPEC is a YAML file, or a preset such as coop-table1. KEY=VALUE overrides it, as in
    data=breast trials=32 space.lr=1e-3. With neither, the built-in data is searched offline.
    """
    from cbmtune.tuning.outputs.status_text import describe_run
    from cbmtune.tuning.spec.sweep_spec import parse_overrides

    spec = words[0] if words and "=" not in words[0] else None
    overrides = parse_overrides(words[1:] if spec else words)

    from cbmtune.tuning.api.sweep import sweep

    click.echo(describe_run(sweep(spec, **overrides)))


@click.command()
@click.argument("run")
@click.option("--top", default=10, type=click.IntRange(1), help="Rows of the leaderboard to show.")
def status_command(run: str, top: int) -> None:
    """Show a run's progress and leaderboard, live or finished."""
    from cbmtune.tuning.outputs.status_text import describe_run
    from cbmtune.tuning.state.summary import status

    click.echo(describe_run(status(run), top))


@click.command()
@click.argument("run")
@choice_options
def best_command(run: str, **choice: Any) -> None:
    """Print the winning configuration, or another, as YAML."""
    from cbmtune.cluster.documents import dump_yaml
    from cbmtune.tuning.api.best import best

    click.echo(dump_yaml(best(run, **choice).model_dump()), nl=False)
