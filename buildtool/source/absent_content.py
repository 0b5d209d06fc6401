"""Finds the parts of a tree whose content git keeps elsewhere: submodules and Git LFS files.

They are never fetched from a remote, but a user's checkout may have them.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from buildtool.errors import SourceError
from buildtool.source import fetch
from buildtool.source.gitstore import GitStore

_SUBMODULE_MODE = "160000"


@dataclass(frozen=True)
class AbsentFiles:
    """The submodules and Git LFS files of a tree, whose content the git store lacks."""

    submodules: Mapping[str, str | None]  # each path with its commit, which an archive doesn't record
    lfs_files: Mapping[str, str]  # each path with the sha256 of its content

    def describe_path(self, path: str) -> str:
        """Return the words for one of the paths in a message, such as "the submodule kompute"."""
        return f"the submodule {path}" if path in self.submodules else f"the LFS file {path}"

    @property
    def paths(self) -> list[str]:
        """The paths of the submodules, and then those of the LFS files."""
        return [*self.submodules, *self.lfs_files]


def find_absent_files(git: GitStore, tree: str) -> AbsentFiles:
    """Return the submodules and LFS files of a tree. The answer is cached in the store."""
    fields = git.read_memo("absent files", tree)
    if fields is None:
        fields = {"submodules": _find_submodules(git, tree), "lfs_files": _find_lfs_files(git, tree)}
        git.write_memo(fields, "absent files", tree)
    return AbsentFiles(**fields)


def _find_submodules(git: GitStore, tree: str) -> dict[str, str | None]:
    """Return the path of each submodule with its commit, or with None if the tree doesn't record that."""
    object_ids = {}
    recorded_submodules = {}
    for line in git.run_for_fields("ls-tree", "-r", "-z", tree):
        description, _, path = line.partition("\t")
        mode, _, object_id = description.split()
        object_ids[path] = object_id
        if mode == _SUBMODULE_MODE:
            recorded_submodules[path] = object_id

    submodules: dict[str, str | None] = {}
    if ".gitmodules" in object_ids:
        # A forge's tarball has this file, and nothing at the paths that it lists.
        listing = git.run_for_text("cat-file", "blob", object_ids[".gitmodules"])
        for path in re.findall(r"^\s*path\s*=\s*(.+?)\s*$", listing, re.MULTILINE):
            if not any(name.startswith(f"{path}/") for name in object_ids):
                submodules[path] = None
    return submodules | recorded_submodules


def _find_lfs_files(git: GitStore, tree: str) -> dict[str, str]:
    """Return the path of each LFS pointer file, with the sha256 of the content that it points to."""
    if not git.grep(tree, "filter=lfs", "*.gitattributes"):
        return {}
    pointers = {path for path, _ in git.grep(tree, "^version https://git-lfs")}
    hashes = git.grep(tree, "^oid sha256:[0-9a-f]{64}$")
    return {path: line.removeprefix("oid sha256:") for path, line in hashes if path in pointers}


def fill_from_checkout(git: GitStore, tree: str, checkout: Path, git_folder: Path) -> str:
    """Return a tree with the content of each submodule and LFS file that the user's checkout has for it."""
    absent_files = find_absent_files(git, tree)
    # These are lines for `git update-index --index-info`, in which mode 0 removes a path.
    entries = []
    for path, commit in absent_files.submodules.items():
        submodule_tree = _submodule_tree(git, checkout / path, commit) if commit else None
        if submodule_tree:
            entries.append(f"0 {'0' * 40}\t{path}")
            for line in git.run_for_fields("ls-tree", "-r", "-z", submodule_tree):
                entries.append(line.replace("\t", f"\t{path}/", 1))
    for path, sha256 in absent_files.lfs_files.items():
        lfs_object = git_folder / "lfs/objects" / sha256[:2] / sha256[2:4] / sha256
        if lfs_object.is_file():
            mode = git.run_for_text("--literal-pathspecs", "ls-tree", tree, "--", path).split()[0]
            blob = git.run_for_text("hash-object", "-w", "--no-filters", lfs_object)
            entries.append(f"{mode} {blob}\t{path}")
    if not entries:
        return tree
    with git.temporary_index(tree) as index:
        listing = "".join(f"{entry}\0" for entry in entries).encode(errors="surrogateescape")
        git.run("update-index", "-z", "--index-info", data=listing, index=index)
        return git.run_for_text("write-tree", index=index)


def _submodule_tree(git: GitStore, folder: Path, commit: str) -> str | None:
    """Return the tree of a submodule's commit, or None if the checkout doesn't have that commit."""
    if not (folder / ".git").exists():
        return None
    try:
        tree = git.tree_of(fetch.fetch_commit(git, str(folder), commit))
    except SourceError:
        return None
    return fill_from_checkout(git, tree, folder, folder / ".git")
