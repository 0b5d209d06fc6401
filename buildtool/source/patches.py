"""The patch files that a recipe names, in order."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from buildtool import events, text
from buildtool.errors import PatchError, UsageError
from buildtool.source import diff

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
    """Read the patches that a recipe's `patches` gives, and name any in its folders that it leaves out."""
    listed = [(path, strip) for entry in entries for path, strip in _listed(entry)]
    for folder in filter(Path.is_dir, entries):
        _warn_of_unused(folder, {path for path, _ in listed})
    return tuple(Patch(path, _read(path), strip) for path, strip in listed)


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
    return text.decode((folder / "series").read_bytes()).splitlines()


def files_of(entry: Path) -> list[Path]:
    """Return the files of an entry of `patches`. A folder gives those in its `series` file, else all by name."""
    return [path for path, _ in _listed(entry)]


def _listed(entry: Path) -> list[tuple[Path, int | None]]:
    if not entry.is_dir():
        return [(entry, None)]
    if (lines := series_lines(entry)) is None:
        return [(path, None) for path in sorted(entry.iterdir()) if is_patch(path)]
    return [(entry / name, strip) for name, strip in map(series_entry, lines) if name]


def _warn_of_unused(folder: Path, used: set[Path]) -> None:
    lines = series_lines(folder)
    remarked = {folder / word for line in lines or () for word in line.replace("#", " ").split()}
    found = list(_find(folder))
    unused = ", ".join(
        str(path.relative_to(folder)) for path in found if path not in used and path not in remarked
    )
    if unused and lines is not None:
        events.warn(f"Not in {folder / 'series'}, so not applied: {unused}.")
    elif unused:
        events.warn(f"In a subfolder of {folder}, so not applied: {unused}. Add the subfolder to `patches`.")
    elif not found and lines is None:
        events.warn(f"{folder} holds no file that ends in {', '.join(_SUFFIXES)}.")


def _find(folder: Path) -> Iterator[Path]:
    """Yield the patches in a folder and below it, but not in hidden folders, links or checkouts."""
    for path in sorted(folder.glob("[!.]*")):
        if is_patch(path):
            yield path
        elif path.is_dir() and not path.is_symlink() and not (path / ".git").exists():
            yield from _find(path)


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
