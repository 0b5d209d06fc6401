"""The description of a service that deployment files are written from: its names and its command."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from buildtool.errors import UsageError
from buildtool.privacy import vault
from buildtool.release.archives.build_manifests import BuildManifest
from buildtool.server import apikeys
from buildtool.server.service import Service

DEFAULT_SERVICE_NAME = "llama-server"

# This command fails unless one of the files that follow it holds an API key.
_KEY_FILE_CHECK = [
    "/bin/sh",
    "-c",
    'grep -q -v -e "^#" -e "^$" "$@" || { echo "llama-server finds no API key in $*" >&2; exit 1; }',
    "sh",
]


@dataclass(frozen=True)
class ServiceNames:
    """The names that a service goes by. Each field is a variable of the templates."""

    name: str
    run_as: str | None  # the user of a system unit, or None for a user unit
    distro: str  # WSL's name for this Linux

    def __post_init__(self) -> None:
        for option, value in (("name", self.name), ("run-as", self.run_as), ("distro", self.distro)):
            if value is not None:
                require_plain_name(option, value)


def require_plain_name(option: str, value: str) -> None:
    """Raise `UsageError` unless the value of a command-line option is a name that needs no quoting."""
    if not re.fullmatch(r"\w[\w.-]{0,99}", value, re.ASCII):
        raise UsageError(
            f"'{value}' is not a valid value for --{option}.",
            "Use only letters, digits, dots, underscores and hyphens.",
            id="service-name-invalid",
        )


def require_printable(words: Iterable[str]) -> None:
    """Raise `UsageError` if a word holds a line break or another character that can't be printed."""
    for word in words:
        if not vault.unmask(word).isprintable():
            printable_start = "".join(takewhile(str.isprintable, word))
            raise UsageError(
                "A path, flag or variable holds a line break or another control character, "
                f"after '{printable_start[-40:]}'.",
                "Rename the file, or put the text in a file, as --chat-template-file does.",
                id="deploy-value-not-printable",
            )


@dataclass(frozen=True)
class Deployment:
    """One profile of an installed release, as a service."""

    service: Service
    manifest: BuildManifest  # of the installed build
    read_paths: Sequence[Path]  # what the server reads besides the paths in its flags, such as every shard
    aliases: Sequence[str]

    def __post_init__(self) -> None:
        require_printable((*self.service.command, *self.service.env.values(), *self.aliases))
        self.service.require_keys_fit_file()

    @property
    def writable_folders(self) -> list[Path]:
        """The folders in which the server writes."""
        folders = []
        for named_path in self.service.flags.named_paths:
            if not named_path.is_written:
                continue
            folder = named_path.path if named_path.is_folder else named_path.path.parent
            if folder not in folders and folder != Path("/dev"):
                folders.append(folder)
        return folders

    @property
    def readonly_paths(self) -> list[Path]:
        """The files and folders that the server only reads, without those that lie in one of the folders."""
        named_paths = [named.path for named in self.service.flags.named_paths if not named.is_written]
        paths = [*self.read_paths, *named_paths]
        folders = [path for path in paths if path.is_dir()]
        outermost_paths = []
        for path in dict.fromkeys(paths):
            if not any(folder in path.parents for folder in folders):
                outermost_paths.append(path)
            elif path.is_symlink():
                # The folder has only the link, as in Hugging Face's cache.
                outermost_paths.append(path.resolve())
        return [path for path in dict.fromkeys(outermost_paths) if path not in self.writable_folders]

    @property
    def needs_gpu(self) -> bool:
        """Whether this is a CUDA build whose flags don't turn the GPU off."""
        return bool(self.manifest.requires.cuda) and self.service.flags.value("--device") != "none"

    @property
    def key_file_check(self) -> list[str]:
        """A command that fails if the key files, which may be edited later, would leave the server open.

        It is empty for a server that listens only locally, or whose keys don't come from files alone.
        """
        flags = self.service.flags
        if self.service.listener.is_local or apikeys.inline_keys(flags) or not apikeys.is_protected(flags):
            return []
        return [*_KEY_FILE_CHECK, *map(str, apikeys.key_files(flags))]
