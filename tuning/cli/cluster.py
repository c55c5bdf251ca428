"""`cbm-tune cluster`: start, end and try out a Ray cluster."""

from pathlib import Path

import click

from cbmtune.cluster.proxies import proxies_loopback


@click.group("cluster")
def cluster_command() -> None:
    """Start, end or check a Ray cluster."""


@cluster_command.command()
@click.option(
    "--port",
    type=click.IntRange(1, 65535),
    default=8265,
    show_default=True,
    help="The dashboard's port, on loopback.",
)
def up(port: int) -> None:
    """Start a head on this machine for `ray job submit`, in the current folder."""
    from cbmtune.cluster.runtime import head

    dashboard = head.up(port).dashboard
    program = "python tuning/sweep.py" if Path("tuning/sweep.py").exists() else "cbm-tune sweep"
    click.echo(f"The head is up, and its jobs run in {Path.cwd()}.")
    click.echo(f"Dashboard: {dashboard} (`ray get-auth-token` prints its token)")
    if proxies_loopback():
        click.echo("This shell has a proxy, which would get Ray's requests and its token.")
    exempt = "no_proxy=127.0.0.1 " if proxies_loopback() else ""
    click.echo(f"Next: {exempt}ray job submit -- {program}")


@cluster_command.command()
def down() -> None:
    """End the head that `up` started, and its jobs. Other Ray processes are left alone."""
    from cbmtune.cluster.runtime import head

    click.echo("The head is down." if head.down() else "No head from `cluster up` is running.")


@cluster_command.command()
@click.option("--data", metavar="DATA", help="A data set that every node must be able to read.")
@click.option("--out", metavar="RUN", help="A location that every node must be able to write.")
@click.option(
    "--encoder", metavar="NAME", help="An encoder that every node must be able to load and run."
)
@click.option("--address", metavar="HOST:PORT", help="The cluster's head, if not RAY_ADDRESS.")
def check(data: str | None, out: str | None, encoder: str | None, address: str | None) -> None:
    """Try every node: versions, GPUs, storage and encoder weights."""
    from cbmtune.cluster.runtime.check import check as check_nodes
    from cbmtune.tuning.api.encoder_check import encoder_probes

    with encoder_probes(encoder, out) as probes:
        reports = check_nodes(data, out, address, probes)
    for report in reports:
        click.echo(f"{report.host}: {report.cpus} CPUs, {', '.join(report.gpus) or 'no GPU'}")
        click.echo(f"  {', '.join(' '.join(pair) for pair in report.versions.items())}")
        for problem in report.problems:
            click.echo(f"  Problem: {problem}")
    if unfit := sum(bool(report.problems) for report in reports):
        raise click.ClickException(f"{unfit} of {len(reports)} nodes cannot run a sweep.")
    click.echo("Every node is ready.")
