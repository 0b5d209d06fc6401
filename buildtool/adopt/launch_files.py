"""Opening the files that describe how a server is built or started, and telling their formats apart."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any, ClassVar

import yaml

from buildtool.adopt import shell_parser
from buildtool.adopt.shell_parser import ScriptBranch, ShellNode
from buildtool.errors import UsageError
from buildtool.formats import text_encoding

MAX_BYTES = 2**20
INPUT_HINT = (
    "Give a shell script, a systemd unit, a Compose file, a Dockerfile, a llama-swap file, a router's presets, "
    "llama-server's flags, a checkout, or the URL of a branch or a pull request."
)
_MAX_YAML_KEYS = 10_000
_INI_SECTION = re.compile(r"^[ \t]*\[(?![\s\[])[^\]\n]+\][ \t]*(?:[;#].*)?$", re.MULTILINE)
_UNSUPPORTED_FORMATS = {
    "a Kubernetes manifest": r"(?m)^apiVersion:",
    "a Windows batch file": r"(?i)\A@echo off|(?m:[ \t]\^[ \t]*$)",
    "a PowerShell script": r"(?m)^\$\w+ *= *\S|[ \t]`[ \t]*$",
    "a Podman Quadlet file": r"(?m)^\[Container\]",
    "an XML file": r"\A<\?xml",
    "a JSON file": r'\A\s*\{\s*"',
    "a Python program": r"\A#!.*python|(?m:^(import \w+|from [\w.]+ import )[\w., ]*$)",
    "a file of supervisord": r"(?m)^\[program:",
}


class LaunchFormat(Enum):
    """The formats that a launch file can have."""

    SCRIPT = auto()
    FLAGS = auto()
    VARIABLES = auto()
    SYSTEMD_UNIT = auto()
    COMPOSE = auto()
    DOCKERFILE = auto()
    PRESETS = auto()
    LLAMA_SWAP = auto()


@dataclass(frozen=True)
class LaunchFile:
    """The text of a file, of standard input, or of a command line."""

    name: str  # for messages
    text: str
    path: Path | None = None

    @property
    def folder(self) -> Path:
        """The folder at which the file's relative paths start."""
        return self.path.parent if self.path else Path.cwd()

    @property
    def is_shell_script(self) -> bool:
        """Whether the file's name or its first line says that a shell runs it."""
        return self.name.endswith((".sh", ".bash")) or bool(re.match(r"\s*#!.*sh\b", self.text))


def decode_launch_file(name: str, data: bytes, path: Path | None = None) -> LaunchFile:
    """Return the file with this content. Raise `UsageError` if it is too large, or is not text."""
    if len(data) > MAX_BYTES:
        raise UsageError(f"{name} is larger than the limit of 1 MiB.", INPUT_HINT, id="adopt-input-too-large")
    text = text_encoding.decode_text(data, name)
    # A web page or a chat gives Markdown's fences and no-break spaces to those who copy a command from it.
    if text.lstrip().startswith("```"):
        text = re.sub(r"(?m)^```\w*[ \t]*$", "", text)
    return LaunchFile(name, text.replace("\N{NO-BREAK SPACE}", " "), path)


def open_launch_file(path: Path) -> LaunchFile:
    """Read a file. Raise `OSError` if it can't be opened."""
    with path.open("rb") as file:
        return decode_launch_file(path.name, file.read(MAX_BYTES + 1), Path(os.path.abspath(path)))


def detect_format(file: LaunchFile) -> LaunchFormat:
    """Return a file's format, which its content decides. Raise `UsageError` for a format that is not read."""
    if re.match(r"#!.*\b(fish|t?csh|pwsh)\b", file.text):
        raise _unsupported_format_error(file, "a script for a shell that is unlike bash")
    if file.is_shell_script:
        return LaunchFormat.SCRIPT
    lines = [line.strip() for line in file.text.split("\n")]
    statements = [line for line in lines if line and not line.startswith(("#", ";", "---"))]
    first_statement = statements[0] if statements else ""

    if re.search(r"^services *:", file.text, re.MULTILINE):
        return LaunchFormat.COMPOSE
    if re.search(r"^models *:", file.text, re.MULTILINE):
        return LaunchFormat.LLAMA_SWAP
    if re.match(r"(?i)(FROM|ARG)\s", first_statement) or file.name.lower().endswith("dockerfile"):
        return LaunchFormat.DOCKERFILE
    for description, pattern in _UNSUPPORTED_FORMATS.items():
        if re.search(pattern, file.text):
            raise _unsupported_format_error(file, description)
    if re.match(r"\[(Unit|Service|Install)\]", first_statement):
        return LaunchFormat.SYSTEMD_UNIT
    starts_like_ini = _INI_SECTION.match(first_statement) or re.match(
        r"version *=|[\w-]+ +=", first_statement
    )
    if starts_like_ini and _INI_SECTION.search(file.text):
        return LaunchFormat.PRESETS
    if first_statement.startswith("-"):
        return LaunchFormat.FLAGS
    only_assigns = all(
        re.fullmatch(r"(export +)?\w+=(\S*|'.*'|\".*\")(\s+#.*)?", line) for line in statements
    )
    if only_assigns and "LLAMA_ARG_" in file.text:
        return LaunchFormat.VARIABLES
    return LaunchFormat.SCRIPT


def _unsupported_format_error(file: LaunchFile, description: str) -> UsageError:
    return UsageError(
        f"{file.name} looks like {description}, which is not read.",
        "Put the server's flags in a text file, and give that.",
        id="adopt-format-not-supported",
    )


def resolve_path(path: str, folder: Path) -> Path:
    """Return the path on this machine that a launch file means, with `~` and the shell's variables filled in."""
    return Path(os.path.normpath(folder / os.path.expanduser(os.path.expandvars(path))))


class LaunchFiles:
    """The files that the user named, and those that they refer to. Each is opened and parsed once."""

    def __init__(self, named_files: Sequence[LaunchFile]) -> None:
        self.named_files = list(named_files)
        # The branches of all scripts so far. They are numbered in one sequence.
        self.branches: list[ScriptBranch] = []
        self._opened_files: dict[Path, LaunchFile | None] = {}
        self._referenced_paths: set[Path] = set()
        self._script_trees: dict[LaunchFile, list[ShellNode]] = {}

    @property
    def starting_files(self) -> list[LaunchFile]:
        """The named files that no other refers to. The others are read where they are referred to."""
        unreferenced = [file for file in self.named_files if file.path not in self._referenced_paths]
        return unreferenced or self.named_files[:1]

    def find(self, path: Path) -> LaunchFile | None:
        """Return the file that another refers to, or None if it is missing or not readable.

        If there is no such path, a named file with the same name stands for it, as when files were copied from
        another machine.
        """
        if path not in self._opened_files:
            self._opened_files[path] = self._open(path)
        file = self._opened_files[path]
        if file:
            self.mark_as_referenced(file)
        return file

    def mark_as_referenced(self, file: LaunchFile) -> None:
        """Record that a file is read as a part of another, so that it is not also read by itself."""
        if file.path:
            self._referenced_paths.add(file.path)

    def find_script(self, path: Path) -> LaunchFile | None:
        """Return the shell script that a command starts, or None if the program is anything else."""
        try:
            if os.path.isfile(path) and path.suffix != ".sh":
                with path.open("rb") as program:
                    if not re.match(rb"\W*#!.*sh\b", program.readline(200)):
                        return None
        except OSError:
            return None
        is_named = any(file.name == path.name and file.is_shell_script for file in self.named_files)
        return self.find(path) if is_named or os.path.isfile(path) else None

    def _open(self, path: Path) -> LaunchFile | None:
        try:
            if os.path.isfile(path):
                return open_launch_file(path)
        except OSError:
            pass
        return next((file for file in self.named_files if file.name == path.name), None)

    def parse_script(self, file: LaunchFile) -> list[ShellNode]:
        """Return a script's tree. The first call adds the script's branches to `branches`."""
        if file not in self._script_trees:
            self._script_trees[file] = shell_parser.parse_script(file.text, file.name, self.branches)
        return self._script_trees[file]


class _TextLoader(yaml.SafeLoader):
    """Loads YAML with every scalar as it is written, so that `on` and `8080:80` stay text."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        character: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":merge", ":null"))]
        for character, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        # Merges of merges can double at each step.
        if len(node.value) > _MAX_YAML_KEYS:
            raise yaml.YAMLError(f"a map has more than {_MAX_YAML_KEYS:,} keys")


def load_yaml_map(file: LaunchFile, what: str, error_id: str) -> dict[str, Any]:
    """Return the map at the top of a YAML file. `what` names the expected format in the error."""
    try:
        document = yaml.load(file.text, _TextLoader)
    except (yaml.YAMLError, RecursionError) as error:
        # PyYAML's own message quotes the line, which may hold a key.
        mark = getattr(error, "problem_mark", None)
        problem = f"line {mark.line + 1}: {getattr(error, 'problem', '')}" if mark else str(error)
        raise invalid_file_error(file, what, problem, error_id) from error
    if not isinstance(document, dict):
        raise invalid_file_error(file, what, "it is not a map", error_id)
    return document


def invalid_file_error(file: LaunchFile, what: str, problem: str, error_id: str) -> UsageError:
    """Return the error for a file that breaks the rules of its format."""
    return UsageError(
        f"{file.name} is not a valid {what}: {problem}.",
        "Correct it, or give the file that you really run.",
        id=error_id,
    )
