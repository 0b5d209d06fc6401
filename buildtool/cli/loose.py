"""The options with which `smoke` and `verify` take a binary and models in place of a recipe's."""

import os
from pathlib import Path

import click

from buildtool.checks.subject import Setup
from buildtool.cli.options import FILE, Command
from buildtool.models import files
from buildtool.recipe import paths
from buildtool.recipe.schema import Model


def assignments(
    context: click.Context, option: click.Parameter, values: tuple[str, ...]
) -> list[dict[str, str]]:
    if bad := [value for value in values if "=" not in value or not value.partition("=")[0].isidentifier()]:
        raise click.BadParameter(f"'{bad[0]}' is not NAME=VALUE")
    return [dict([value.split("=", 1)]) for value in values]


def options(command: Command) -> Command:
    for option in (
        click.option(
            "--env", multiple=True, metavar="NAME=VALUE", callback=assignments, help="Set for the servers."
        ),
        click.option("--draft", metavar="GGUF", help="The draft model."),
        click.option(
            "--target", metavar="GGUF", help="The target model, in place of the profiles; or fixture:NAME."
        ),
        click.option("--binary", type=FILE, help="A llama-server to check, in place of a recipe's build."),
    ):
        command = option(command)
    return command


def setups(
    binary: Path | None,
    target: str | None,
    draft: str | None,
    flags: tuple[str, ...],
    env: list[dict[str, str]],
) -> list[Setup]:
    """The one profile that the command line describes; none if it leaves that to the recipe."""
    if target is None:
        if binary or draft or flags or env:
            raise click.UsageError("--binary, --draft, --env and flags after `--` need --target.")
        return []
    args = tuple(paths.anchor_files(flags, Path.cwd()))
    merged = {name: value for pair in env for name, value in pair.items()}
    return [Setup("command-line", model(target), model(draft) if draft else None, args, merged)]


def model(name: str) -> files.ModelFile:
    if name.startswith("fixture:"):
        return files.obtain(Model(fixture=name.removeprefix("fixture:") or "?"))
    return files.obtain(Model(path=Path(os.path.expanduser(name)).absolute()))
