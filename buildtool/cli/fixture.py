"""The options and the output of `buildtool fixture`."""

import click

from buildtool.cli.output import Output
from buildtool.workflows.fixture import generate_fixture


@click.command("fixture")
@click.argument("name", required=False)
@click.option(
    "--like",
    metavar="GGUF",
    help="Make a thin model with this file's shapes and types. Its header is enough.",
)
@click.option(
    "--layers",
    type=click.IntRange(min=1),
    metavar="N",
    help="Keep N layers. With --like, the default is one group of layers and one layer more.",
)
@click.pass_obj
def command(output: Output, name: str | None, like: str | None, layers: int | None) -> None:
    """Generate a test model such as dense-q2_0 or 27b+layers=5, and print its path."""
    path = generate_fixture(name, like, layers)
    output.say(str(path))
    output.finish({"path": str(path)})
