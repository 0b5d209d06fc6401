"""The patch files that a recipe names, in order."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from buildtool import events, text
from buildtool.errors import PatchError, UsageError
from buildtool.source import diff

MAX_BYTES = 64 * 2**20
_SUFFIXES = (".patch", ".diff", ".mbox")


@dataclass(frozen=True)
class Patch:
    path: Path
    content: bytes

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def sha256(self) -> str:
        """Of the file as saved with LF and in UTF-8, so that a lock survives a Windows checkout."""
        return hashlib.sha256(diff.normalize(self.content)).hexdigest()


def read_all(entries: Iterable[Path]) -> tuple[Patch, ...]:
    return tuple(_read(path) for entry in entries for path in (_listed(entry) if entry.is_dir() else [entry]))


def series_entry(line: str) -> str:
    """The file that a line of a `series` file names; empty for a remark."""
    return re.sub(r"(^|\s)#.*|\s-p\d\b", "", line).strip()


def by_name(folder: Path) -> list[Path]:
    return sorted(
        path
        for path in folder.iterdir()
        if path.suffix.lower() in _SUFFIXES
        and not path.name.startswith(".")
        and "cover-letter" not in path.name
    )


def _listed(folder: Path) -> list[Path]:
    """A folder's patches: those in its `series` file, else all by name."""
    found = by_name(folder)
    if not (folder / "series").is_file():
        if not found:
            events.warn(f"{folder} holds no file that ends in {', '.join(_SUFFIXES)}.")
        return found
    lines = text.decode((folder / "series").read_bytes()).splitlines()
    listed = [folder / name for name in map(series_entry, lines) if name]
    mentioned = {word for line in lines for word in line.replace("#", " ").split()}
    if unlisted := [path.name for path in found if path not in listed and path.name not in mentioned]:
        events.warn(f"Not in {folder / 'series'}, so not applied: {', '.join(unlisted)}.")
    return listed


def _read(path: Path) -> Patch:
    try:
        with path.open("rb") as file:
            content = file.read(min(path.stat().st_size, MAX_BYTES) + 1)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"Can't read the patch {path}: {getattr(error, 'strerror', error)}.",
            "Correct `patches` or the series file. A relative path starts at the file that names it.",
        ) from error
    if len(content) > MAX_BYTES:
        raise PatchError(f"{path} is larger than the limit of 64 MiB.", "Check that it is a patch.")
    return Patch(path, content)
