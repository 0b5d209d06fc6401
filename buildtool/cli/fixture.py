"""The argument and the output of `buildtool fixture`."""

import click

from buildtool.cli.output import Output
from buildtool.workflows.fixture import generate_fixture


@click.command("fixture")
@click.argument("name")
@click.pass_obj
def command(output: Output, name: str) -> None:
    """Generate a test model such as dense-q2_0, and print its path."""
    path = generate_fixture(name)
    output.say(str(path))
    output.finish({"path": str(path)})
