"""The patch files that a recipe names, in order."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from buildtool import events, text
from buildtool.errors import PatchError, UsageError
from buildtool.source import diff, strays

MAX_BYTES = 64 * 2**20
STRIP_OPTION = re.compile(r"\s+-p ?(\d)\b")
_SUFFIXES = (".patch", ".diff", ".mbox")


@dataclass(frozen=True)
class Patch:
    path: Path
    content: bytes
    strip: int | None = None  # the leading folders to drop from its paths, from -pN in a `series` file

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def sha256(self) -> str:
        """The hash of the file in UTF-8 with LF, so that a lock survives a Windows checkout."""
        return hashlib.sha256(diff.normalize(self.content)).hexdigest()


def read_all(entries: Sequence[Path]) -> tuple[Patch, ...]:
    """Read the patches that a recipe's `patches` gives. A folder with a patch that this leaves out is refused."""
    patches = tuple(patch for entry in entries for patch in read_entry(entry))
    contents = {patch.path: patch.content for patch in patches}
    for folder in filter(Path.is_dir, entries):
        lines = series_lines(folder)
        strays.refuse_strays(folder, lines, contents)
        if lines is None and not any(path.is_relative_to(folder) for path in contents):
            events.warn(f"{folder} holds no file that ends in {', '.join(_SUFFIXES)}.")
    return patches


def read_entry(entry: Path) -> list[Patch]:
    """Read the patches that one entry of `patches` gives, without looking at what it leaves out."""
    return [Patch(path, _read(path), strip) for path, strip in _listed(entry)]


def series_entry(line: str) -> tuple[str, int | None]:
    """Return the file that a line of a `series` file names, which is empty for a remark, and its -pN."""
    line = re.sub(r"(^|\s)#.*", "", line)
    option = STRIP_OPTION.search(line)
    return STRIP_OPTION.sub("", line).strip(), int(option[1]) if option else None


def is_patch(path: Path) -> bool:
    """Return whether a folder with no `series` file gives a file of this name."""
    return (
        path.suffix.lower() in _SUFFIXES and not path.name.startswith(".") and "cover-letter" not in path.name
    )


def series_lines(folder: Path) -> list[str] | None:
    """Return the lines of a folder's `series` file, or None if it has none."""
    if not (folder / "series").is_file():
        return None
    return text.decode((folder / "series").read_bytes(), folder / "series").splitlines()


def files_of(entry: Path) -> list[Path]:
    """Return the files of an entry of `patches`. A folder gives those in its `series` file, else all by name."""
    return [path for path, _ in _listed(entry)]


def _listed(entry: Path) -> list[tuple[Path, int | None]]:
    if not entry.is_dir():
        return [(entry, None)]
    if (lines := series_lines(entry)) is None:
        return [(path, None) for path in sorted(entry.iterdir()) if is_patch(path)]
    return [(entry / name, strip) for name, strip in map(series_entry, lines) if name]


def _read(path: Path) -> bytes:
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
    return content
