"""Telling what `init --from` was given, and reading it."""

import os
import re
import shlex
import sys
from collections.abc import Collection, Mapping
from pathlib import Path

import yaml

from buildtool import masking, text
from buildtool.adopt import branches, commands
from buildtool.adopt.draft import Draft
from buildtool.adopt.shell import Command, Script
from buildtool.errors import UsageError

_LARGEST = 2**20
_PULL_REQUEST = re.compile(r"(https?://[^/@\s]+/[^/\s]+/[^/\s]+)/pulls?/([0-9]+)([/#?.]\S*)?")
_HINT = "Give --from a llama-server command line, a script, a llama-swap file or a pull request's URL."


def read(given: str, taken_branches: Collection[int] | None = None) -> Draft:
    """Read a file, `-` for standard input, a pull request's URL, or the command line itself.

    `taken_branches` is the user's answer to which branches a script takes.
    """
    if pull := _PULL_REQUEST.fullmatch(given.strip()):
        return Draft(source={"repo": pull[1], "pr": pull[2]})
    content, folder = _content(given)
    if re.search(r"^models:", content, re.MULTILINE):
        draft = Draft()
        _llama_swap(content, folder, draft)
    else:
        draft = branches.read_script(Script(content), folder, taken_branches)
    if draft.is_empty:
        reasons = "".join(f" Not carried over: {each}." for each in draft.not_carried[:3])
        raise UsageError(
            f"--from holds no launch of llama-server with a model, and no build.{reasons}", _HINT
        )
    if "repo" in draft.source and len(draft.source) == 1:
        draft.source["branch"] = "master"
        draft.leave("which branch the clone has: check that it is master")
    for name in dict.fromkeys(re.findall(r"\$\{(?!HOME\})(\w+)\}", f"{draft.models} {draft.profiles}")):
        if name not in draft.secret_variables.values():
            advice = "export it" if text.is_secret(name) else "export it, or write it into the recipe"
            draft.leave(f"the value of ${{{name}}}: {advice}")
    return draft


def _content(given: str) -> tuple[str, Path]:
    path = Path(os.path.expanduser(given))
    if given == "-":
        data, folder = sys.stdin.buffer.read(_LARGEST + 1), Path.cwd()
    elif os.path.isfile(path):
        with path.open("rb") as file:
            data, folder = file.read(_LARGEST + 1), path.absolute().parent
    elif "llama-server " in given:
        return given, Path.cwd()
    else:
        raise UsageError(f"{masking.mask_script(given)} is no file and no pull request.", _HINT)
    if len(data) > _LARGEST:
        raise UsageError(f"{given} is larger than the limit of 1 MiB.", _HINT)
    return text.decode(data, given), folder


def _llama_swap(content: str, folder: Path, draft: Draft) -> None:
    try:
        config = yaml.load(content, yaml.BaseLoader)
        shared = dict(config.get("macros") or {})
        models = {name: dict(entry) for name, entry in config["models"].items()}
        own = {name: dict(entry.get("macros") or {}) for name, entry in models.items()}
    except (yaml.YAMLError, AttributeError, TypeError, ValueError) as error:
        raise UsageError("--from has `models:`, and is no llama-swap file.", _HINT) from error
    keys = config.get("apiKeys") or []
    keys = [_fill_macros(str(key), shared, "apiKeys") for key in ([keys] if isinstance(keys, str) else keys)]
    for name, entry in models.items():
        macros = {"MODEL_ID": name, **shared, **own[name]}
        command = _fill_macros(str(entry.get("cmd", "")), macros, name)
        # llama-swap chooses the port, also that which a container publishes.
        command = re.sub(r"--port[ =]+\S*\$\{PORT\}\S*|\$\{PORT\}(?=:)", "", command)
        variables = (_fill_macros(str(variable), macros, name) for variable in entry.get("env") or ())
        env = dict(variable.partition("=")[::2] for variable in variables)
        key_args = [word for key in keys for word in ("--api-key", key)]
        before = len(draft.profiles)
        if words := _split_as_llama_swap(command, name):
            commands.read([Command(words, env)], folder, draft, name=name, added_args=key_args)
        if len(draft.profiles) == before:
            draft.leave(f"the model {name}, which doesn't start llama-server")
        for key in entry.keys() - {"cmd", "env", "macros"}:
            draft.leave(f"llama-swap's own setting {key}")
    if keys:
        draft.let_llama_swap_check_keys()


def _split_as_llama_swap(command: str, name: str) -> tuple[str, ...]:
    """Split a `cmd` into words. No shell reads it, so brackets and | are text."""
    lines = [line.strip().removesuffix("\\") for line in command.splitlines()]
    try:
        return tuple(shlex.split(" ".join(line for line in lines if not line.startswith("#"))))
    except ValueError as error:
        raise UsageError(
            f"The cmd of {name} can't be split into words: {error}.", "Close the quote."
        ) from error


def _fill_macros(value: str, macros: Mapping[str, object], where: str) -> str:
    """Replace llama-swap's macros, and write its ${env.NAME} as a recipe's ${NAME}."""
    for macro, replacement in reversed(list(macros.items())):  # a macro may use those before it
        value = value.replace(f"${{{macro}}}", str(replacement))
        if len(value) > _LARGEST:
            raise UsageError(f"The macros of {where} make more than the limit of 1 MiB.", _HINT)
    return value.replace("${env.", "${")
