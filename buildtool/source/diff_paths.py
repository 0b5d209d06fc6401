"""Finds the files of a tree that a diff means, and writes the diff with those paths in the form that git applies."""

import re
from collections.abc import Iterator, Set
from typing import NamedTuple

from buildtool.source.diff import DiffError, FileDiff, Hunk

_BACKUP_SUFFIX = re.compile(r"(\.(orig|old|bak|new)|~)$")
# Git writes a/ and b/, or the others under diff.mnemonicPrefix.
_GIT_PREFIXES = frozenset("abciwo")
_FORBIDDEN_PATH_PARTS = frozenset({"", "..", ".git"})


class PathPair(NamedTuple):
    """A file's path in the tree before and after a change. None means that there is no such file."""

    old: str | None
    new: str | None


def locate_in_tree(diffs: list[FileDiff], files: Set[str], strip: int | None = None) -> list[PathPair]:
    """Return each diff's paths in the tree, without prefixes such as a/ or suffixes such as .orig.

    `strip` says how many folders the prefix has. Below 2, it yields to a number that fits the tree better.
    """

    def paths_at_depth(depth: int) -> list[PathPair]:
        return [_paths_of_diff(diff, depth, files) for diff in diffs]

    def count_existing_files(depth: int) -> int:
        return sum(pair.old in files for pair in paths_at_depth(depth))

    # Of the depths that fit equally well, the first is taken.
    if not any(_has_prefix(diff, files) for diff in diffs):
        depths = [0, 1]
    elif all(diff.from_git for diff in diffs):
        depths = [1]
    else:
        depths = [1, 0]
    if strip is not None:
        depths = [strip, *depths] if strip < 2 else [strip]

    pairs = paths_at_depth(max(depths, key=count_existing_files))
    for pair in pairs:
        for path in pair:
            if path is not None and not _is_inside_tree(path):
                raise DiffError(f"the path '{path}' is not inside the source tree")
    return pairs


def _is_inside_tree(path: str) -> bool:
    return _FORBIDDEN_PATH_PARTS.isdisjoint(path.lower().split("/")) and "\0" not in path


def _has_prefix(diff: FileDiff, files: Set[str]) -> bool:
    """Return whether the names begin with a folder, such as a/ and b/, that is no part of the path."""
    if diff.move:
        return False
    first_folders = {name.partition("/")[0] for name in (diff.old, diff.new) if name and "/" in name}
    if diff.old is not None and diff.new is not None:
        return len(first_folders) == 2
    # A file that is added or deleted has only one name.
    if not first_folders:
        return False
    if first_folders <= _GIT_PREFIXES:
        return True
    return not diff.from_git and not any(name.partition("/")[0] in first_folders for name in files)


def _paths_of_diff(diff: FileDiff, depth: int, files: Set[str]) -> PathPair:
    """Return a diff's paths if its names have `depth` leading folders too many."""

    def strip_folders(name: str | None) -> str | None:
        if name is None or (depth < 2 and name.startswith(("/", "../"))):
            return name
        # Git writes the names of a rename or a copy without a/ and b/.
        folder_count = max(0, depth - 1) if diff.move else depth
        return name.split("/", folder_count)[-1].removeprefix("./")

    old = strip_folders(diff.old)
    new = strip_folders(diff.new)
    if old is None or new is None or diff.move:
        return PathPair(old, new)
    for name in (new, old):
        if name in files:
            return PathPair(name, name)
    path = new if new == old else _BACKUP_SUFFIX.sub("", new)
    starts_from_nothing = len(diff.hunks) == 1 and diff.hunks[0].header.startswith("@@ -0,0 ")
    if path not in files and starts_from_nothing:
        return PathPair(None, path)
    return PathPair(path, path)


def render_for_git(diffs: list[FileDiff], paths: list[PathPair], *, crlf: bool = False) -> bytes:
    """Return the diffs in git's format, with these paths. With `crlf`, they suit files whose lines end in CRLF."""
    lines = []
    for diff, (old, new) in zip(diffs, paths, strict=True):
        lines.append(f"diff --git {_quote_path('a/', old or new)} {_quote_path('b/', new or old)}")
        if not any("file mode" in header for header in diff.headers):
            if old is None:
                lines.append("new file mode 100644")
            elif new is None:
                lines.append("deleted file mode 100644")
        if diff.move:
            lines.append(f"{diff.move} from {_quote_path('', old)}")
            lines.append(f"{diff.move} to {_quote_path('', new)}")
        lines += diff.headers
        if diff.binary:
            lines += [*diff.binary, ""]
        if diff.hunks:
            lines.append(f"--- {_quote_path('a/', old)}")
            lines.append(f"+++ {_quote_path('b/', new)}")
        for hunk in diff.hunks:
            lines += _render_hunk(hunk, crlf=crlf)
    return "".join(f"{line}\n" for line in lines).encode("latin-1")


def _render_hunk(hunk: Hunk, *, crlf: bool) -> Iterator[str]:
    yield hunk.header
    for line, next_line in zip(hunk.lines, [*hunk.lines[1:], " "], strict=True):
        # A line that starts with a backslash says that the line before it has no line ending.
        has_line_ending = "\\" not in (line[0], next_line[0])
        if crlf and has_line_ending:
            yield line.removesuffix("\r") + "\r"
        else:
            yield line


def _quote_path(prefix: str, path: str | None) -> str:
    """Return a path in double quotes, with an octal escape for each byte that git would not read as it is."""
    if path is None:
        return "/dev/null"
    characters = []
    for byte in (prefix + path).encode(errors="surrogateescape"):
        is_plain = 32 <= byte < 127 and byte not in b'"\\'
        characters.append(chr(byte) if is_plain else f"\\{byte:03o}")
    return '"' + "".join(characters) + '"'
