"""Explains why a patch does not fit a tree."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence, Set

from buildtool.source import diff
from buildtool.source.gitstore import GitFailure, GitStore
from buildtool.source.patches import Patch

_MAX_STRIP = 9
_FILES_TRACED = 8


def describe(said: str, diffs: list[diff.FileDiff], paths: list[diff.Paths]) -> str:
    """Put git's complaints in terms of hunks and files."""
    problems = []
    for path, line in re.findall(r"^error: patch failed: (.+):(\d+)$", said, re.MULTILINE):
        hunks = [h for file, pair in zip(diffs, paths, strict=True) if path in pair for h in file.hunks]
        number = next((n for n, h in enumerate(hunks, 1) if re.match(rf"@@ -{line}\b", h.header)), 1)
        problems.append(f"hunk {number} of {path} (line {line}) matches nowhere")
    for path, state in re.findall(r"^error: (.+): (does not exist|already exists) in index", said, re.M):
        problems.append(f"{path} {state} in the tree")
    return "; ".join(problems) or said.splitlines()[-1]


def better_strip(diffs: list[diff.FileDiff], paths: list[diff.Paths], files: Set[str]) -> int | None:
    """Return the -pN with which all the files that a patch changes exist, if none does as it is."""
    if any(old in files for old, _ in paths):
        return None
    for strip in range(2, _MAX_STRIP + 1):
        try:
            changed = [old for old, _ in diff.locate(diffs, files, strip) if old]
        except diff.DiffError:
            continue
        if changed and all(old in files for old in changed):
            return strip
    return None


def stray_folder(changes: Mapping[str, str], files: Set[str], *, is_from_git: bool) -> str | None:
    """Return the new folder in which a patch adds all its files, if that looks like the top of the tree.

    Git writes paths from the top of a repository, so for its diffs only the folder's name is a sign.
    """
    tops = {path.partition("/")[0] for path in changes}
    if len(tops) != 1 or any(how != "A" or "/" not in path for path, how in changes.items()):
        return None
    top, folders = tops.pop(), {os.path.dirname(name) for name in files}
    inner = {os.path.dirname(path.partition("/")[2]) for path in changes} - {""}
    if any(f"{folder}/".startswith(f"{top}/") for folder in folders):
        return None
    repeats_the_tree = bool(inner & folders) and not is_from_git
    return top if repeats_the_tree or top.startswith("llama.cpp") else None


def moves(
    git: GitStore, tree: str, files: Set[str], diffs: list[diff.FileDiff], paths: list[diff.Paths]
) -> Iterator[str]:
    """Yield where each file, or the code that the patch changes in it, seems to have gone."""
    for file, (old, _) in list(zip(diffs, paths, strict=True))[:_FILES_TRACED]:
        if old is None:
            continue
        holders = _holders(git, tree, file)
        if old not in files:
            namesakes = sorted(name for name in files if os.path.basename(name) == os.path.basename(old))
            found = [name for name in namesakes if name in holders] or holders or namesakes
            if 0 < len(found) <= 3:
                yield f"{old} seems to have moved to {' or '.join(found)}"
        elif old not in holders and 0 < len(holders) <= 3:
            yield f"the code that it changes in {old} is in {' or '.join(holders)}"


def _holders(git: GitStore, tree: str, file: diff.FileDiff) -> list[str]:
    """Return the files that hold the longest lines that a diff expects."""
    expected = {line[1:].strip() for hunk in file.hunks for line in hunk.lines if line[0] in " -"} - {""}
    longest = sorted(expected, key=lambda line: (-len(line), line))[:4]
    if not longest:
        return []
    patterns = "\n".join(longest).encode("latin-1")
    try:
        output, _ = git.run("grep", "-lzF", "--all-match", "-f", "-", tree, data=patterns)
    except GitFailure:
        return []
    return [os.fsdecode(name).removeprefix(f"{tree}:") for name in output.split(b"\0") if name]


def wrong_order(failed: Patch, later: Sequence[Patch]) -> str | None:
    """Return a hint if a patch with a lower number and fewer digits comes later, as 2 does after 10."""
    own = re.match(r"\d{1,9}", failed.name)
    for patch in later:
        other = re.match(r"\d{1,9}", patch.name)
        neighbours = patch.path.parent == failed.path.parent
        if own and other and neighbours and len(other[0]) < len(own[0]) and int(other[0]) < int(own[0]):
            return (
                f"The order is the likely cause: by name it comes before {patch.name}. "
                "Give the numbers the same width, or list the files in a `series` file."
            )
    return None
