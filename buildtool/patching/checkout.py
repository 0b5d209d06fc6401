"""A git checkout of a series, with one commit for each patch. It belongs to the user, and stands alone."""

import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from buildtool import backups, events, store
from buildtool.errors import UsageError
from buildtool.source import isolated, mail
from buildtool.source.gitstore import GitStore
from buildtool.source.merge import Base
from buildtool.source.patches import Patch
from buildtool.source.series import Series
from buildtool.source.worktree import Worktree

BRANCH = "series"
BASE_TAG = "base"
_REBASE_FOLDERS = ("rebase-merge", "rebase-apply")
# A commit's last line names its file. Unlike a hash, that survives an amend and a rebase.
PATCH_FILE = re.compile(r"\n*^Patch-File: (.+)$", re.MULTILINE)

Job = Literal["fetch", "checkout", "rebase", "tag"]


class Resolution(BaseModel, frozen=True):
    """The latest conflict that the user resolved. A rebase that was killed starts again from here."""

    original: str  # the commit that conflicted
    resolved: str


class Rebase(BaseModel, frozen=True):
    base: Base  # the new one
    pin: dict[str, str | None]  # the keys to set in the recipe's `source`; None removes one
    resolution: Resolution | None = None


class State(BaseModel, frozen=True):
    """What the checkout held when it last agreed with the patch files, and what is under way in it."""

    format: Literal[1] = 1
    base: str
    head: str
    files: tuple[tuple[str, str], ...]  # each patch's name and sha256
    rebase: Rebase | None = None
    temporary: bool = False  # made for one rebase
    running: Job | None = None  # what git is doing here for us, or was doing when it was killed


def hashes(patches: Sequence[Patch]) -> tuple[tuple[str, str], ...]:
    return tuple((patch.name, patch.sha256) for patch in patches)


class Checkout:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.git = Worktree(folder)
        self.state_file = self.git.path / "buildtool.json"
        self._hidden = folder.with_name(f".{folder.name}.partial")  # while it is made or removed

    def exists(self) -> bool:
        return self.state_file.exists()

    def open(self) -> isolated.Repo:
        return isolated.Repo(self.folder)

    @property
    def state(self) -> State:
        try:
            return State.model_validate(store.read_json(self.state_file))
        except ValidationError as error:
            raise UsageError(
                f"{self.folder} is not a checkout of `buildtool patch edit`, or is from a newer release.",
                "Run `buildtool patch edit` first, or name the checkout with --dir.",
            ) from error

    def update(self, **fields: object) -> None:
        store.write_json(self.state_file, self.state.model_copy(update=fields).model_dump())

    def prepare(self, git: GitStore, source: Series, patches: Sequence[Patch], *, temporary: bool) -> None:
        """Make the checkout. One that exists follows the recipe only if all its work is saved."""
        if not self.exists():
            with events.step(f"Check out the series in {self.folder}"):
                self._create(git, source, patches, temporary=temporary)
            return
        self.update(temporary=temporary and self.state.temporary)
        if not self.is_saved():
            events.note(f"{self.folder} has work that is not saved, and is left as it is.")
        elif (self.state.base, self.state.files) != (source.base.head, hashes(patches)):
            self._fill(git, source, patches)

    def _create(self, git: GitStore, source: Series, patches: Sequence[Patch], *, temporary: bool) -> None:
        if self.folder.exists() and (not self.folder.is_dir() or any(self.folder.iterdir())):
            raise UsageError(
                f"{self.folder} is in the way, and is left as it is.", "Name another folder with --dir."
            )
        partial = Checkout(self._hidden)
        try:
            Worktree.create(partial.folder)
            empty = State(base=source.base.head, head=source.base.head, files=(), temporary=temporary)
            store.write_json(partial.state_file, empty.model_dump())
            partial._fill(git, source, patches)
            partial.folder.rename(self.folder)
        finally:
            shutil.rmtree(partial.folder, ignore_errors=True)

    def _fill(self, git: GitStore, source: Series, patches: Sequence[Patch]) -> None:
        """Check out the series, with a commit for each patch."""
        head = source.base.head
        for step, patch in zip(source.steps, patches, strict=True):
            description = mail.read(git, patch)
            description = replace(description, message=f"{description.message}\n\nPatch-File: {patch.name}")
            head = mail.commit(git, step.tree, head, description)
        with self.running("fetch"):
            self.git.copy_from(git, head, depth=len(patches) + 1)
        self._keep_unsaved_commits()
        self.update(base=source.base.head, head=head, files=hashes(patches), running="checkout")
        self._check_out_saved()

    def rebasing(self) -> bool:
        """Return whether git has stopped in the middle of a rebase."""
        return any((self.git.path / name).exists() for name in _REBASE_FOLDERS)

    def uncommitted(self, *flags: str) -> list[str]:
        """Return the changed and the untracked files, as `git status` lists them with `flags`."""
        return [line[3:] for line in self.git.names("status", "--porcelain", "-z", "--no-renames", *flags)]

    def at_saved_commit(self) -> bool:
        return not self.rebasing() and self.git.commit_of("HEAD") == self.state.head

    def is_saved(self) -> bool:
        return self.at_saved_commit() and not self.uncommitted() and not self.state.rebase

    def tag_base(self, commit: str) -> None:
        with self.open() as repo:
            repo.create_tag(BASE_TAG, commit, force=True)

    @contextmanager
    def running(self, job: Job) -> Iterator[None]:
        """Record a job, so that `recover` cleans up after it unless the block runs to its end."""
        self.update(running=job)
        yield
        self.update(running=None)

    def recover(self) -> None:
        """Clean up after a run that was killed. Call this while no other run can use the checkout."""
        shutil.rmtree(self._hidden, ignore_errors=True)
        if not self.exists() or not self.state.running:
            return
        for stale in (*self.git.path.glob("*.lock"), *self.git.path.glob("refs/**/*.lock")):
            stale.unlink()
        if self.state.running == "checkout" or self.rebasing():
            events.note(f"A run was stopped while it changed {self.folder}; going back to the saved series.")
            self.rewind()
        self.update(running=None)

    def rewind(self) -> None:
        """Go back to the saved series. The user's commits stay on a branch, and changed files in a backup."""
        self._keep_unsaved_commits()
        self._check_out_saved()

    def _check_out_saved(self) -> None:
        state = self.state
        strays = self.in_the_way_of(state.head)
        if state.rebase and state.running:  # git was killed before it listed the files that it wrote
            strays += self.in_the_way_of(state.rebase.base.head)
        changed = [self.folder / name for name in self.uncommitted("--untracked-files=no")]
        backups.back_up({*changed, *strays})
        with self.running("checkout"):
            for path in strays:
                path.unlink(missing_ok=True)
            for name in _REBASE_FOLDERS:
                shutil.rmtree(self.git.path / name, ignore_errors=True)
            (self.git.path / "REBASE_HEAD").unlink(missing_ok=True)
            self.git.run(
                "checkout", "--quiet", "--force", "--ignore-other-worktrees", "-B", BRANCH, state.head
            )
            self.tag_base(state.base)

    def in_the_way_of(self, commit: str) -> list[Path]:
        """Return the untracked and ignored files that checking out `commit` would overwrite."""
        missing = self.git.names("diff-index", "--cached", "-z", "--name-only", "--diff-filter=D", commit)
        blocking: set[Path] = set()
        for name in missing:
            # A folder may stand where the commit has a file, and a file where it has a folder.
            blocking.update((self.folder / name).rglob("*"))
            blocking.update(self.folder / part for part in (Path(name), *Path(name).parents))
        return sorted(path for path in blocking if self._is_own_file(path))

    def _is_own_file(self, path: Path) -> bool:
        """Return whether this is a file of the checkout, and not one that a link to another folder leads to."""
        if not path.is_file():
            return False
        return path.parent.resolve() == self.folder.resolve() / path.parent.relative_to(self.folder)

    def keep(self, commit: str) -> None:
        """Put a commit on a branch of its own."""
        with self.open() as repo:
            branch = repo.create_head(f"kept-{commit[:9]}", commit)
        events.note(f"Your commits are kept on the branch {branch} in {self.folder}.")

    def _keep_unsaved_commits(self) -> None:
        for name in ("HEAD", f"refs/heads/{BRANCH}"):
            if tip := self.git.commit_of(name):
                safe = self._users_commits(self.state.head, f"--exclude={BRANCH}", "--branches")
                if self._users_commits(tip) - safe:
                    self.keep(tip)

    def _users_commits(self, *tips: str) -> set[str]:
        """Return the commits, up to `tips`, that are neither ours nor a base."""
        commits = [
            line.partition(" ") for line in self.git.text("log", "--format=%H %ce", *tips, "--").splitlines()
        ]
        return {commit for commit, _, email in commits if email != isolated.EMAIL} - self.git.shallow()

    def other_work(self) -> list[str]:
        """Name all that the checkout holds besides the saved series."""
        with self.open() as repo:
            ours = (f"refs/heads/{BRANCH}", f"refs/tags/{BASE_TAG}")
            work = [str(ref.path) for ref in repo.references if ref.path not in ours]
        work += [f"the worktree {path.name}" for path in self.git.path.glob("worktrees/*")]
        if self._users_commits("--reflog") - self._users_commits("--all"):
            work.append("commits in the reflog")
        return work + self.uncommitted("--ignored", "--untracked-files=normal")

    def remove_if_temporary(self) -> None:
        """Remove a checkout that was made for one rebase, unless the user has put anything in it."""
        if not self.state.temporary:
            return
        if work := self.other_work():
            self.update(temporary=False)
            events.note(f"{self.folder} stays, since it holds {', '.join(work[:8])}.")
        else:
            shutil.rmtree(self.folder.rename(self._hidden))
