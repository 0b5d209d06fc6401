"""One start of llama-server that a user's files describe, and how it is recognised among other commands."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from buildtool.adopt.shell_interpreter import COMPUTED
from buildtool.recipe.schema import KeyChecker
from buildtool.recipe.serverflags import ServerFlags
from buildtool.recipe.serveroptions import OptionKind

# The variables that mean something to a server. A script exports others for its own use.
SERVER_VARIABLE = re.compile(r"(LLAMA|GGML|CUDA|NCCL|OMP|MTMD)_\w+")
_SERVER_NAMES = ("llama-server", "llama-server.exe")
# These programs take flags like the server's.
_OTHER_PROGRAM = re.compile(
    r"llama-(?!server)[a-z-]+|llama|main|python[\d.]*|uvx?|vllm|.*\.py|.*(kobold|whisper|llamafile|ollama|sd-).*"
)
_FLAGS_THAT_NAME_MODELS = ("--model", "--hf-repo", "--model-url", "--models-preset", "--models-dir")
_FLAGS_THAT_ONLY_PRINT = {"--version", "--help", "-h", "--list-devices", "--cache-list"}


@dataclass(frozen=True)
class ServiceUnit:
    """A systemd service."""

    name: str | None  # None if the unit was not read from a file of its name
    is_user_unit: bool


@dataclass(frozen=True)
class ServerLaunch:
    """A start of llama-server as the user has it today, with the paths and the address of this machine.

    Two launches are equal if they give the same profile.
    """

    name: str
    flags: ServerFlags  # the flags and the server's own variables, with secrets masked
    keys_checked_by: KeyChecker = "server"
    folder: Path = field(default=Path(), compare=False)
    # The program, unless it runs in a container or can't be told. There may be no such file.
    binary: Path | None = field(default=None, compare=False)
    # The words between the program and its flags, such as `serve`.
    subcommand: tuple[str, ...] = field(default=(), compare=False)
    image: str | None = field(default=None, compare=False)
    # The variables that are set for the server and are not its own, such as LD_LIBRARY_PATH.
    other_variables: dict[str, str] = field(default_factory=dict, compare=False)
    unit: ServiceUnit | None = field(default=None, compare=False)
    # What was assumed or left out for this launch alone. The user is told only if it becomes a profile.
    assumed: tuple[str, ...] = field(default=(), compare=False)
    not_carried: tuple[str, ...] = field(default=(), compare=False)

    @property
    def program(self) -> str | None:
        """The binary or the image that runs, if that is known."""
        return str(self.binary) if self.binary else self.image


@dataclass(frozen=True)
class ServerCommand:
    """The words of a command that starts a server."""

    leading_words: Sequence[str]  # such as `taskset -c 0-7`
    program: str
    subcommand: tuple[str, ...]
    args: Sequence[str]
    is_recognised_by_flags: bool = False  # whether the program's name doesn't show what it is


def find_server_command(words: Sequence[str]) -> ServerCommand | None:
    """Return the parts of a command that starts llama-server, under any name, or None for any other command."""
    if _FLAGS_THAT_ONLY_PRINT.intersection(words):
        return None
    for index, word in enumerate(words):
        later_words = words[index + 1 :]
        next_word = later_words[0] if later_words else "-"
        name = PurePath(word).name
        # A word such as the name of a tmux session is not followed by the server's flags.
        is_before_flags = index == 0 or next_word.startswith(("-", "$"))
        if name in _SERVER_NAMES and is_before_flags and not _names_a_server(later_words[:8]):
            return ServerCommand(words[:index], word, (), later_words)
        if name == "llama" and next_word in ("serve", "server"):
            return ServerCommand(words[:index], word, (next_word,), later_words[1:])
    return _find_renamed_server(words)


def _names_a_server(words: Sequence[str]) -> bool:
    return any(word.endswith("/llama-server") for word in words)


def _find_renamed_server(words: Sequence[str]) -> ServerCommand | None:
    """Return the parts of a command that is given a model and mostly llama-server's flags, or else None."""
    settings = ServerFlags.parse(words).settings
    model_settings = ServerFlags(settings).settings_of(*_FLAGS_THAT_NAME_MODELS)
    if not model_settings:
        return None
    model_value = "".join(model_settings[0].values)
    is_model_file = ".gguf" in model_value or "${" in model_value or COMPUTED in model_value
    if model_settings[0].option.name == "--model" and not is_model_file:
        return None

    # The program is the last word before the model that belongs to no flag.
    before_model = settings[: settings.index(model_settings[0])]
    programs = [setting.name for setting in before_model if setting.is_stray]
    named_programs = [program for program in programs if not program.startswith("$")] or programs[:1]
    if not programs or any(_OTHER_PROGRAM.fullmatch(PurePath(program).name) for program in programs):
        return None
    index = words.index(named_programs[-1])
    flags = [setting for setting in ServerFlags.parse(words[index + 1 :]).settings if not setting.is_stray]
    known_flags = [setting for setting in flags if setting.option.kind != OptionKind.UNKNOWN]
    if 2 * len(known_flags) <= len(flags):
        return None
    return ServerCommand(words[:index], words[index], (), words[index + 1 :], is_recognised_by_flags=True)
