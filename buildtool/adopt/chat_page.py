"""Telling whether the server that a user runs today shows a chat page, so that the recipe keeps it."""

import mmap
from collections.abc import Sequence
from pathlib import Path

from buildtool.adopt.server_launch import ServerLaunch

# A server has one of these texts only if it was built with a chat page.
_CHAT_PAGE_MARKS = (b"gzip is not supported by this browser", b"Cross-Origin-Embedder-Policy")
_SERVER_LIBRARY = "libllama-server"


def allows_chat_page(launch: ServerLaunch) -> bool:
    """Return whether a launch's flags leave the server's own chat page on."""
    return launch.flags.is_switched_on("--ui") is not False and not launch.flags.settings_of("--path")


def is_built_without_chat_page(binary: Path | None) -> bool:
    """Return whether a binary is known to have no chat page. Most builds have one, so any doubt gives False."""
    if binary is None:
        return False
    binary = binary.resolve()
    libraries = [
        *binary.parent.glob(f"{_SERVER_LIBRARY}*"),
        *binary.parent.parent.glob(f"lib*/{_SERVER_LIBRARY}*"),
    ]
    try:
        with binary.open("rb") as file:
            is_compiled = file.read(4) == b"\x7fELF"
        # The program may only start the server, whose code is then somewhere else.
        if not is_compiled or (not libraries and _contains_any(binary, [_SERVER_LIBRARY.encode()])):
            return False
        return not any(_contains_any(path, _CHAT_PAGE_MARKS) for path in (binary, *libraries))
    except OSError:
        return False


def _contains_any(path: Path, texts: Sequence[bytes]) -> bool:
    """Return whether a file holds one of these texts. With CUDA linked in, the file can have a gigabyte."""
    if not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return any(content.find(text) >= 0 for text in texts)
