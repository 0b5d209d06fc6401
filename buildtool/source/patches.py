"""Reads the patch files that a recipe names, in order."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from buildtool import events
from buildtool.errors import PatchError, UsageError
from buildtool.formats import text_encoding
from buildtool.source import diff, stray_patches

MAX_BYTES = 64 * 2**20
STRIP_OPTION = re.compile(r"\s+-p ?(\d)\b")
_SUFFIXES = (".patch", ".diff", ".mbox")


@dataclass(frozen=True)
class Patch:
    """A patch file with its content, which may hold several mails."""

    path: Path
    content: bytes
    strip: int | None = None  # the leading folders to drop from its paths, from -pN in a `series` file

    @property
    def name(self) -> str:
        """The file's name, by which messages and the lock refer to the patch."""
        return self.path.name

    @property
    def sha256(self) -> str:
        """The hash of the file in UTF-8 with LF, so that a lock survives a Windows checkout."""
        return hashlib.sha256(diff.normalize_patch(self.content)).hexdigest()


def read_patches(entries: Sequence[Path]) -> tuple[Patch, ...]:
    """Read the patches that a recipe's `patches` gives. A folder with a patch that this leaves out is refused."""
    patches = tuple(patch for entry in entries for patch in read_entry(entry))
    contents = {patch.path: patch.content for patch in patches}
    for folder in filter(Path.is_dir, entries):
        lines = read_series_lines(folder)
        stray_patches.refuse_strays(folder, lines, contents)
        # A project starts with a folder that has only a README. Other files suggest that it is the wrong folder.
        has_other_files = any(not path.name.startswith((".", "README")) for path in folder.iterdir())
        if lines is None and has_other_files and not any(path.is_relative_to(folder) for path in contents):
            events.warn(f"{folder} holds no file that ends in {', '.join(_SUFFIXES)}.")
    return patches


def read_entry(entry: Path) -> list[Patch]:
    """Read the patches that one entry of `patches` gives, without looking at what it leaves out."""
    return [Patch(path, _read_patch_file(path), strip) for path, strip in _files_with_strip(entry)]


def parse_series_line(line: str) -> tuple[str, int | None]:
    """Return the file that a line of a `series` file names, which is empty for a comment, and its -pN."""
    line = re.sub(r"(^|\s)#.*", "", line)
    option = STRIP_OPTION.search(line)
    strip = int(option[1]) if option else None
    return STRIP_OPTION.sub("", line).strip(), strip


def has_patch_name(path: Path) -> bool:
    """Return whether a file of this name counts as a patch in a folder that has no `series` file."""
    return (
        path.suffix.lower() in _SUFFIXES and not path.name.startswith(".") and "cover-letter" not in path.name
    )


def read_series_lines(folder: Path) -> list[str] | None:
    """Return the lines of a folder's `series` file, or None if it has none."""
    series_file = folder / "series"
    if not series_file.is_file():
        return None
    return text_encoding.decode_text(series_file.read_bytes(), series_file).splitlines()


def files_of_entry(entry: Path) -> list[Path]:
    """Return the files of an entry of `patches`. A folder gives those in its `series` file, else all by name."""
    return [path for path, _ in _files_with_strip(entry)]


def _files_with_strip(entry: Path) -> list[tuple[Path, int | None]]:
    if not entry.is_dir():
        return [(entry, None)]
    lines = read_series_lines(entry)
    if lines is None:
        return [(path, None) for path in sorted(entry.iterdir()) if has_patch_name(path)]
    return [(entry / name, strip) for name, strip in map(parse_series_line, lines) if name]


def _read_patch_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(min(path.stat().st_size, MAX_BYTES) + 1)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"Can't read the patch {path}: {getattr(error, 'strerror', error)}.",
            "Correct `patches` or the series file. A relative path starts at the file that names it.",
            id="patch-unreadable",
        ) from error
    if len(content) > MAX_BYTES:
        raise PatchError(
            f"{path} is larger than the limit of 64 MiB.", "Check that it is a patch.", id="patch-too-large"
        )
    return content
