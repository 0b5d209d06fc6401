"""Refuses a folder of patches that holds a patch which the series would leave out, or take twice."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from buildtool.errors import UsageError

_BYTES_SEARCHED = 2**20
_MOST_NAMED = 8
# These are the endings that browsers, wget and compressors add to a patch's name.
_SAVED_PATCH_NAME = re.compile(
    r"\.(patch|diff|mbox)(\.(txt|html?|gz|xz|bz2|zst|zip|crdownload|download|part|\d+))*$", re.IGNORECASE
)
_SET_ASIDE_NAME = re.compile(r"(~|#|\.(bak|orig|old|rej|disabled|off|skip))$", re.IGNORECASE)
_COPY_MARK = re.compile(r"( ?\(\d+\)| - Copy( \(\d+\))?| \(copy( \d+)?\)| copy( \d+)?)$", re.IGNORECASE)
_SAVED_SERIES_NAME = re.compile(r"series(\.txt)?", re.IGNORECASE)
_DIFF_START = re.compile(rb"^(diff --git |\+\+\+ .*\n+@@ -\d|\*\*\* \d+(,\d+)? \*\*\*\*)", re.MULTILINE)


def refuse_strays(folder: Path, series_lines: Sequence[str] | None, applied: Mapping[Path, bytes]) -> None:
    """Raise `UsageError` unless every patch in and below `folder` is either applied or plainly set aside.

    `series_lines` are the lines of the folder's `series` file, or None if it has none. `applied` has the content of
    every patch of the recipe, by its path.
    """
    if series_lines is None:
        _refuse_misnamed_series_file(folder)
        _refuse_second_versions(folder, applied)
    applied_paths = {path.resolve() for path in applied}
    strays = [
        str(path.relative_to(folder))
        for path in _files_below(folder)
        if path.resolve() not in applied_paths
        and not _is_commented_out(path.relative_to(folder), series_lines or ())
        and _is_unapplied_patch(path, applied)
    ]
    if not strays:
        return
    if series_lines is None:
        how_to_apply = f"put it directly in {folder} with a name that ends in .patch, or add it to `patches`"
        how_to_leave_out = "move it elsewhere, or add .disabled to its name or to its subfolder's"
    else:
        how_to_apply = f"list it in {folder / 'series'}"
        how_to_leave_out = "list it there behind a #"
    names = ", ".join(strays[:_MOST_NAMED])
    if len(strays) > _MOST_NAMED:
        names += f" and {len(strays) - _MOST_NAMED} more"
    raise UsageError(
        f"{folder} holds patches that would not be applied: {names}.",
        f"To apply a patch, {how_to_apply}. To leave it out, {how_to_leave_out}.",
        id="patches-left-out",
    )


def _refuse_misnamed_series_file(folder: Path) -> None:
    """Raise `UsageError` if a folder without a `series` file has one such as `Series` or `series.txt`."""
    for path in folder.iterdir():
        if _SAVED_SERIES_NAME.fullmatch(path.name) and path.is_file():
            raise UsageError(
                f"{path} would not be read, so the patches would be applied in name order.",
                "Name the file `series`, or move it elsewhere.",
                id="series-file-misnamed",
            )


def _refuse_second_versions(folder: Path, applied: Mapping[Path, bytes]) -> None:
    """Raise `UsageError` if a patch such as `fix (1).patch` differs from the `fix.patch` beside it."""
    for path, content in applied.items():
        original = path.with_name(_COPY_MARK.sub("", path.stem) + path.suffix)
        if path.parent == folder and applied.get(original, content) != content:
            raise UsageError(
                f"{path.name} and {original.name} in {folder} seem to be two versions of one patch.",
                "Remove the one that you don't want. If both are meant, rename the copy.",
                id="patch-has-two-versions",
            )


def _files_below(folder: Path) -> Iterator[Path]:
    """Yield the files in and below a folder, except what is hidden, set aside, or part of a checkout."""
    visited = set()
    for parent_name, subfolders, files in os.walk(folder, followlinks=True):
        parent = Path(parent_name)
        if parent.resolve() in visited or (parent != folder and (parent / ".git").exists()):
            subfolders.clear()
            continue
        visited.add(parent.resolve())
        subfolders[:] = sorted(name for name in subfolders if not _is_set_aside(name))
        yield from (parent / name for name in sorted(files) if not _is_set_aside(name))


def _is_set_aside(name: str) -> bool:
    """Return whether a file or a folder is hidden, or has an ending such as .bak or .disabled."""
    return name.startswith(".") or bool(_SET_ASIDE_NAME.search(name))


def _is_commented_out(relative_path: Path, series_lines: Sequence[str]) -> bool:
    """Return whether a comment in the `series` file names the patch, or names a folder that holds it as `NAME/`."""
    names = [str(relative_path), *(f"{parent}/" for parent in relative_path.parents[:-1])]
    mention = re.compile(rf"#(.*\s)?({'|'.join(map(re.escape, names))})[,:;]?(\s|$)")
    return any(map(mention.search, series_lines))


def _is_unapplied_patch(path: Path, applied: Mapping[Path, bytes]) -> bool:
    """Return whether a file is a patch by its name or its content, and is not an exact copy of an applied patch."""
    is_named_as_patch = bool(_SAVED_PATCH_NAME.search(path.name)) and "cover-letter" not in path.name
    is_prose = path.suffix.lower() == ".md" or path.stem.upper() == "README"
    if is_prose or not path.is_file() or not os.access(path, os.R_OK):
        return is_named_as_patch
    with path.open("rb") as file:
        start = file.read(_BYTES_SEARCHED)
    if len(start) < _BYTES_SEARCHED and start in applied.values():
        return False
    # Without its zero bytes, its byte-order mark and its colours, a diff in any encoding reads as ASCII.
    plain = re.sub(rb"^[\xef\xbb\xbf\xfe\xff]+|\x1b\[[\d;]*m", b"", start.replace(b"\0", b""))
    return is_named_as_patch or bool(_DIFF_START.search(plain.replace(b"\r", b"\n")))
