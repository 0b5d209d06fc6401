"""The options and the output of `buildtool rollback`."""

from pathlib import Path

import click

from buildtool.cli import options, service_moves
from buildtool.cli.output import Output
from buildtool.release.installing.prefix import InstallPrefix
from buildtool.workflows.rollback import roll_back


@click.command("rollback")
@options.prefix_option
@service_moves.service_option
@click.option(
    "--to", metavar="NAME", help="Switch to this installed release or build, in place of the previous one."
)
@options.timeout_option
@click.pass_obj
def command(
    output: Output, prefix: Path | None, service_name: str | None, to: str | None, timeout: float
) -> None:
    """Go back to the release before the current one. A running service is restarted, and checked."""
    install_prefix = InstallPrefix.from_option(prefix)
    outcomes = roll_back(install_prefix, service_name, to, timeout)
    service_moves.print_moves(output, install_prefix, outcomes)
