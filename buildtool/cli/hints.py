"""Completes the commands that messages suggest, so that each works as it is printed.

A step that fails deep down can only say `buildtool lock`. Typed like that, the command would work on ./recipe.yaml,
and not on the recipe that the user had named.
"""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import click

SUGGESTED_COMMAND = re.compile(r"`buildtool ([^`]+)`")
# These options say what a command works on. They mean the same in every command that has them.
_CARRIED_OPTIONS = ("--arch", "--as-card", "--prefix", "--worktree", "--binary", "--target", "--draft")
# These mean the same only among the subcommands of one group.
_CARRIED_IN_GROUP = ("--dir",)


@dataclass(frozen=True)
class ParsedCommand:
    """A command line, split at the end of the command's name."""

    path: list[str]  # such as ["patch", "rebase"]
    command: click.Command
    arguments: list[str]

    def parse_values(self) -> dict[str, Any]:
        """Return the values that the line gives, as text, by the names of their parameters."""
        context = click.Context(self.command, resilient_parsing=True)
        values, _, _ = self.command.make_parser(context).parse_args(list(self.arguments))
        return {
            name: value for name, value in values.items() if isinstance(value, str | list | tuple) and value
        }

    def name_of_option(self, option: str) -> str | None:
        """Return the name of the parameter that an option or an argument sets, or None if the command lacks it."""
        return next((parameter.name for parameter in self.command.params if option in parameter.opts), None)


def find_program_name() -> str:
    """Return how the user can start buildtool again. After `./run` or `python -m`, it may not be on the PATH."""
    if shutil.which("buildtool"):
        return "buildtool"
    if sys.argv[0].endswith("__main__.py"):
        return shlex.join([sys.executable, "-m", "buildtool"])
    return shlex.quote(os.path.abspath(sys.argv[0]))


def parse_command(root: click.Group, words: Sequence[str]) -> ParsedCommand:
    """Return the command that the first of these words name, and the words after them."""
    command: click.Command = root
    path: list[str] = []
    for word in words:
        subcommand = (
            command.get_command(click.Context(command), word) if isinstance(command, click.Group) else None
        )
        if subcommand is None:
            break
        command = subcommand
        path.append(word)
    return ParsedCommand(path, command, list(words[len(path) :]))


def complete_commands(message: str, root: click.Group, typed_words: Sequence[str], program: str) -> str:
    """Return a message whose suggested commands name the recipe and the folders of the command that was typed.

    `program` is how the user starts buildtool.
    """

    def complete(suggestion: re.Match[str]) -> str:
        try:
            suggested = parse_command(root, shlex.split(suggestion[1]))
        except ValueError:
            return suggestion[0]
        added_words = shlex.join(_find_missing_words(suggested, parse_command(root, typed_words)))
        name = " ".join(suggested.path)
        parts = (program, name, added_words, suggestion[1].removeprefix(name).strip())
        return f"`{' '.join(filter(None, parts))}`"

    return SUGGESTED_COMMAND.sub(complete, message)


def _find_missing_words(suggested: ParsedCommand, typed: ParsedCommand) -> list[str]:
    """Return the words of the typed command that the suggested one takes, and lacks."""
    typed_values = typed.parse_values()
    suggested_values = suggested.parse_values()
    # A suggestion that names its own recipe or build is complete.
    if not suggested.path or "recipe" in suggested_values:
        return []
    words = []
    # `patch import` takes [RECIPE] PATCH as one list.
    recipes = [typed_values["recipe"]] if "recipe" in typed_values else typed_values.get("arguments", [])[:-1]
    # `try` writes its recipe into the folder of --dir.
    if typed.path == ["try"] and "folder" in typed_values:
        recipes = [os.path.join(".", typed_values["folder"], "recipe.yaml")]
    if recipes and (suggested.name_of_option("recipe") or suggested.path == ["patch", "import"]):
        words.append(recipes[0])

    is_same_group = suggested.path[:1] == typed.path[:1]
    for option in (*_CARRIED_OPTIONS, *(_CARRIED_IN_GROUP if is_same_group else ())):
        suggested_name = suggested.name_of_option(option)
        if suggested_name and suggested_name not in suggested_values:
            values = typed_values.get(typed.name_of_option(option) or "", [])
            for value in [values] if isinstance(values, str) else values:
                words += [option, value]
    # The user goes into the checkout between two commands of `patch`.
    if suggested.path[0] == "patch":
        return [os.path.abspath(word) if os.path.exists(word) else word for word in words]
    return words
