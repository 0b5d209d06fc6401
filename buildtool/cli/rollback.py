"""The options and the output of `buildtool rollback`."""

from pathlib import Path

import click

from buildtool.cli import options
from buildtool.cli.output import Output
from buildtool.release.installing.prefix import InstallPrefix
from buildtool.workflows.rollback import roll_back


@click.command("rollback")
@options.prefix_option
@click.option(
    "--to", metavar="NAME", help="Switch to this installed version, in place of the previous version."
)
@click.pass_obj
def command(output: Output, prefix: Path | None, to: str | None) -> None:
    """Go back to the version that was installed before the current one."""
    install_prefix = InstallPrefix.from_option(prefix)
    verdict = roll_back(install_prefix, to)
    output.say(f"{install_prefix.current_link} is now {install_prefix.current}. Restart what runs from it.")
    output.finish(install_prefix.summary() | {"verdict": verdict.status, "reached": verdict.reached})
