"""Fits a patch that doesn't apply exactly. Only `patch import` does this, and it shows where each hunk landed."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from buildtool.errors import PatchError
from buildtool.source import diff, diff_paths
from buildtool.source.diff_paths import PathPair
from buildtool.source.gitstore import GitFailure, GitStore
from buildtool.source.patches import Patch


@dataclass(frozen=True)
class HunkPlacement:
    """Where one hunk of a patch landed, and what had to be ignored for it to fit."""

    file: str
    hunk: int  # its number in the file's diff, counted from 1
    stated_line: int  # of the first changed line, according to the patch
    line: int  # of the first changed line, in the patched file
    fuzz: int  # context lines ignored at each end
    whitespace: bool  # whether differences in white space were ignored
    text: str  # the hunk as it is now


class _Leniency(NamedTuple):
    """What had to be ignored for a hunk to fit."""

    fuzz: int
    ignores_whitespace: bool


def apply_with_fuzz(git: GitStore, tree: str, patch: Patch, max_fuzz: int) -> tuple[str, list[HunkPlacement]]:
    """Apply a patch one hunk at a time, each with the least fuzz that it needs.

    Return the new tree and where each hunk landed. A hunk that fits nowhere raises `PatchError`.
    """
    try:
        diffs = diff.parse_diffs(patch.content)
        path_pairs = diff_paths.locate_in_tree(diffs, set(git.list_files(tree)), patch.strip)
    except diff.DiffError as error:
        raise PatchError(
            f"{patch.name} is not a valid patch: {error}.",
            "Export or download it again.",
            id="patch-malformed",
        ) from error
    placements = []
    with git.temporary_index(tree) as index:
        for file_diff, file_paths in zip(diffs, path_pairs, strict=True):
            path = str(file_paths.new or file_paths.old)
            for number, (part, part_paths) in enumerate(_split_by_hunk(file_diff, file_paths), 1):
                leniency = _apply_hunk(git, index, part, part_paths, max_fuzz)
                if leniency is None:
                    raise PatchError(
                        f"Hunk {number} of {path} in {patch.name} fits nowhere, even with fuzz {max_fuzz}.",
                        "Make that change by hand in `buildtool patch edit`. Nothing was written.",
                        id="hunk-fits-nowhere",
                    )
                tree_before = tree
                tree = git.run_for_text("write-tree", index=index)
                if part.hunks:
                    placements.append(
                        _find_placement(git, tree_before, tree, path, number, part.hunks[0], leniency)
                    )
    return tree, placements


def _split_by_hunk(file_diff: diff.FileDiff, paths: PathPair) -> list[tuple[diff.FileDiff, PathPair]]:
    """Return a diff for each hunk, with its paths. The first also has any rename or change of mode."""
    parts = [(replace(file_diff, hunks=file_diff.hunks[:1]), paths)]
    for hunk in file_diff.hunks[1:]:
        part = diff.FileDiff(paths.new, paths.new, from_git=True, hunks=[hunk])
        parts.append((part, PathPair(paths.new, paths.new)))
    return parts


def _apply_hunk(
    git: GitStore, index: Path, part: diff.FileDiff, paths: PathPair, max_fuzz: int
) -> _Leniency | None:
    """Apply a diff of one hunk to the index. Return what had to be ignored, or None if it fits nowhere."""
    for fuzz in range(max_fuzz + 1):
        trimmed = replace(part, hunks=[_without_outer_context(hunk, fuzz) for hunk in part.hunks])
        for ignores_whitespace, crlf in ((False, False), (False, True), (True, False)):
            flags = []
            if ignores_whitespace:
                flags.append("--ignore-whitespace")
            if fuzz:
                flags.append("--unidiff-zero")
            content = diff_paths.render_for_git([trimmed], [paths], crlf=crlf)
            try:
                git.run("apply", "--cached", "--whitespace=nowarn", *flags, data=content, index=index)
            except GitFailure:
                continue
            return _Leniency(fuzz, ignores_whitespace)
    return None


def _without_outer_context(hunk: diff.Hunk, fuzz: int) -> diff.Hunk:
    """Return the hunk with up to `fuzz` context lines cut from each end. One line stays at each end that had any."""
    cut_from_top = min(fuzz, max(0, hunk.leading_context - 1))
    cut_from_bottom = min(fuzz, max(0, hunk.trailing_context - 1))
    lines = hunk.lines[cut_from_top : len(hunk.lines) - cut_from_bottom]
    old_start, new_start = map(int, re.findall(r"[-+](\d+)", hunk.header))
    old_count = sum(line[0] in " -" for line in lines)
    new_count = sum(line[0] in " +" for line in lines)
    header = f"@@ -{old_start + cut_from_top},{old_count} +{new_start + cut_from_top},{new_count} @@"
    return diff.Hunk(header, lines)


def _find_placement(
    git: GitStore,
    tree_before: str,
    tree_after: str,
    path: str,
    number: int,
    hunk: diff.Hunk,
    leniency: _Leniency,
) -> HunkPlacement:
    """Return where a hunk landed, by comparing the trees before and after it was applied."""
    actual_diff, _ = git.run("--literal-pathspecs", "diff", tree_before, tree_after, "--", path)
    actual_hunks = []
    for file_diff in diff.parse_diffs(actual_diff):
        actual_hunks += file_diff.hunks
    landed_hunk = actual_hunks[0] if actual_hunks else hunk
    return HunkPlacement(
        file=path,
        hunk=number,
        stated_line=_first_changed_line(hunk),
        line=_first_changed_line(landed_hunk),
        fuzz=leniency.fuzz,
        whitespace=leniency.ignores_whitespace,
        text=actual_diff[actual_diff.find(b"@@ ") :].decode(errors="replace"),
    )


def _first_changed_line(hunk: diff.Hunk) -> int:
    """Return the number, in the new file, of the first line that a hunk changes."""
    new_start = int(re.findall(r"\+(\d+)", hunk.header)[0])
    return new_start + hunk.leading_context
