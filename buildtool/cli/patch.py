from typing import Any

import click

from buildtool.cli import options
from buildtool.cli.output import Output
from buildtool.errors import PatchError


@click.group("patch")
def command() -> None:
    """Work with a recipe's series of patches."""


@command.command("check")
@options.recipe
@options.locked
@click.pass_obj
def check(output: Output, recipe: str | None, locked: bool) -> None:
    """Apply the series to the pinned commit, compiling nothing."""

    def show(summary: dict[str, Any]) -> None:
        for patch in summary.get("patches", ()):
            output.say(f"{patch['status']:<18}{patch['name']}")

    try:
        summary = options.open_project(recipe, locked=locked).series.summary()
    except PatchError as error:
        show(error.data)
        raise
    show(summary)
    output.say(f"tree {summary['tree']}")
    output.result(summary)
