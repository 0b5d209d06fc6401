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


class ConflictError(PatchError):
    """A well-formed patch does not fit the tree."""


def apply(git: GitStore, source: Base, patches: Sequence[Patch]) -> Series:
    """Apply every patch, or raise `PatchError` with each one's status."""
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
                except PatchError as error:
                    _add_context(error, Series(source, base, tuple(steps)), patches)
                    raise
                git.write_memo(vars(step), *key)
            steps.append(step)
            tree = step.tree
    return Series(source, base, tuple(steps))


def _take_step(git: GitStore, index: _Index, patch: Patch) -> Step:
    status = _apply_one(git, index, patch)
    before, index.tree = index.tree, git.text("write-tree", index=index.path)
    if status == "applies" and index.tree == before:
        raise PatchError("changes nothing", "Remove it from the series.")
    changes = git.changes(before, index.tree)
    is_from_git = b"diff --git " in diff.normalize(patch.content)
    if patch.strip is None and (top := misfit.stray_folder(changes, index.files, is_from_git=is_from_git)):
        raise PatchError(
            f"adds files only in a new folder, {top}/, which may stand for the top of the tree",
            f"If it does, put `{patch.name} -p2` in its folder's `series` file. If the folder is meant, put -p1.",
        )
    index.files.update(changes)
    index.files.difference_update(path for path, how in changes.items() if how == "D")
    return Step(patch.name, patch.sha256, status, index.tree, changes)


def _add_context(error: PatchError, done: Series, patches: Sequence[Patch]) -> None:
    """Put the patch's name before the reason that it failed, and add each patch's status."""
    failed, *later = patches[len(done.steps) :]
    error.message = f"{failed.name} {error.message}."
    if isinstance(error, ConflictError):
        error.hint = misfit.wrong_order(failed, later) or error.hint
    error.data = done.summary() | {"tree": None}
    error.data["patches"].append({"name": failed.name, "status": "conflicts", "sha256": failed.sha256})
    error.data["patches"] += [{"name": p.name, "status": "not-tried", "sha256": p.sha256} for p in later]


def _apply_one(git: GitStore, index: _Index, patch: Patch) -> Status:
    try:
        diffs = diff.parse(patch.content)
        paths = diff.locate(diffs, index.files, patch.strip)
    except diff.DiffError as error:
        raise PatchError(f"is not a valid patch: {error}", "Export or download it again.") from error
    if not diffs:
        raise _not_a_patch(patch.content)
    for file, (old, new) in zip(diffs, paths, strict=True):
        if any(line.endswith(" 160000") for line in file.headers):
            raise PatchError(
                f"changes the submodule {new or old}", "Submodules are not built. Take that part out."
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
        raise PatchError(reason, hint)
    raise ConflictError(
        "; ".join([reason, *misfit.moves(git, index.tree, index.files, diffs, paths)]),
        "No fuzz is used. Pin the commit that it was written for and run `buildtool patch rebase --onto`, "
        "or take it out of the series and add it with `buildtool patch import`.",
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
    raise ConflictError(
        "doesn't apply for certain: the code has moved, and the change may be in it already",
        "`buildtool patch rebase --onto` from the old pin settles that. Or drop the patch, or give it more context.",
    )


def _not_a_patch(content: bytes) -> PatchError:
    head = diff.normalize(content)[:4096].strip().lower()
    if not head:
        return PatchError("is empty", "Export it again (`git diff` omits staged changes), or remove it.")
    if head.startswith(b"<") and b"html" in head:
        return PatchError(
            "is an HTML page, not a patch", "Download the raw file: add .patch to a PR's address."
        )
    return PatchError("holds no unified diff", "Export it with `git format-patch` or `diff -u`.")
