import json

import click

from buildtool.recipe import jsonschema


@click.command("schema")
def command() -> None:
    """Print the recipe's JSON Schema, for editors."""
    click.echo(json.dumps(jsonschema.generate(), indent=2))
