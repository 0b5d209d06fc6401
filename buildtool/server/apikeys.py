"""Finds the API keys that a server would ask its clients for.

Keys are returned masked, which means as placeholders that are safe to print.
"""

import os
from pathlib import Path

from buildtool.privacy import vault
from buildtool.recipe.serverflags import ServerFlags, split_csv

API_KEY_VARIABLE = "LLAMA_API_KEY"
_MAX_KEY_FILE_BYTES = 2**20


def inline_keys(flags: ServerFlags) -> list[str]:
    """Return the masked keys of --api-key and of its variable."""
    keys = []
    for value in flags.values("--api-key"):
        keys += [vault.mask(key) for key in split_csv(vault.unmask(value)) if key]
    return list(dict.fromkeys(keys))


def key_files(flags: ServerFlags) -> list[Path]:
    """Return the files that --api-key-file names."""
    return [Path(name) for name in flags.values("--api-key-file") if name]


def read_key_file(path: Path) -> list[str] | None:
    """Return the masked keys in a file that a client can send, or None if the file can't be read here.

    llama-server splits the bytes at line feeds, and takes every line that is not empty and doesn't start
    with #. It strips nothing, so a line with a carriage return, a byte-order mark or a blank at either
    end is a key that no client would send.
    """
    try:
        # Reading a pipe would take its content from the server.
        if path.is_fifo():
            return None
        with path.open("rb") as file:
            lines = os.fsdecode(file.read(_MAX_KEY_FILE_BYTES)).split("\n")
    except OSError:
        return None
    return [vault.mask(line) for line in lines if _is_usable_key(line)]


def _is_usable_key(line: str) -> bool:
    return bool(line) and not line.startswith("#") and line.isprintable() and line == line.strip()


def all_keys(flags: ServerFlags) -> list[str]:
    """Return the masked keys of the settings, and of the key files that can be read."""
    file_keys: list[str] = []
    for path in key_files(flags):
        file_keys += read_key_file(path) or []
    return inline_keys(flags) + file_keys


def is_protected(flags: ServerFlags) -> bool:
    """Return whether a server with these settings has a key.

    A key file that can't be read here counts: the server doesn't start unless it can open the file.
    """
    return bool(inline_keys(flags)) or any(read_key_file(path) != [] for path in key_files(flags))
