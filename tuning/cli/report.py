"""The command `report`."""

from typing import Any

import click


@click.command()
@click.argument("run")
@click.option("--out", metavar="FILE", help="Write the page here, and not to RUN/report.html.")
@click.option(
    "--tables", metavar="FOLDER", help="Also write each table as CSV, Markdown and LaTeX."
)
@click.option("--study", metavar="FILE", help="Also write the study, for optuna-dashboard.")
@click.option(
    "--interventions/--no-interventions",
    default=True,
    help="Whether to compute missing intervention curves, which runs the winner on the data.",
)
@click.option("--trust", is_flag=True, help="Allow the code that the winner names to be imported.")
def report_command(run: str, **options: Any) -> None:
    """Write a run's report as one page, live or finished."""
    from cbmtune.tuning.report import report

    click.echo(f"Wrote {report(run, **options)}")
    for written in filter(None, (options["tables"], options["study"])):
        click.echo(f"Wrote {written}")
