import click

from buildtool.cli.output import Output
from buildtool.models import fixtures


@click.command("fixture")
@click.argument("name")
@click.pass_obj
def command(output: Output, name: str) -> None:
    """Generate a test model such as dense-q2_0, and print its path."""
    path = fixtures.obtain(fixtures.parse(name))
    output.say(str(path))
    output.result({"path": str(path)})
