"""The output of `buildtool schema`."""

import click

from buildtool.workflows.schema import render_recipe_schema


@click.command("schema")
def command() -> None:
    """Print the recipe's JSON Schema, for editors."""
    click.echo(render_recipe_schema())
