"""Finding the source code that a patch changes and that a build never compiled."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import PurePath

from buildtool.builder.builder import Job
from buildtool.builder.products import Built
from buildtool.changes import attribution, conditionals, units
from buildtool.changes.survey import Survey
from buildtool.source.gitstore import GitStore
from buildtool.source.series import Step

_C_FAMILY = (".c", ".cc", ".cpp", ".cxx", ".h", ".hh", ".hpp", ".inc", ".inl", ".m", ".mm", ".s")
_GPU_LANGUAGES = (".cu", ".cuh", ".hip", ".metal", ".cl", ".comp", ".glsl", ".wgsl")


@dataclass(frozen=True)
class Branch:
    """A branch of an `#if` block in which a patch has added or changed code."""

    patch: int  # its index in the series
    file: str
    row: int  # the first in the branch, counted from 0 in the compiled tree

    @property
    def mark(self) -> bytes:
        return b"buildtool_branch_%d_" % self.row


def is_source(path: str) -> bool:
    """Return whether a file holds code for a compiler, as opposed to a document, a script or data."""
    return PurePath(path).suffix.lower() in (*_C_FAMILY, *_GPU_LANGUAGES)


def patches_without_effect(steps: Sequence[Step], built: Built, unpatched: Built | None) -> tuple[str, ...]:
    """Return the patches that touch no file that a build read; all of them, if it has the unpatched bytes.

    This needs no compiler, so commands that run no case can ask it too.
    """
    if unpatched and unpatched.files == built.files:
        return tuple(step.name for step in steps)
    inputs = built.inputs() | (unpatched.inputs() if unpatched else set())
    names = []
    for step in steps:
        # Only the unpatched build can show that a deleted file was never read.
        may_have_deleted_input = unpatched is None and "D" in step.changes.values()
        if inputs.isdisjoint(step.changes) and not may_have_deleted_input:
            names.append(step.name)
    return tuple(names)


def unread_files(git: GitStore, before: str, after: str, inputs: Collection[str]) -> list[str]:
    """Return the source files whose code differs between two trees, and that are not among a build's inputs.

    A file is not listed if it was deleted, or if only its comments and layout changed.
    """
    unread = []
    for path, status in git.changes(before, after).items():
        if status == "D" or path in inputs or not is_source(path):
            continue
        old_text = b"" if status == "A" else git.read(before, [path])[path]
        new_text = git.read(after, [path])[path]
        if conditionals.without_comments(old_text).split() != conditionals.without_comments(new_text).split():
            unread.append(path)
    return unread


def changed_branches(git: GitStore, inputs: Collection[str], stages: Sequence[Job]) -> list[Branch]:
    """Return the innermost `#if` branch around each line of code that a patch has left in a file of the build."""
    compiled_tree = stages[-1].compiled_tree
    compiled_files = set(git.files(compiled_tree)).intersection(inputs)
    branches = set()
    for index, (before, after) in enumerate(pairwise(stages)):
        paths = [
            path
            for path in git.changes(before.tree, after.tree)
            if path in compiled_files and is_source(path)
        ]
        for path, text in git.read(compiled_tree, paths).items():
            blocks = [rows for block in conditionals.find_conditionals(text) for rows in block.branches]
            added = attribution.added_lines(git, path, before.tree, after.tree) if blocks else set()
            if not added:
                continue
            old_numbers = attribution.line_map(git, path, after.tree, compiled_tree)
            for row, code in enumerate(conditionals.without_comments(text).split(b"\n")):
                if code.strip() and old_numbers.get(row + 1) in added:
                    around = [Branch(index, path, rows.start) for rows in blocks if row in rows]
                    branches.update(around[:1])
    return sorted(branches, key=lambda branch: (branch.file, branch.row, branch.patch))


def left_out(survey: Survey, branches: Sequence[Branch]) -> list[Branch]:
    """Return the branches that the preprocessor leaves out of every unit of the build, for every arch.

    A copy of the tree gets a mark at the start of each branch, and its units are preprocessed until all are seen.
    """
    if not branches:
        return []
    compiler = survey.compiler_with(_marked_files(survey, branches))
    unseen = list(branches)
    for unit in survey.new.commands.units:
        for sm in [None, *units.architectures(unit)] if unit.is_cuda else [None]:
            if any(branch.file in unit.reads for branch in unseen):
                files = compiler.preprocess(unit, sm).files
                unseen = [branch for branch in unseen if branch.mark not in files.get(branch.file, b"")]
    return unseen


def _marked_files(survey: Survey, branches: Sequence[Branch]) -> dict[str, bytes]:
    marked = {}
    for file in {branch.file for branch in branches}:
        lines = (survey.workspace.source / file).read_bytes().split(b"\n")
        for branch in branches:
            if branch.file == file:
                lines[branch.row] = b"%s\n%s" % (branch.mark, lines[branch.row])
        marked[file] = b"\n".join(lines)
    return marked
