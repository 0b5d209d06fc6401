"""Makes ordinary git repositories beside the store, for what git does only with a HEAD: merge, rebase, bisect."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from buildtool.source import gitstore
from buildtool.source.gitstore import Git, GitFailure, GitStore
from buildtool.state import store


@dataclass(frozen=True)
class MergeResult:
    """What came of a merge that was tried and not committed."""

    tree: str | None  # None if there are conflicts
    conflicts: list[str]
    changed: list[str]  # the files that it changed without a conflict


class Worktree(Git):
    """A git repository that has its files checked out in `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = folder / ".git"
        self.work_tree = folder

    @classmethod
    def create(cls, folder: Path) -> "Worktree":
        """Create an empty repository in a folder, and return it."""
        gitstore.create_bare_repository(folder / ".git")
        (folder / ".git/config").write_text("[core]\n\trepositoryformatversion = 0\n\tautocrlf = false\n")
        return cls(folder)

    def conflicting_files(self) -> list[str]:
        """Return the files that have unresolved conflicts."""
        return self.run_for_fields("diff", "-z", "--name-only", "--diff-filter=U")

    def try_merge(self, base: str, commit: str, *flags: str) -> MergeResult:
        """Check out `base` by force, and merge `commit` without committing."""
        self.run("checkout", "--quiet", "--force", "--detach", base)
        try:
            self.run("merge", "--quiet", "--no-commit", "--no-ff", *flags, commit)
        except GitFailure:
            if not self.conflicting_files():
                raise
        conflicts = self.conflicting_files()
        changed = self.run_for_fields(
            "diff", "--cached", "-z", "--name-only", "--no-renames", "--diff-filter=ADMT", base
        )
        return MergeResult(None if conflicts else self.run_for_text("write-tree"), conflicts, changed)

    def copy_from(self, other: Git, commit: str, depth: int = 1) -> None:
        """Copy the last `depth` commits up to `commit`, so that this repository depends on no other."""
        try:
            self.run_with_remote(
                "fetch", "--quiet", "--no-tags", f"--depth={depth}", "--", str(other.path), commit
            )
        except GitFailure as failure:
            other.raise_if_damaged(str(failure))
            raise


@contextmanager
def temporary_worktree(git: GitStore) -> Iterator[Worktree]:
    """Yield a temporary repository whose objects are the store's own."""
    with store.scratch_folder("worktree") as folder:
        worktree = Worktree.create(folder)
        shutil.rmtree(worktree.path / "objects")
        os.symlink(git.path / "objects", worktree.path / "objects")
        if git.shallow_commits():
            shutil.copyfile(git.path / "shallow", worktree.path / "shallow")
        yield worktree
