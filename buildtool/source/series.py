"""Applying patches in order to a tree of the git store, with no fuzz and no checkout."""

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
from buildtool.source import diff, misfit
from buildtool.source.gitstore import GitFailure, GitStore
from buildtool.source.merge import Base
from buildtool.source.patches import Patch

Status = Literal["applies", "already-upstream", "conflicts", "not-tried"]


@dataclass(frozen=True)
class Step:
    name: str
    sha256: str
    status: Status
    tree: str  # after this patch
    changes: dict[str, str]  # path: A, D, M or T


@dataclass(frozen=True)
class Series:
    base: Base
    base_tree: str
    steps: tuple[Step, ...] = ()

    @property
    def tree(self) -> str:
        return self.steps[-1].tree if self.steps else self.base_tree

    def prefix(self, length: int) -> "Series":
        return Series(self.base, self.base_tree, self.steps[:length])

    def statuses(self) -> list[tuple[str, str]]:
        """Return the name and the status of each merge, and then of each patch."""
        merges = [(merge.name, merge.status) for merge in self.base.merges]
        patches = [(step.name, step.status) for step in self.steps]
        return [*merges, *patches]

    def summary(self) -> dict[str, Any]:
        patches = [{"name": s.name, "status": s.status, "sha256": s.sha256} for s in self.steps]
        merges = [vars(merged) for merged in self.base.merges]
        return {"commit": self.base.commit, "merges": merges, "tree": self.tree, "patches": patches}


@dataclass
class _Index:
    """A git index that patches are applied to, with the tree and the files that it holds."""

    path: Path
    tree: str
    files: set[str]


@dataclass(frozen=True)
class _Attempt:
    fits: bool
    said: str  # by git

    @property
    def exact(self) -> bool:
        """Whether every hunk fits at the line that it states."""
        return self.fits and "(offset " not in self.said


class SeriesError(PatchError):
    """A patch of a series can't be applied. `patch_name` says which, and `applied` is the series before it."""

    def __init__(
        self, message: str, hint: str, *, id: str, applied: Series, remaining: Sequence[Patch]
    ) -> None:
        """`remaining` has the patch that failed, and then those that were not tried."""
        failed, *not_tried = remaining
        self.applied = applied
        self.patch_name = failed.name
        self._unapplied = [(failed, "conflicts"), *((patch, "not-tried") for patch in not_tried)]
        summary = applied.summary() | {"tree": None}
        for patch, status in self._unapplied:
            summary["patches"].append({"name": patch.name, "status": status, "sha256": patch.sha256})
        super().__init__(message, hint, id=id, data=summary)

    def statuses(self) -> list[tuple[str, str]]:
        """Return the name and the status of each merge, and then of each patch of the whole series."""
        unapplied = [(patch.name, status) for patch, status in self._unapplied]
        return [*self.applied.statuses(), *unapplied]


class ConflictError(SeriesError):
    """A well-formed patch does not fit the tree."""


class _Rejection(Exception):
    """Why one patch can't be applied. `reason` completes a sentence that begins with the patch's name."""

    def __init__(self, reason: str, hint: str, *, id: str, is_conflict: bool = False) -> None:
        super().__init__(reason)
        self.reason = reason
        self.hint = hint
        self.id = id
        self.is_conflict = is_conflict


def apply(git: GitStore, source: Base, patches: Sequence[Patch]) -> Series:
    """Apply every patch, or raise `SeriesError` with each one's status."""
    base = tree = git.tree_of(source.head)
    steps: list[Step] = []
    with ExitStack() as stack:
        index: _Index | None = None
        for patch in patches:
            key = ("applied", __version__, tree, patch.name, patch.sha256, patch.strip)
            if known := git.read_memo(*key):
                step = Step(**known)
            else:
                if index is None or index.tree != tree:
                    stack.close()
                    index = _Index(stack.enter_context(git.index_of(tree)), tree, set(git.files(tree)))
                try:
                    step = _take_step(git, index, patch)
                except _Rejection as rejection:
                    raise _series_error(rejection, Series(source, base, tuple(steps)), patches) from rejection
                git.write_memo(vars(step), *key)
            steps.append(step)
            tree = step.tree
    return Series(source, base, tuple(steps))


def _take_step(git: GitStore, index: _Index, patch: Patch) -> Step:
    status = _apply_one(git, index, patch)
    before, index.tree = index.tree, git.text("write-tree", index=index.path)
    if status == "applies" and index.tree == before:
        raise _Rejection("changes nothing", "Remove it from the series.", id="patch-changes-nothing")
    changes = git.changes(before, index.tree)
    is_from_git = b"diff --git " in diff.normalize(patch.content)
    if patch.strip is None and (top := misfit.stray_folder(changes, index.files, is_from_git=is_from_git)):
        raise _Rejection(
            f"adds files only in a new folder, {top}/, which may stand for the top of the tree",
            f"If it does, put `{patch.name} -p2` in its folder's `series` file. If the folder is meant, put -p1.",
            id="patch-adds-stray-folder",
        )
    index.files.update(changes)
    index.files.difference_update(path for path, how in changes.items() if how == "D")
    return Step(patch.name, patch.sha256, status, index.tree, changes)


def _series_error(rejection: _Rejection, applied: Series, patches: Sequence[Patch]) -> SeriesError:
    """Return the error for the first of `patches` that is not in `applied`."""
    remaining = patches[len(applied.steps) :]
    failed, *later = remaining
    message = f"{failed.name} {rejection.reason}."
    if rejection.is_conflict:
        hint = misfit.wrong_order(failed, later) or rejection.hint
        return ConflictError(message, hint, id=rejection.id, applied=applied, remaining=remaining)
    return SeriesError(message, rejection.hint, id=rejection.id, applied=applied, remaining=remaining)


def _apply_one(git: GitStore, index: _Index, patch: Patch) -> Status:
    try:
        diffs = diff.parse(patch.content)
        paths = diff.locate(diffs, index.files, patch.strip)
    except diff.DiffError as error:
        raise _Rejection(
            f"is not a valid patch: {error}", "Export or download it again.", id="patch-malformed"
        ) from error
    if not diffs:
        raise _not_a_patch(patch.content)
    for file, (old, new) in zip(diffs, paths, strict=True):
        if any(line.endswith(" 160000") for line in file.headers):
            raise _Rejection(
                f"changes the submodule {new or old}",
                "Submodules are not built. Take that part out.",
                id="patch-changes-submodule",
            )
    # A file to delete that is missing along with its folder has more likely moved than been deleted.
    moved = all(new is None and not _has_folder(index.files, old) for old, new in paths)
    trial, refusals = index.path.with_name("trial"), []
    for crlf in (False, True):  # saving a patch can't keep the CRLF of a file that it changes
        parts = [diff.render(diffs[part], paths[part], crlf=crlf) for part in _rounds(paths)]
        backward = _try(git, index.path, trial, parts[::-1], "--reverse")
        forward = _try(git, index.path, trial, parts)
        if backward.fits and not moved and _is_upstream(backward, forward, diffs, _blobs(git, index, paths)):
            return "already-upstream"
        if forward.fits:
            trial.replace(index.path)
            return "applies"
        refusals.append(forward.said)
    reason = f"doesn't apply: {misfit.describe(refusals[0], diffs, paths)}"
    if strip := misfit.better_strip(diffs, paths, index.files):
        hint = f"Its paths have more leading folders. Put `{patch.name} -p{strip}` in its folder's `series` file."
        raise _Rejection(reason, hint, id="patch-needs-strip")
    raise _Rejection(
        "; ".join([reason, *misfit.moves(git, index.tree, index.files, diffs, paths)]),
        "No fuzz is used. Pin the commit that it was written for and run `buildtool patch rebase --onto`, "
        "or take it out of the series and add it with `buildtool patch import`.",
        id="patch-conflict",
        is_conflict=True,
    )


def _has_folder(files: set[str], path: str | None) -> bool:
    folder = os.path.dirname(path or "")
    return not folder or any(name.startswith(f"{folder}/") for name in files)


def _rounds(paths: list[diff.Paths]) -> Iterator[slice]:
    """Yield runs of diffs that touch each file once. Given more, git deletes a file before it creates it."""
    start, seen = 0, set[str]()
    for at, pair in enumerate(paths):
        if not seen.isdisjoint(pair):
            yield slice(start, at)
            start, seen = at, set()
        seen.update(filter(None, pair))
    yield slice(start, None)


def _try(git: GitStore, index: Path, trial: Path, parts: list[bytes], *flags: str) -> _Attempt:
    """Apply a patch to `trial`, a new copy of `index`."""
    command = ("apply", "--cached", "--whitespace=nowarn", "--verbose", *flags)
    shutil.copyfile(index, trial)
    try:
        return _Attempt(True, "\n".join(git.run(*command, data=part, index=trial)[1] for part in parts))
    except GitFailure as failure:
        return _Attempt(False, str(failure))


def _blobs(git: GitStore, index: _Index, paths: list[diff.Paths]) -> list[str]:
    """Return the hash of each file that a patch leaves or deletes, with zeros for one that is missing."""
    names = [str(new or old) for old, new in paths]
    lines = git.names("--literal-pathspecs", "ls-tree", "-z", index.tree, "--", *names)
    blobs = {line.partition("\t")[2]: line.split()[2] for line in lines}
    return [blobs.get(name, "0" * 40) for name in names]


def _is_upstream(backward: _Attempt, forward: _Attempt, diffs: list[diff.FileDiff], blobs: list[str]) -> bool:
    """Return whether a patch that fits in reverse is in the tree. Where code repeats, it may only seem so."""
    stated = [re.search(r"index (?P<old>\w+)\.\.(?P<new>\w+)", "\n".join(file.headers)) for file in diffs]
    for side in ("old", "new"):
        if all(line and blob.startswith(line[side]) for line, blob in zip(stated, blobs, strict=True)):
            return side == "new"
    markers = [line[0] for file in diffs for hunk in file.hunks for line in hunk.lines]
    if forward.exact:  # if both are exact, the longer match wins
        return backward.exact and markers.count("+") > markers.count("-")
    if backward.exact or (not forward.fits and "+" in markers):
        return True
    raise _Rejection(
        "doesn't apply for certain: the code has moved, and the change may be in it already",
        "`buildtool patch rebase --onto` from the old pin settles that. Or drop the patch, or give it more context.",
        id="patch-ambiguous",
        is_conflict=True,
    )


def _not_a_patch(content: bytes) -> _Rejection:
    head = diff.normalize(content)[:4096].strip().lower()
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
