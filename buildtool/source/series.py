"""Applies patches in order to a tree of the git store, with no fuzz and no checkout."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from buildtool import __version__
from buildtool.errors import PatchError
from buildtool.source import conflict_hints, diff, diff_paths
from buildtool.source.diff_paths import PathPair
from buildtool.source.gitstore import GitFailure, GitStore
from buildtool.source.merge import SourceBase
from buildtool.source.patches import Patch

PatchStatus = Literal["applies", "already-upstream", "conflicts", "not-tried"]

_BLOB_HASHES = re.compile(r"index (?P<old>\w+)\.\.(?P<new>\w+)")


@dataclass(frozen=True)
class AppliedPatch:
    """One patch of a series, with the tree that it gives and the files that it changes."""

    name: str
    sha256: str
    status: PatchStatus
    tree: str  # after this patch
    changes: dict[str, str]  # path: A, D, M or T


@dataclass(frozen=True)
class Series:
    """A base with patches applied to it in order."""

    base: SourceBase
    base_tree: str
    steps: tuple[AppliedPatch, ...] = ()

    @property
    def tree(self) -> str:
        """The tree after the last patch."""
        return self.steps[-1].tree if self.steps else self.base_tree

    def first_patches(self, length: int) -> "Series":
        """Return the series with only its first `length` patches."""
        return Series(self.base, self.base_tree, self.steps[:length])

    def statuses(self) -> list[tuple[str, str]]:
        """Return the name and the status of each merge, and then of each patch."""
        merges = [(merge.name, merge.status) for merge in self.base.merges]
        patches = [(step.name, step.status) for step in self.steps]
        return [*merges, *patches]

    def as_json(self) -> dict[str, Any]:
        """Return the JSON object that commands print for a series."""
        patches = [{"name": step.name, "status": step.status, "sha256": step.sha256} for step in self.steps]
        merges = [vars(merged) for merged in self.base.merges]
        return {"commit": self.base.commit, "merges": merges, "tree": self.tree, "patches": patches}


@dataclass
class _PatchedIndex:
    """A git index that patches are applied to, with the tree and the files that it holds."""

    path: Path
    tree: str
    files: set[str]


@dataclass(frozen=True)
class _Attempt:
    """What came of running `git apply` on a copy of the index."""

    fits: bool
    git_messages: str

    @property
    def is_exact(self) -> bool:
        """Whether every hunk fits at the line that it states."""
        return self.fits and "(offset " not in self.git_messages


class SeriesError(PatchError):
    """A patch of a series can't be applied. `patch_name` says which, and `applied` is the series before it."""

    def __init__(
        self, message: str, hint: str, *, id: str, applied: Series, remaining: Sequence[Patch]
    ) -> None:
        """`remaining` has the patch that failed, and then those that were not tried."""
        failed, *not_tried = remaining
        self.applied = applied
        self.patch_name = failed.name
        self._unapplied = [(failed, "conflicts")]
        self._unapplied += [(patch, "not-tried") for patch in not_tried]
        summary = applied.as_json()
        summary["tree"] = None
        for patch, status in self._unapplied:
            summary["patches"].append({"name": patch.name, "status": status, "sha256": patch.sha256})
        super().__init__(message, hint, id=id, data=summary)

    def statuses(self) -> list[tuple[str, str]]:
        """Return the name and the status of each merge, and then of each patch of the whole series."""
        unapplied = [(patch.name, status) for patch, status in self._unapplied]
        return [*self.applied.statuses(), *unapplied]


class PatchConflictError(SeriesError):
    """A well-formed patch does not fit the tree."""


class _Rejection(Exception):
    """Why one patch can't be applied. `reason` completes a sentence that begins with the patch's name."""

    def __init__(self, reason: str, hint: str, *, id: str, is_conflict: bool = False) -> None:
        super().__init__(reason)
        self.reason = reason
        self.hint = hint
        self.id = id
        self.is_conflict = is_conflict


def apply_series(git: GitStore, base: SourceBase, patches: Sequence[Patch]) -> Series:
    """Apply every patch to the base, or raise `SeriesError`. The result of each patch is cached in the store."""
    base_tree = git.tree_of(base.head)
    tree = base_tree
    steps: list[AppliedPatch] = []
    with ExitStack() as stack:
        index: _PatchedIndex | None = None
        for patch in patches:
            memo_key = ("applied", __version__, tree, patch.name, patch.sha256, patch.strip)
            if cached_step := git.read_memo(*memo_key):
                step = AppliedPatch(**cached_step)
            else:
                # A cached step leaves the index behind, and then a new one is made.
                if index is None or index.tree != tree:
                    stack.close()
                    index_path = stack.enter_context(git.temporary_index(tree))
                    index = _PatchedIndex(index_path, tree, set(git.list_files(tree)))
                try:
                    step = _take_step(git, index, patch)
                except _Rejection as rejection:
                    applied = Series(base, base_tree, tuple(steps))
                    raise _series_error(rejection, applied, patches) from rejection
                git.write_memo(vars(step), *memo_key)
            steps.append(step)
            tree = step.tree
    return Series(base, base_tree, tuple(steps))


def _take_step(git: GitStore, index: _PatchedIndex, patch: Patch) -> AppliedPatch:
    """Apply a patch to the index, check that the result makes sense, and return the step."""
    status = _apply_to_index(git, index, patch)
    tree_before = index.tree
    index.tree = git.run_for_text("write-tree", index=index.path)
    if status == "applies" and index.tree == tree_before:
        raise _Rejection("changes nothing", "Remove it from the series.", id="patch-changes-nothing")
    changes = git.changed_paths(tree_before, index.tree)
    if patch.strip is None:
        is_from_git = b"diff --git " in diff.normalize_patch(patch.content)
        folder = conflict_hints.find_stray_folder(changes, index.files, is_from_git=is_from_git)
        if folder:
            raise _Rejection(
                f"adds files only in a new folder, {folder}/, which may stand for the top of the tree",
                f"If it does, put `{patch.name} -p2` in its folder's `series` file. If you mean the folder, put -p1.",
                id="patch-adds-stray-folder",
            )
    index.files.update(changes)
    index.files.difference_update(path for path, letter in changes.items() if letter == "D")
    return AppliedPatch(patch.name, patch.sha256, status, index.tree, changes)


def _series_error(rejection: _Rejection, applied: Series, patches: Sequence[Patch]) -> SeriesError:
    """Return the error for the first of `patches` that is not in `applied`."""
    remaining = patches[len(applied.steps) :]
    failed, *later = remaining
    message = f"{failed.name} {rejection.reason}."
    if rejection.is_conflict:
        hint = conflict_hints.wrong_order_hint(failed, later) or rejection.hint
        return PatchConflictError(message, hint, id=rejection.id, applied=applied, remaining=remaining)
    return SeriesError(message, rejection.hint, id=rejection.id, applied=applied, remaining=remaining)


def _apply_to_index(git: GitStore, index: _PatchedIndex, patch: Patch) -> PatchStatus:
    """Apply a patch to the index unless its change is there already, and return which it was."""
    diffs, paths = _parse_patch(patch, index.files)
    # A file to delete that is missing along with its folder has more likely moved than been deleted.
    deletes_only_moved_files = all(new is None and not _has_folder_of(index.files, old) for old, new in paths)
    trial_index = index.path.with_name("trial")
    refusals = []
    # Saving a patch can't keep the CRLF of a file that it changes, so both line endings are tried.
    for crlf in (False, True):
        parts = [
            diff_paths.render_for_git(diffs[part], paths[part], crlf=crlf)
            for part in _split_into_parts(paths)
        ]
        backward = _try_applying(git, index.path, trial_index, parts[::-1], "--reverse")
        forward = _try_applying(git, index.path, trial_index, parts)
        if backward.fits and not deletes_only_moved_files:
            blobs = _current_blobs(git, index, paths)
            if _is_already_upstream(backward, forward, diffs, blobs):
                return "already-upstream"
        if forward.fits:
            trial_index.replace(index.path)
            return "applies"
        refusals.append(forward.git_messages)

    reason = f"doesn't apply: {conflict_hints.describe_git_failure(refusals[0], diffs, paths)}"
    if strip := conflict_hints.find_better_strip(diffs, paths, index.files):
        hint = f"Its paths have more leading folders. Put `{patch.name} -p{strip}` in its folder's `series` file."
        raise _Rejection(reason, hint, id="patch-needs-strip")
    raise _Rejection(
        "; ".join([reason, *conflict_hints.describe_moved_code(git, index.tree, index.files, diffs, paths)]),
        "No fuzz is used. Pin the commit that it was written for and run `buildtool patch rebase --onto REF`, "
        "or take it out of the series and add it with `buildtool patch import PATCH`.",
        id="patch-conflict",
        is_conflict=True,
    )


def _parse_patch(patch: Patch, files: set[str]) -> tuple[list[diff.FileDiff], list[PathPair]]:
    """Return a patch's diffs and their paths in the tree. A patch that no tree could take is rejected."""
    try:
        diffs = diff.parse_diffs(patch.content)
        paths = diff_paths.locate_in_tree(diffs, files, patch.strip)
    except diff.DiffError as error:
        raise _Rejection(
            f"is not a valid patch: {error}", "Export or download it again.", id="patch-malformed"
        ) from error
    if not diffs:
        raise _not_a_patch(patch.content)
    for file_diff, (old, new) in zip(diffs, paths, strict=True):
        has_submodule_mode = any(header.endswith(" 160000") for header in file_diff.headers)
        if has_submodule_mode:
            raise _Rejection(
                f"changes the submodule {new or old}",
                "Submodules are not built. Take that part out.",
                id="patch-changes-submodule",
            )
    return diffs, paths


def _has_folder_of(files: set[str], path: str | None) -> bool:
    folder = os.path.dirname(path or "")
    return not folder or any(name.startswith(f"{folder}/") for name in files)


def _split_into_parts(paths: list[PathPair]) -> Iterator[slice]:
    """Yield runs of diffs that touch each file once. Given more, git deletes a file before it creates it."""
    start = 0
    touched: set[str] = set()
    for position, pair in enumerate(paths):
        if not touched.isdisjoint(pair):
            yield slice(start, position)
            start = position
            touched = set()
        touched.update(filter(None, pair))
    yield slice(start, None)


def _try_applying(git: GitStore, index: Path, trial_index: Path, parts: list[bytes], *flags: str) -> _Attempt:
    """Apply the parts of a patch to `trial_index`, which is first made a copy of `index`."""
    command = ("apply", "--cached", "--whitespace=nowarn", "--verbose", *flags)
    shutil.copyfile(index, trial_index)
    all_messages = []
    for part in parts:
        try:
            _, messages = git.run(*command, data=part, index=trial_index)
        except GitFailure as failure:
            return _Attempt(fits=False, git_messages=str(failure))
        all_messages.append(messages)
    return _Attempt(fits=True, git_messages="\n".join(all_messages))


def _current_blobs(git: GitStore, index: _PatchedIndex, paths: list[PathPair]) -> list[str]:
    """Return the hash of each file that a patch leaves or deletes, with zeros for one that is missing."""
    names = [str(new or old) for old, new in paths]
    blobs = {}
    for line in git.run_for_fields("--literal-pathspecs", "ls-tree", "-z", index.tree, "--", *names):
        description, _, name = line.partition("\t")
        _, _, blob = description.split()
        blobs[name] = blob
    return [blobs.get(name, "0" * 40) for name in names]


def _is_already_upstream(
    backward: _Attempt, forward: _Attempt, diffs: list[diff.FileDiff], blobs: list[str]
) -> bool:
    """Return whether a patch that fits in reverse is in the tree. Where code repeats, it may only seem so."""
    # The blob hashes that git writes into a diff settle it, if every file has its old one, or its new one.
    stated_hashes = [_BLOB_HASHES.search("\n".join(file_diff.headers)) for file_diff in diffs]
    for side in ("old", "new"):
        if all(
            hashes and blob.startswith(hashes[side])
            for hashes, blob in zip(stated_hashes, blobs, strict=True)
        ):
            return side == "new"

    markers = "".join(hunk.markers for file_diff in diffs for hunk in file_diff.hunks)
    if forward.is_exact:
        # If both directions are exact, the longer match wins.
        return backward.is_exact and markers.count("+") > markers.count("-")
    if backward.is_exact or (not forward.fits and "+" in markers):
        return True
    raise _Rejection(
        "can't be applied safely: the code has moved, and may already hold the change",
        "Go back to the old pin and run `buildtool patch rebase --onto REF`, which can tell. "
        "Or drop the patch, or give it more context.",
        id="patch-ambiguous",
        is_conflict=True,
    )


def _not_a_patch(content: bytes) -> _Rejection:
    """Return the rejection of a file that holds no diff, with a guess at what it is instead."""
    head = diff.normalize_patch(content)[:4096].strip().lower()
    if not head:
        return _Rejection(
            "is empty", "Export it again (`git diff` omits staged changes), or remove it.", id="patch-empty"
        )
    if head.startswith(b"<") and b"html" in head:
        return _Rejection(
            "is an HTML page, not a patch",
            "Download the raw file: add .patch to a PR's address.",
            id="patch-is-html",
        )
    return _Rejection(
        "holds no unified diff", "Export it with `git format-patch` or `diff -u`.", id="patch-has-no-diff"
    )
