"""Following one unit through a series of patches, to see what of its final code each of them made."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

from buildtool.changes import probes, syntax
from buildtool.changes.change_set import Site
from buildtool.changes.syntax import Difference, Position
from buildtool.changes.units import Text
from buildtool.source.gitstore import GitStore


@dataclass(frozen=True)
class Version:
    """A unit as it was before a patch that touches it."""

    patch: int  # its index in the series
    tree: str
    text: Text | None  # None if the unit was not there, or didn't preprocess


def sites(git: GitStore, versions: Sequence[Version], tree: str, final: Text) -> dict[int, set[Site]]:
    """Return, for each patch, the sites of the final text that it made and that no later patch replaced."""
    changes = [_changes(git, version, tree, final) for version in versions] + [{}]
    finder = probes.Finder(final.files)
    found: dict[int, set[Site]] = defaultdict(set)
    for at, version in enumerate(versions):
        for (file, position), difference in changes[at].items():
            own = (file, position) in changes[0] and (file, position) not in changes[at + 1]
            if own and (site := finder.site(file, difference)):
                found[version.patch].add(site)
    return found


def is_unexplained(before: Text | None, after: Text | None) -> bool:
    """Whether a unit changed with no token of the tree's own files to show for it, as by an #include."""
    if before is None or after is None:
        return after is not None
    shared = before.files.keys() & after.files.keys()
    edited = any(syntax.differences(before.files[file], after.files[file]) for file in shared)
    return before.digest != after.digest and not edited


def line_map(git: GitStore, file: str, old_tree: str, new_tree: str) -> dict[int, int]:
    """Return the old number of each line of a file that is the same in both trees, by its new number."""
    if not git.files(old_tree, file):
        return {}
    old, new = (git.read(tree, [file])[file].split(b"\n") for tree in (old_tree, new_tree))
    if old == new:
        return {number: number for number in range(1, len(new) + 1)}
    blocks = SequenceMatcher(None, old, new).get_matching_blocks()
    return {block.b + n + 1: block.a + n + 1 for block in blocks for n in range(block.size)}


def added_lines(git: GitStore, file: str, old_tree: str, new_tree: str) -> set[int]:
    """Return the numbers of the lines of a file that are new or changed in the second tree."""
    diff = git.run("diff-tree", "-p", "-U0", "--text", old_tree, new_tree, "--", f":(literal){file}")[0]
    lines: set[int] = set()
    for start, count in re.findall(rb"^@@ \S+ \+(\d+),?(\d*) @@", diff, re.MULTILINE):
        lines.update(range(int(start), int(start) + int(count or 1)))
    return lines


def _changes(
    git: GitStore, version: Version, tree: str, final: Text
) -> dict[tuple[str, Position], Difference]:
    old: Mapping[str, bytes] = version.text.files if version.text else {}
    edited = git.changes(version.tree, tree) if final.files.keys() - old.keys() else {}
    found: dict[tuple[str, Position], Difference] = {}
    for file, text in final.files.items():
        if file in old:
            differences = syntax.differences(old[file], text)
        elif file in edited:  # new to this unit: only its edited lines are the patch's
            kept = line_map(git, file, version.tree, tree)
            differences = [d for d in syntax.differences(b"", text) if d.node.start_point.row + 1 not in kept]
        else:
            differences = []
        found |= {(file, syntax.position(difference)): difference for difference in differences}
    return found
