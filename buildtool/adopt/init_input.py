"""Reading the argument of `init --from`, whichever kind of input it is, into the skeleton of a recipe."""

import os
import re
import shlex
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import yaml

from buildtool.adopt import branch_choice, command_reader
from buildtool.adopt.recipe_skeleton import RecipeSkeleton
from buildtool.adopt.shell_interpreter import ShellCommand, ShellScript
from buildtool.errors import UsageError
from buildtool.formats import text_encoding
from buildtool.privacy import masking, redaction

_MAX_BYTES = 2**20
_PULL_REQUEST = re.compile(r"(https?://[^/@\s]+/[^/\s]+/[^/\s]+)/pulls?/([0-9]+)([/#?.]\S*)?")
_INPUT_HINT = "Give --from a llama-server command line, a script, a llama-swap file or a pull request's URL."


def read_init_input(argument: str, taken_branches: Collection[int] | None = None) -> RecipeSkeleton:
    """Return the parts of a recipe that the argument of `init --from` holds.

    The argument is a file, `-` for standard input, a pull request's URL, or the server's command line itself.
    `taken_branches` is the user's answer to which branches a script takes.
    """
    if pull_request := _PULL_REQUEST.fullmatch(argument.strip()):
        return RecipeSkeleton(source={"repo": pull_request[1], "pr": pull_request[2]})
    content, folder = _read_content(argument)
    if re.search(r"^models:", content, re.MULTILINE):
        skeleton = RecipeSkeleton()
        _read_llama_swap(content, folder, skeleton)
    else:
        skeleton = branch_choice.read_script(ShellScript(content), folder, taken_branches)
    if skeleton.is_empty:
        reasons = "".join(f" Not carried over: {omission}." for omission in skeleton.not_carried[:3])
        raise UsageError(
            f"--from holds no launch of llama-server with a model, and no build.{reasons}",
            _INPUT_HINT,
            id="nothing-to-adopt",
        )
    if "repo" in skeleton.source and len(skeleton.source) == 1:
        skeleton.source["branch"] = "master"
        skeleton.note_not_carried("which branch the clone has: check that it is master")
    _note_unknown_variables(skeleton)
    return skeleton


def _note_unknown_variables(skeleton: RecipeSkeleton) -> None:
    """Tell the user of each variable that the recipe refers to, and whose value the input did not give."""
    referenced_names = re.findall(r"\$\{(?!HOME\})(\w+)\}", f"{skeleton.models} {skeleton.profiles}")
    for name in dict.fromkeys(referenced_names):
        if name not in skeleton.secret_variables.values():
            advice = (
                "export it" if redaction.is_secret_name(name) else "export it, or write it into the recipe"
            )
            skeleton.note_not_carried(f"the value of ${{{name}}}: {advice}")


def _read_content(argument: str) -> tuple[str, Path]:
    """Return the text that the argument stands for, and the folder at which its relative paths start."""
    path = Path(os.path.expanduser(argument))
    if argument == "-":
        data = sys.stdin.buffer.read(_MAX_BYTES + 1)
        folder = Path.cwd()
    elif os.path.isfile(path):
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        folder = path.absolute().parent
    elif "llama-server " in argument:
        return argument, Path.cwd()
    else:
        raise UsageError(
            f"{masking.mask_script(argument)} is neither a file nor the URL of a pull request.",
            _INPUT_HINT,
            id="adopt-input-not-found",
        )
    if len(data) > _MAX_BYTES:
        raise UsageError(
            f"{argument} is larger than the limit of 1 MiB.", _INPUT_HINT, id="adopt-input-too-large"
        )
    return text_encoding.decode_text(data, argument), folder


def _read_llama_swap(content: str, folder: Path, skeleton: RecipeSkeleton) -> None:
    """Add a profile for each model of a llama-swap file that starts llama-server."""
    try:
        config = yaml.load(content, yaml.BaseLoader)
        shared_macros = dict(config.get("macros") or {})
        models = {name: dict(entry) for name, entry in config["models"].items()}
        macros_by_model = {name: dict(entry.get("macros") or {}) for name, entry in models.items()}
    except (yaml.YAMLError, AttributeError, TypeError, ValueError) as error:
        raise UsageError(
            "--from has a `models:` line, but is not a valid llama-swap file.",
            _INPUT_HINT,
            id="invalid-llama-swap-file",
        ) from error
    api_keys = config.get("apiKeys") or []
    if isinstance(api_keys, str):
        api_keys = [api_keys]
    key_args = []
    for api_key in api_keys:
        key_args += ["--api-key", _fill_macros(str(api_key), shared_macros, "apiKeys")]
    for name, entry in models.items():
        macros = {"MODEL_ID": name, **shared_macros, **macros_by_model[name]}
        command = _read_llama_swap_command(name, entry, macros)
        profile_count = len(skeleton.profiles)
        if command.words:
            command_reader.read_commands([command], folder, skeleton, name=name, added_args=key_args)
        if len(skeleton.profiles) == profile_count:
            skeleton.note_not_carried(f"the model {name}, which doesn't start llama-server")
        for key in entry.keys() - {"cmd", "env", "macros"}:
            skeleton.note_not_carried(f"llama-swap's own setting {key}")
    if api_keys:
        skeleton.let_llama_swap_check_keys()


def _read_llama_swap_command(
    name: str, entry: Mapping[str, Any], macros: Mapping[str, object]
) -> ShellCommand:
    """Return the command that llama-swap runs for a model, with its macros filled in and without its port."""
    command_line = _fill_macros(str(entry.get("cmd", "")), macros, name)
    # llama-swap chooses the port, and also the port that a container publishes.
    command_line = re.sub(r"--port[ =]+\S*\$\{PORT\}\S*|\$\{PORT\}(?=:)", "", command_line)
    env = {}
    for assignment in entry.get("env") or ():
        variable, _, value = _fill_macros(str(assignment), macros, name).partition("=")
        env[variable] = value
    return ShellCommand(_split_as_llama_swap(command_line, name), env)


def _split_as_llama_swap(command: str, name: str) -> tuple[str, ...]:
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


def _fill_macros(value: str, macros: Mapping[str, object], where: str) -> str:
    """Replace llama-swap's macros, and write its ${env.NAME} as a recipe's ${NAME}."""
    # The last macro goes first, since a macro may use those before it.
    for macro, replacement in reversed(list(macros.items())):
        value = value.replace(f"${{{macro}}}", str(replacement))
        if len(value) > _MAX_BYTES:
            raise UsageError(
                f"The macros of {where} expand past the limit of 1 MiB.",
                _INPUT_HINT,
                id="llama-swap-macros-too-large",
            )
    return value.replace("${env.", "${")
