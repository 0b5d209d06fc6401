"""Reading the command of each model in a llama-swap file, with the macros and the splitting of llama-swap."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from buildtool.adopt.launch_files import INPUT_HINT, MAX_BYTES, LaunchFile, invalid_file_error, load_yaml_map
from buildtool.adopt.recipe_skeleton import RecipeSkeleton
from buildtool.adopt.shell_interpreter import ShellCommand
from buildtool.errors import UsageError

_FORMAT_NAME = "llama-swap file"
_ERROR_ID = "invalid-llama-swap-file"


@dataclass(frozen=True)
class SwapConfiguration:
    """The command of each model, and the keys that llama-swap asks its clients for."""

    commands: dict[str, ShellCommand]
    api_keys: list[str]


def read_configuration(file: LaunchFile, folder: Path, skeleton: RecipeSkeleton) -> SwapConfiguration:
    """Return what llama-swap starts if it runs in `folder`, and note its other settings in the skeleton."""
    config = load_yaml_map(file, _FORMAT_NAME, _ERROR_ID)
    other_keys = [key for key in config if key not in ("models", "macros", "apiKeys")]
    try:
        shared_macros = dict(config.get("macros") or {})
        commands = {}
        for name, entry in config["models"].items():
            macros = {"MODEL_ID": name, **shared_macros, **(entry.get("macros") or {})}
            commands[name] = _read_command(name, entry, macros, folder)
            other_keys += [key for key in entry if key not in ("cmd", "env", "macros")]
        listed_keys = config.get("apiKeys") or []
        if isinstance(listed_keys, str):
            listed_keys = [listed_keys]
        api_keys = [_fill_macros(api_key, shared_macros, "apiKeys") for api_key in listed_keys]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        problem = "`models`, `macros`, `env` or `cmd` has the wrong shape"
        raise invalid_file_error(file, _FORMAT_NAME, problem, _ERROR_ID) from error
    if other_keys:
        skeleton.note_not_carried(
            f"llama-swap's own settings {', '.join(dict.fromkeys(map(str, other_keys)))}"
        )
    return SwapConfiguration(commands, api_keys)


def _read_command(
    name: str, entry: Mapping[str, Any], macros: Mapping[str, str], folder: Path
) -> ShellCommand:
    """Return the command that llama-swap runs for a model, with its macros filled in and without its port."""
    command_line = _fill_macros(entry.get("cmd") or "", macros, name)
    # llama-swap chooses the port, and also the port that a container publishes.
    command_line = re.sub(r"--port[ =]+\S*\$\{PORT\}\S*|\$\{PORT\}(?=:)", "", command_line)
    assignments = entry.get("env") or []
    if not isinstance(assignments, list):
        raise TypeError("env is a list")
    env = {}
    for assignment in assignments:
        variable, _, value = _fill_macros(assignment, macros, name).partition("=")
        env[variable] = value
    return ShellCommand(_split_command(command_line, name), env, folder)


def _split_command(command: str, name: str) -> tuple[str, ...]:
    """Split a `cmd` into words. No shell reads it, so brackets and | are text."""
    lines = [line.strip().removesuffix("\\") for line in command.splitlines()]
    one_line = " ".join(line for line in lines if not line.startswith("#"))
    try:
        return tuple(shlex.split(one_line))
    except ValueError as error:
        raise UsageError(
            f"The cmd of {name} can't be split into words: {error}.",
            "Close the quote.",
            id="unclosed-quote-in-llama-swap",
        ) from error


def _fill_macros(value: str, macros: Mapping[str, str], where: str) -> str:
    """Replace llama-swap's macros, and write its ${env.NAME} as a recipe's ${NAME}."""
    # The last macro goes first, since a macro may use those before it.
    for macro, replacement in reversed(list(macros.items())):
        reference = f"${{{macro}}}"
        if len(value) + value.count(reference) * len(replacement or "") > MAX_BYTES:
            raise UsageError(
                f"The macros of {where} expand past the limit of 1 MiB.",
                INPUT_HINT,
                id="llama-swap-macros-too-large",
            )
        value = value.replace(reference, replacement or "")
    return value.replace("${env.", "${")
