"""Finds the source code that a patch changes and that a build never compiled."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import PurePath

from buildtool.builder.build_store import StoredBuild
from buildtool.builder.builder import BuildJob
from buildtool.changes import attribution, conditionals
from buildtool.changes.build_diff import BuildDiff
from buildtool.source.gitstore import GitStore
from buildtool.source.series import AppliedPatch

_C_FAMILY_SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".h", ".hh", ".hpp", ".inc", ".inl", ".m", ".mm", ".s")
_GPU_SUFFIXES = (".cu", ".cuh", ".hip", ".metal", ".cl", ".comp", ".glsl", ".wgsl")


@dataclass(frozen=True)
class ChangedBranch:
    """A branch of an `#if` block in which a patch has added or changed code."""

    patch: int  # its index in the series
    file: str
    row: int  # the first row of the branch, counted from 0 in the compiled tree

    @property
    def mark(self) -> bytes:
        """A word to put at the start of the branch, which survives preprocessing only if the branch does."""
        return b"buildtool_branch_%d_" % self.row


def is_source_file(path: str) -> bool:
    """Return whether a file holds code for a compiler, as opposed to a document, a script or data."""
    return PurePath(path).suffix.lower() in (*_C_FAMILY_SUFFIXES, *_GPU_SUFFIXES)


def patches_without_effect(
    steps: Sequence[AppliedPatch], built: StoredBuild, unpatched: StoredBuild | None
) -> tuple[str, ...]:
    """Return the names of the patches that touch no file that a build read.

    If the build has the same bytes as the unpatched build, that is all of them. This needs no compiler, so
    commands that run no case can call it too.
    """
    if unpatched and unpatched.files == built.files:
        return tuple(step.name for step in steps)
    inputs = built.read_tree_inputs()
    if unpatched:
        inputs = inputs | unpatched.read_tree_inputs()
    names = []
    for step in steps:
        # Only the unpatched build can show that a deleted file was never read.
        may_have_deleted_input = unpatched is None and "D" in step.changes.values()
        if inputs.isdisjoint(step.changes) and not may_have_deleted_input:
            names.append(step.name)
    return tuple(names)


def find_unread_files(git: GitStore, old_tree: str, new_tree: str, inputs: Collection[str]) -> list[str]:
    """Return the source files whose code differs between two trees, and that are not among a build's inputs.

    A file is not listed if it was deleted, or if only its comments and layout changed.
    """
    unread = []
    for path, status in git.changed_paths(old_tree, new_tree).items():
        if status == "D" or path in inputs or not is_source_file(path):
            continue
        old_text = b"" if status == "A" else git.read_files(old_tree, [path])[path]
        new_text = git.read_files(new_tree, [path])[path]
        if conditionals.without_comments(old_text).split() != conditionals.without_comments(new_text).split():
            unread.append(path)
    return unread


def find_changed_branches(
    git: GitStore, inputs: Collection[str], stages: Sequence[BuildJob]
) -> list[ChangedBranch]:
    """Return the innermost `#if` branch around each line of code that a patch has left in a file of the build."""
    compiled_tree = stages[-1].compiled_tree
    compiled_files = set(git.list_files(compiled_tree)).intersection(inputs)
    branches: set[ChangedBranch] = set()
    for patch, (before, after) in enumerate(pairwise(stages)):
        changed_paths = git.changed_paths(before.tree, after.tree)
        paths = [path for path in changed_paths if path in compiled_files and is_source_file(path)]
        for path, text in git.read_files(compiled_tree, paths).items():
            branch_rows = []
            for block in conditionals.find_conditionals(text):
                branch_rows += block.branches
            if not branch_rows:
                continue
            added_lines = attribution.added_lines(git, path, before.tree, after.tree)
            if not added_lines:
                continue
            # Later patches and kernel pruning may have moved the lines.
            lines_after_patch = attribution.old_line_numbers(git, path, after.tree, compiled_tree)
            for row, code in enumerate(conditionals.without_comments(text).split(b"\n")):
                if not code.strip() or lines_after_patch.get(row + 1) not in added_lines:
                    continue
                # Inner blocks come first.
                innermost_rows = next((rows for rows in branch_rows if row in rows), None)
                if innermost_rows is not None:
                    branches.add(ChangedBranch(patch, path, innermost_rows.start))
    return sorted(branches, key=lambda branch: (branch.file, branch.row, branch.patch))


def find_uncompiled_branches(build_diff: BuildDiff, branches: Sequence[ChangedBranch]) -> list[ChangedBranch]:
    """Return the branches that the preprocessor leaves out of every unit of the build, for every arch.

    A copy of the tree gets a mark at the start of each branch, and its units are preprocessed until all are seen.
    """
    if not branches:
        return []
    compiler = build_diff.compiler_with_edits(_files_with_marks(build_diff, branches))
    unseen = list(branches)
    for unit in build_diff.new.commands.units:
        # None stands for the host's pass.
        passes = [None, *unit.cuda_arches] if unit.is_cuda else [None]
        for sm in passes:
            if any(branch.file in unit.reads for branch in unseen):
                files = compiler.preprocess(unit, sm).files
                unseen = [branch for branch in unseen if branch.mark not in files.get(branch.file, b"")]
    return unseen


def _files_with_marks(build_diff: BuildDiff, branches: Sequence[ChangedBranch]) -> dict[str, bytes]:
    """Return the text of each file that has one of these branches, with a mark at the start of each branch."""
    marked_files = {}
    for file in {branch.file for branch in branches}:
        lines = (build_diff.workspace.source / file).read_bytes().split(b"\n")
        for branch in branches:
            if branch.file == file:
                lines[branch.row] = b"%s\n%s" % (branch.mark, lines[branch.row])
        marked_files[file] = b"\n".join(lines)
    return marked_files
