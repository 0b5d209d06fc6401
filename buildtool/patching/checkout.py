"""Keeps a git checkout of a series, with one commit for each patch.

The checkout belongs to the user, and does not depend on the git store.
"""

import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from buildtool import events
from buildtool.errors import UsageError
from buildtool.source import git_runner, mail
from buildtool.source.gitstore import GitStore
from buildtool.source.merge import SourceBase
from buildtool.source.patches import Patch
from buildtool.source.series import Series
from buildtool.source.worktree import Worktree
from buildtool.state import backups, store
from buildtool.state.versioned import read_versioned_json

BRANCH = "series"
BASE_TAG = "base"
# A commit's last line names its patch file. Unlike a hash, that name survives an amend and a rebase.
PATCH_FILE_TRAILER = re.compile(r"\n*^Patch-File: (.+)$", re.MULTILINE)

_STATE_FORMAT = 1
_REBASE_FOLDERS = ("rebase-merge", "rebase-apply")
_MOST_NAMED = 8

GitJob = Literal["fetch", "checkout", "rebase", "tag"]


class ConflictResolution(BaseModel, frozen=True):
    """The latest conflict that the user resolved. A rebase that was killed starts again from here."""

    original: str  # the commit that conflicted
    resolved: str  # the commit that takes its place on the new base


class Rebase(BaseModel, frozen=True):
    """A move of the series to a new base, which is under way or about to begin."""

    base: SourceBase  # the new base
    pin: dict[str, str | None]  # the keys to set in the recipe's `source`; None removes a key
    resolution: ConflictResolution | None = None


class CheckoutState(BaseModel, frozen=True):
    """What the checkout held when it last agreed with the patch files, and what is under way in it."""

    format: Literal[1] = 1
    base: str
    head: str
    files: tuple[tuple[str, str], ...]  # each patch's name and sha256
    rebase: Rebase | None = None
    temporary: bool = False  # whether the checkout was made only for one rebase
    running: GitJob | None = None  # what git is doing here for buildtool, or was doing when it was killed


def names_and_hashes(patches: Sequence[Patch]) -> tuple[tuple[str, str], ...]:
    """Return the name and the sha256 of each patch, as `CheckoutState.files` records them."""
    return tuple((patch.name, patch.sha256) for patch in patches)


class SeriesCheckout:
    """The folder in which the user edits a series. It need not exist yet."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.git = Worktree(folder)
        self.state_file = self.git.path / "buildtool.json"
        # The checkout has this name while it is being made or removed.
        self._partial_folder = folder.with_name(f".{folder.name}.partial")

    def exists(self) -> bool:
        """Return whether the folder holds a checkout that buildtool made."""
        return self.state_file.exists()

    def open_repo(self) -> git_runner.IsolatedRepo:
        """Return the checkout as a GitPython repository, to be used in a `with` block."""
        return git_runner.IsolatedRepo(self.folder)

    @property
    def state(self) -> CheckoutState:
        """The recorded state, which is read afresh each time. Raises `UsageError` if it can't be read."""
        try:
            return CheckoutState.model_validate(read_versioned_json(self.state_file, _STATE_FORMAT))
        except ValidationError as error:
            raise UsageError(
                f"{self.folder} is not a checkout of `buildtool patch edit`, or is from a newer release.",
                "Run `buildtool patch edit` first, or name the checkout with --dir.",
                id="not-a-series-checkout",
            ) from error

    def update_state(self, **fields: object) -> None:
        """Record new values for some fields of the state."""
        store.write_json(self.state_file, self.state.model_copy(update=fields).model_dump())

    def prepare(self, git: GitStore, series: Series, patches: Sequence[Patch], *, temporary: bool) -> None:
        """Create the checkout. An existing checkout is brought up to date only if all its work is saved."""
        if not self.exists():
            with events.step(f"Check out the series in {self.folder}"):
                self._create(git, series, patches, temporary=temporary)
            return
        self.update_state(temporary=temporary and self.state.temporary)
        if not self.is_saved():
            events.note(f"{self.folder} has work that is not saved, and is left as it is.")
            return
        state = self.state
        if state.base != series.base.head or state.files != names_and_hashes(patches):
            self._check_out_series(git, series, patches)

    def _create(self, git: GitStore, series: Series, patches: Sequence[Patch], *, temporary: bool) -> None:
        """Make the checkout under a hidden name and then rename it, so that it appears whole or not at all."""
        if self.folder.exists() and (not self.folder.is_dir() or any(self.folder.iterdir())):
            raise UsageError(
                f"{self.folder} is in the way, and is left as it is.",
                "Name another folder with --dir.",
                id="checkout-folder-in-use",
            )
        partial = SeriesCheckout(self._partial_folder)
        try:
            Worktree.create(partial.folder)
            base = series.base.head
            empty_state = CheckoutState(base=base, head=base, files=(), temporary=temporary)
            store.write_json(partial.state_file, empty_state.model_dump())
            partial._check_out_series(git, series, patches)
            partial.folder.rename(self.folder)
        finally:
            shutil.rmtree(partial.folder, ignore_errors=True)

    def _check_out_series(self, git: GitStore, series: Series, patches: Sequence[Patch]) -> None:
        """Make a commit for each patch, and check out the last."""
        head = series.base.head
        for step, patch in zip(series.steps, patches, strict=True):
            description = mail.describe_patch(git, patch)
            description = replace(description, message=f"{description.message}\n\nPatch-File: {patch.name}")
            head = mail.make_described_commit(git, step.tree, head, description)
        with self.running_job("fetch"):
            self.git.copy_from(git, head, depth=len(patches) + 1)
        self._keep_unsaved_commits()
        self.update_state(
            base=series.base.head, head=head, files=names_and_hashes(patches), running="checkout"
        )
        self._check_out_saved_commit()

    def is_rebasing(self) -> bool:
        """Return whether git has stopped in the middle of a rebase."""
        return any((self.git.path / name).exists() for name in _REBASE_FOLDERS)

    def uncommitted_files(self, *flags: str) -> list[str]:
        """Return the changed and the untracked files, as `git status` lists them with `flags`."""
        lines = self.git.run_for_fields("status", "--porcelain", "-z", "--no-renames", *flags)
        # Each line has two letters and a space before the path.
        return [line[3:] for line in lines]

    def is_at_saved_commit(self) -> bool:
        """Return whether HEAD is the last commit of the saved series, and git is not in a rebase."""
        return not self.is_rebasing() and self.git.resolve_commit("HEAD") == self.state.head

    def is_saved(self) -> bool:
        """Return whether the checkout holds exactly the saved series, with no rebase under way."""
        return self.is_at_saved_commit() and not self.uncommitted_files() and not self.state.rebase

    def tag_base(self, commit: str) -> None:
        """Point the tag `base` at a commit."""
        with self.open_repo() as repo:
            repo.create_tag(BASE_TAG, commit, force=True)

    @contextmanager
    def running_job(self, job: GitJob) -> Iterator[None]:
        """Record a job, so that `recover` cleans up after it unless the block runs to its end."""
        self.update_state(running=job)
        yield
        self.update_state(running=None)

    def recover(self) -> None:
        """Clean up after a run that was killed. Call this while no other run can use the checkout."""
        shutil.rmtree(self._partial_folder, ignore_errors=True)
        if not self.exists() or not self.state.running:
            return
        for stale_lock in (*self.git.path.glob("*.lock"), *self.git.path.glob("refs/**/*.lock")):
            stale_lock.unlink()
        if self.state.running == "checkout" or self.is_rebasing():
            events.note(f"A run was stopped while it changed {self.folder}; going back to the saved series.")
            self.rewind()
        self.update_state(running=None)

    def rewind(self) -> None:
        """Go back to the saved series. The user's commits stay on a branch, and changed files in a backup."""
        self._keep_unsaved_commits()
        self._check_out_saved_commit()

    def _check_out_saved_commit(self) -> None:
        """Check out the saved series by force, after backing up every file that this overwrites."""
        state = self.state
        blocking_files = self.files_in_the_way_of(state.head)
        if state.rebase and state.running:
            # Git was killed before it listed the files that it wrote in its index.
            blocking_files += self.files_in_the_way_of(state.rebase.base.head)
        changed_files = [self.folder / name for name in self.uncommitted_files("--untracked-files=no")]
        backups.back_up({*changed_files, *blocking_files})
        with self.running_job("checkout"):
            for path in blocking_files:
                path.unlink(missing_ok=True)
            for name in _REBASE_FOLDERS:
                shutil.rmtree(self.git.path / name, ignore_errors=True)
            (self.git.path / "REBASE_HEAD").unlink(missing_ok=True)
            self.git.run(
                "checkout", "--quiet", "--force", "--ignore-other-worktrees", "-B", BRANCH, state.head
            )
            self.tag_base(state.base)

    def files_in_the_way_of(self, commit: str) -> list[Path]:
        """Return the untracked and ignored files that checking out `commit` would overwrite."""
        not_in_index = self.git.run_for_fields(
            "diff-index", "--cached", "-z", "--name-only", "--diff-filter=D", commit
        )
        blocking_paths: set[Path] = set()
        for name in not_in_index:
            # A folder may stand where the commit has a file, and a file where it has a folder.
            blocking_paths.update((self.folder / name).rglob("*"))
            blocking_paths.update(self.folder / part for part in (Path(name), *Path(name).parents))
        return sorted(path for path in blocking_paths if self._is_own_file(path))

    def _is_own_file(self, path: Path) -> bool:
        """Return whether a path is a file of the checkout, and is not reached by a link to another folder."""
        if not path.is_file():
            return False
        return path.parent.resolve() == self.folder.resolve() / path.parent.relative_to(self.folder)

    def keep_on_branch(self, commit: str) -> None:
        """Put a commit on a branch of its own, and tell the user its name."""
        with self.open_repo() as repo:
            branch = repo.create_head(f"kept-{commit[:9]}", commit)
        events.note(f"Your commits are kept on the branch {branch} in {self.folder}.")

    def _keep_unsaved_commits(self) -> None:
        """Put on a new branch those of the user's commits that checking out the saved series would lose."""
        for ref in ("HEAD", f"refs/heads/{BRANCH}"):
            tip = self.git.resolve_commit(ref)
            if not tip:
                continue
            safe_commits = self._users_commits(self.state.head, f"--exclude={BRANCH}", "--branches")
            if self._users_commits(tip) - safe_commits:
                self.keep_on_branch(tip)

    def _users_commits(self, *revisions: str) -> set[str]:
        """Return the commits that `git log` lists for `revisions`, without buildtool's own and the bases."""
        commits = set()
        for line in self.git.run_for_text("log", "--format=%H %ce", *revisions, "--").splitlines():
            commit, _, committer_email = line.partition(" ")
            if committer_email != git_runner.COMMITTER_EMAIL:
                commits.add(commit)
        return commits - self.git.shallow_commits()

    def _describe_other_work(self) -> list[str]:
        """Return the words for each thing that the checkout holds besides the saved series."""
        with self.open_repo() as repo:
            own_refs = (f"refs/heads/{BRANCH}", f"refs/tags/{BASE_TAG}")
            other_work = [str(ref.path) for ref in repo.references if ref.path not in own_refs]
        other_work += [f"the worktree {path.name}" for path in self.git.path.glob("worktrees/*")]
        if self._users_commits("--reflog") - self._users_commits("--all"):
            other_work.append("commits in the reflog")
        return other_work + self.uncommitted_files("--ignored", "--untracked-files=normal")

    def remove_if_temporary(self) -> None:
        """Remove a checkout that was made for one rebase, unless the user has put anything in it."""
        if not self.state.temporary:
            return
        other_work = self._describe_other_work()
        if other_work:
            self.update_state(temporary=False)
            events.note(f"{self.folder} stays, since it holds {', '.join(other_work[:_MOST_NAMED])}.")
        else:
            self.folder.rename(self._partial_folder)
            shutil.rmtree(self._partial_folder)
