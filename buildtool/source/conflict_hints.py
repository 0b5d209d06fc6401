"""Explains why a patch does not fit a tree."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence, Set

from buildtool.source import diff, diff_paths
from buildtool.source.diff_paths import PathPair
from buildtool.source.gitstore import GitFailure, GitStore
from buildtool.source.patches import Patch

_MAX_STRIP = 9
_MOST_FILES_TRACED = 8
_MOST_GUESSES = 3  # of where a file has gone; more than that say nothing
_LINES_SEARCHED_FOR = 4
_FAILED_HUNK = re.compile(r"^error: patch failed: (.+):(\d+)$", re.MULTILINE)
_FAILED_FILE = re.compile(r"^error: (.+): (does not exist|already exists) in index", re.MULTILINE)
_LEADING_NUMBER = re.compile(r"\d{1,9}")


def describe_git_failure(git_messages: str, diffs: list[diff.FileDiff], paths: list[PathPair]) -> str:
    """Return the complaints of `git apply` in terms of the patch's hunks and files."""
    problems = []
    for path, line in _FAILED_HUNK.findall(git_messages):
        number = _hunk_number(path, line, diffs, paths)
        problems.append(f"hunk {number} of {path} (line {line}) matches nowhere")
    for path, state in _FAILED_FILE.findall(git_messages):
        problems.append(f"{path} {state} in the tree")
    return "; ".join(problems) or git_messages.splitlines()[-1]


def _hunk_number(path: str, line: str, diffs: list[diff.FileDiff], paths: list[PathPair]) -> int:
    """Return which of a file's hunks, counted from 1, starts at this line. If none does, return 1."""
    hunks = []
    for file_diff, pair in zip(diffs, paths, strict=True):
        if path in pair:
            hunks += file_diff.hunks
    for number, hunk in enumerate(hunks, 1):
        if re.match(rf"@@ -{line}\b", hunk.header):
            return number
    return 1


def find_better_strip(diffs: list[diff.FileDiff], paths: list[PathPair], files: Set[str]) -> int | None:
    """Return the -pN with which all the files that a patch changes exist, if none of them exists now."""
    if any(pair.old in files for pair in paths):
        return None
    for strip in range(2, _MAX_STRIP + 1):
        try:
            stripped_paths = diff_paths.locate_in_tree(diffs, files, strip)
        except diff.DiffError:
            continue
        changed_files = [pair.old for pair in stripped_paths if pair.old]
        if changed_files and all(path in files for path in changed_files):
            return strip
    return None


def find_stray_folder(changes: Mapping[str, str], files: Set[str], *, is_from_git: bool) -> str | None:
    """Return the new folder in which a patch adds all its files, if that looks like the top of the tree.

    Git writes paths from the top of a repository, so for its diffs only the folder's name is a sign.
    """
    top_folders = {path.partition("/")[0] for path in changes}
    only_adds_in_folders = all(letter == "A" and "/" in path for path, letter in changes.items())
    if len(top_folders) != 1 or not only_adds_in_folders:
        return None
    top_folder = top_folders.pop()
    existing_folders = {os.path.dirname(path) for path in files}
    if any(f"{folder}/".startswith(f"{top_folder}/") for folder in existing_folders):
        return None
    new_subfolders = {os.path.dirname(path.partition("/")[2]) for path in changes} - {""}
    repeats_the_tree = bool(new_subfolders & existing_folders) and not is_from_git
    return top_folder if repeats_the_tree or top_folder.startswith("llama.cpp") else None


def describe_moved_code(
    git: GitStore, tree: str, files: Set[str], diffs: list[diff.FileDiff], paths: list[PathPair]
) -> Iterator[str]:
    """Yield a clause on where each file, or the code that the patch changes in it, seems to have gone."""
    for file_diff, (old, _) in list(zip(diffs, paths, strict=True))[:_MOST_FILES_TRACED]:
        if old is None:
            continue
        with_code = _files_with_expected_lines(git, tree, file_diff)
        if old not in files:
            with_name = sorted(path for path in files if os.path.basename(path) == os.path.basename(old))
            with_both = [path for path in with_name if path in with_code]
            guesses = with_both or with_code or with_name
            if 0 < len(guesses) <= _MOST_GUESSES:
                yield f"{old} seems to have moved to {' or '.join(guesses)}"
        elif old not in with_code and 0 < len(with_code) <= _MOST_GUESSES:
            yield f"the code that it changes in {old} is in {' or '.join(with_code)}"


def _files_with_expected_lines(git: GitStore, tree: str, file_diff: diff.FileDiff) -> list[str]:
    """Return the files that hold the longest of a diff's context lines and removed lines."""
    expected_lines: set[str] = set()
    for hunk in file_diff.hunks:
        expected_lines.update(line[1:].strip() for line in hunk.lines if line[0] in " -")
    expected_lines.discard("")
    longest = sorted(expected_lines, key=lambda line: (-len(line), line))[:_LINES_SEARCHED_FOR]
    if not longest:
        return []
    patterns = "\n".join(longest).encode("latin-1")
    try:
        output, _ = git.run("grep", "-lzF", "--all-match", "-f", "-", tree, data=patterns)
    except GitFailure:
        return []
    return [os.fsdecode(name).removeprefix(f"{tree}:") for name in output.split(b"\0") if name]


def wrong_order_hint(failed: Patch, later: Sequence[Patch]) -> str | None:
    """Return a hint if a patch with a lower number and fewer digits comes later, as 2 does after 10."""
    failed_number = _LEADING_NUMBER.match(failed.name)
    if not failed_number:
        return None
    for patch in later:
        number = _LEADING_NUMBER.match(patch.name)
        if not number or patch.path.parent != failed.path.parent:
            continue
        if len(number[0]) < len(failed_number[0]) and int(number[0]) < int(failed_number[0]):
            return (
                f"The order is the likely cause: by name it comes before {patch.name}. "
                "Give the numbers the same width, or list the files in a `series` file."
            )
    return None
