"""The table of llama-server's options and of what each takes, which is needed before there is a binary to ask."""

import tomllib
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from pathlib import Path


class OptionKind(StrEnum):
    """What an option takes. serveroptions.toml describes each."""

    SECRET = "secret"
    HOSTS = "hosts"
    FILE = "file"
    FILES = "files"
    SCALED_FILES = "scaled-files"
    FOLDER = "folder"
    WRITTEN_FILE = "written-file"
    WRITTEN_FOLDER = "written-folder"
    TEXT = "text"
    VALUE = "value"
    SWITCH = "switch"
    UNKNOWN = "unknown"  # a fork's flag, or a variable that stands for no flag


@dataclass(frozen=True)
class ServerOption:
    """An option of llama-server, which several flags and a variable may set."""

    names: tuple[str, ...]  # its flags and variables, with their negations
    kind: OptionKind

    @property
    def name(self) -> str:
        """The option's main flag."""
        return self.names[0]

    @property
    def variable(self) -> str | None:
        """The environment variable that sets the option, if there is one."""
        return next((name for name in self.names if not name.startswith("-")), None)


@cache
def load_options() -> dict[str, ServerOption]:
    """Return the default pin's options, by each of their names."""
    entries_by_kind = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
    options = {}
    for kind, entries in entries_by_kind.items():
        for entry in entries:
            option = ServerOption(tuple(entry.split()), OptionKind(kind))
            for name in option.names:
                options[name] = option
    return options


def find_option(name: str) -> ServerOption:
    """Return the option that a flag or a variable sets. The server reads --a_b as --a-b."""
    if name.startswith("--"):
        name = name.replace("_", "-")
    return load_options().get(name) or ServerOption((name,), OptionKind.UNKNOWN)
