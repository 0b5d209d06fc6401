"""Follows one unit through a series of patches, to see which patch made each change in its final code."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

from buildtool.changes import syntax, syntax_diff
from buildtool.changes.change_set import ChangedToken
from buildtool.changes.preprocessed import PreprocessedUnit
from buildtool.changes.site_finder import SiteFinder
from buildtool.changes.syntax_diff import Position, SyntaxDifference
from buildtool.source.gitstore import GitStore

_ADDED_RANGE = re.compile(rb"^@@ \S+ \+(\d+),?(\d*) @@", re.MULTILINE)


@dataclass(frozen=True)
class UnitVersion:
    """A unit as it was before a patch that touches it."""

    patch: int  # the index of that patch in the series
    tree: str
    text: PreprocessedUnit | None  # None if the unit was not there, or didn't preprocess


def sites_by_patch(
    git: GitStore, versions: Sequence[UnitVersion], final_tree: str, final_text: PreprocessedUnit
) -> dict[int, set[ChangedToken]]:
    """Return, for each patch, the sites of the final text that it made and that no later patch replaced."""
    # Each version is compared with the final text. After the last patch, nothing is left to differ.
    differences_by_version = [
        _differences_to_final(git, version, final_tree, final_text) for version in versions
    ]
    differences_by_version.append({})
    differences_of_series = differences_by_version[0]
    finder = SiteFinder(final_text.files)
    sites: dict[int, set[ChangedToken]] = defaultdict(set)
    for index, version in enumerate(versions):
        differences_after_patch = differences_by_version[index + 1]
        for key, difference in differences_by_version[index].items():
            is_made_by_patch = key in differences_of_series and key not in differences_after_patch
            if not is_made_by_patch:
                continue
            file, _ = key
            site = finder.site_of(file, difference)
            if site:
                sites[version.patch].add(site)
    return sites


def is_change_unexplained(before: PreprocessedUnit | None, after: PreprocessedUnit | None) -> bool:
    """Return whether a unit changed with no token of the tree's own files to show for it, as by an #include."""
    if before is None or after is None:
        return after is not None
    shared_files = before.files.keys() & after.files.keys()
    is_edited = any(
        syntax_diff.find_differences(before.files[file], after.files[file]) for file in shared_files
    )
    return before.digest != after.digest and not is_edited


def old_line_numbers(git: GitStore, file: str, old_tree: str, new_tree: str) -> dict[int, int]:
    """Return the old number of each line of a file that is the same in both trees, by its new number."""
    if not git.list_files(old_tree, file):
        return {}
    old_lines = git.read_files(old_tree, [file])[file].split(b"\n")
    new_lines = git.read_files(new_tree, [file])[file].split(b"\n")
    if old_lines == new_lines:
        return {number: number for number in range(1, len(new_lines) + 1)}
    old_numbers = {}
    for old_start, new_start, length in SequenceMatcher(None, old_lines, new_lines).get_matching_blocks():
        for offset in range(1, length + 1):
            old_numbers[new_start + offset] = old_start + offset
    return old_numbers


def added_lines(git: GitStore, file: str, old_tree: str, new_tree: str) -> set[int]:
    """Return the numbers of the lines of a file that are new or changed in the second tree."""
    diff, _ = git.run("diff-tree", "-p", "-U0", "--text", old_tree, new_tree, "--", f":(literal){file}")
    lines: set[int] = set()
    for start, count in _ADDED_RANGE.findall(diff):
        lines.update(range(int(start), int(start) + int(count or 1)))
    return lines


def _differences_to_final(
    git: GitStore, version: UnitVersion, final_tree: str, final_text: PreprocessedUnit
) -> dict[tuple[str, Position], SyntaxDifference]:
    """Return how the final text differs from an earlier version, by file and by position in the final text."""
    old_files: Mapping[str, bytes] = version.text.files if version.text else {}
    has_new_files = bool(final_text.files.keys() - old_files.keys())
    edited_files = git.changed_paths(version.tree, final_tree) if has_new_files else {}
    differences_by_position: dict[tuple[str, Position], SyntaxDifference] = {}
    for file, text in final_text.files.items():
        if file in old_files:
            differences = syntax_diff.find_differences(old_files[file], text)
        elif file in edited_files:
            # The file is new to this unit, and only its edited lines belong to the patches.
            unedited_lines = old_line_numbers(git, file, version.tree, final_tree)
            differences = [
                difference
                for difference in syntax_diff.find_differences(b"", text)
                if syntax.first_line_of(difference.node) not in unedited_lines
            ]
        else:
            differences = []
        for difference in differences:
            differences_by_position[file, syntax_diff.position_of(difference)] = difference
    return differences_by_position
