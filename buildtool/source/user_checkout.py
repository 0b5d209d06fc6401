"""Reads a user's own checkout as a series: its commits since a base, then its uncommitted work.

Nothing is written to the checkout. Each step is a tree that is copied into the store, not a diff that is
applied again, so the last one is what lies on disk, less the untracked files that the build doesn't read.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from git import GitCommandError, InvalidGitRepositoryError, NoSuchPathError, Repo

from buildtool import events
from buildtool.errors import SourceError, UsageError
from buildtool.source import absent_content, cmake_paths, fetch, fork_points, untracked
from buildtool.source.gitstore import GitFailure, GitStore
from buildtool.source.merge import SourceBase
from buildtool.source.patches import Patch
from buildtool.source.series import AppliedPatch, Series

UNCOMMITTED = "uncommitted work"
MOST_COMMITS = 1000
_MOST_NAMED = 8


@dataclass(frozen=True)
class UserCheckout:
    """A user's checkout as a series, with a step for each commit and one for the uncommitted work."""

    folder: Path
    series: Series
    messages: tuple[Patch, ...]  # of the commits, for the proofs that they declare
    # If the base is not known, HEAD stands in. That is enough for a build, but not for a comparison.
    is_base_known: bool

    def require_known_base(self) -> None:
        """Raise `UsageError` unless it is known which commits are the user's, as a comparison needs."""
        if not self.is_base_known:
            raise UsageError(
                f"Can't tell which commits of {self.folder} are yours: it has neither the recipe's pin "
                "nor a branch of upstream's.",
                "Name the last commit that is not yours with --base, or give --base HEAD to check only uncommitted "
                "work. Or add a remote named upstream, and fetch it.",
                id="checkout-base-unknown",
            )


def read_user_checkout(git: GitStore, folder: Path, base: str | None, pins: Sequence[str]) -> UserCheckout:
    """Read the checkout that holds `folder`, from where it meets `base`, or else the recipe's `pins` or upstream."""
    try:
        with _open_repo(folder) as repo:
            return _read_repo(git, repo, base, pins)
    except (GitCommandError, GitFailure) as error:
        reason = " ".join(str(getattr(error, "stderr", error)).split())
        raise SourceError(
            f"Can't read the checkout {folder}: {reason}",
            "Check it with `git status`.",
            id="user-checkout-unreadable",
        ) from error


def _open_repo(folder: Path) -> Repo:
    try:
        repo = Repo(folder, search_parent_directories=True, expand_vars=False)
    except (InvalidGitRepositoryError, NoSuchPathError) as error:
        raise UsageError(
            f"{folder} is not in a git checkout.", "Name a clone of llama.cpp.", id="not-a-git-checkout"
        ) from error
    if repo.bare or not repo.head.is_valid():
        raise UsageError(
            f"{folder} has no commit checked out.", "Name a clone of llama.cpp.", id="user-checkout-empty"
        )
    repo.git.update_environment(GIT_OPTIONAL_LOCKS="0")
    return repo


def _read_repo(git: GitStore, repo: Repo, base: str | None, pins: Sequence[str]) -> UserCheckout:
    folder = Path(repo.working_dir)
    fork_point = (
        fork_points.named_fork_point(repo, base) if base else fork_points.default_fork_point(repo, pins)
    )
    base_commit = fork_point.commit if fork_point else repo.head.commit.hexsha
    if fork_point:
        events.note(f"The base is {base_commit[:9]}, where HEAD meets {fork_point.meets}.")

    def import_tree(commit: str) -> str:
        tree = git.tree_of(fetch.fetch_commit(git, str(folder), commit))
        return absent_content.fill_from_checkout(git, tree, folder, Path(repo.common_dir))

    trees = [import_tree(base_commit)]
    steps: list[AppliedPatch] = []
    messages: list[Patch] = []

    def add_step(name: str, tree: str) -> None:
        if tree != trees[-1]:
            steps.append(AppliedPatch(name, tree, "applies", tree, git.changed_paths(trees[-1], tree)))
            trees.append(tree)

    for commit in map(repo.commit, _commits_since(repo, base_commit)):
        name = f"{commit.hexsha[:9]} {os.fsdecode(commit.summary)}"
        add_step(name, import_tree(commit.hexsha))
        messages.append(Patch(Path(name.replace("/", "_")), os.fsencode(commit.message)))
    add_step(UNCOMMITTED, _tree_of_files_on_disk(git, repo, trees[-1]))
    if fork_point and not steps:
        events.warn(f"Nothing in {folder} differs from the base {base_commit[:9]}. --base names another.")
    series = Series(SourceBase(base_commit, base_commit), trees[0], tuple(steps))
    return UserCheckout(folder, series, tuple(messages), is_base_known=fork_point is not None)


def _commits_since(repo: Repo, base_commit: str) -> list[str]:
    """Return HEAD's own commits, oldest first. A merge of upstream stands for all the work before it."""
    descendants = set(repo.git.rev_list("--ancestry-path", f"{base_commit}..HEAD").split())
    first_parents = repo.git.rev_list("--first-parent", "--reverse", f"{base_commit}..HEAD").split()
    commits = [commit for commit in first_parents if commit in descendants]
    if len(commits) > MOST_COMMITS:
        raise UsageError(
            f"HEAD is {len(commits):,} commits past the base; the limit is {MOST_COMMITS:,}.",
            "Fetch upstream's remote, or name a later commit with --base.",
            id="too-many-commits",
        )
    return commits


def _tree_of_files_on_disk(git: GitStore, repo: Repo, head: str) -> str:
    """Return the tree of the files on disk. Each is read, since the checkout's index may overlook a change."""
    folder = Path(repo.working_dir)
    tracked = {*git.list_files(head), *_ls_files(repo, "--cached")}
    names = (tracked | _untracked_inputs(repo, tracked)) - _outside_sparse_checkout(repo)
    # A file that gave way to a folder is replaced by that folder's files. An empty submodule stays as it is.
    files = sorted(name for name in names if (folder / name).is_symlink() or not (folder / name).is_dir())
    file_mode = repo.git.config("--type=bool", "--default=true", "core.fileMode")
    update_index = ("update-index", "--add", "--remove", "--replace", "-z", "--stdin")
    listing = os.fsencode("".join(f"{name}\0" for name in files))
    with git.temporary_index(head) as index:
        git.run(
            "-c", f"core.fileMode={file_mode}", *update_index, data=listing, index=index, work_tree=folder
        )
        return git.run_for_text("write-tree", index=index)


def _ls_files(repo: Repo, *flags: str) -> list[str]:
    output = repo.git.ls_files("-z", *flags, stdout_as_string=False)
    return [os.fsdecode(name) for name in output.split(b"\0") if name]


def _outside_sparse_checkout(repo: Repo) -> set[str]:
    """Return the files that git was told not to write to disk. They are unchanged, and not deleted."""
    skipped = (line.removeprefix("S ") for line in _ls_files(repo, "-t") if line.startswith("S "))
    return {name for name in skipped if not os.path.lexists(Path(repo.working_dir, name))}


def _untracked_inputs(repo: Repo, tracked: set[str]) -> set[str]:
    """Return the untracked files that the build reads. Any other may hold a secret, and is left out."""
    folder = Path(repo.working_dir)
    inputs = untracked.find_build_inputs(folder, tracked, untracked.list_untracked(folder, tracked))
    input_folders = {f"{name}/" for name in cmake_paths.folders_of(inputs)}
    left_out = set(_ls_files(repo, "--others", "--exclude-standard")) - inputs - input_folders
    if inputs:
        events.note(f"Untracked, and taken in since the build refers to them: {_list_some(inputs)}.")
    if left_out:
        events.note(
            f"Untracked, and left out since the build doesn't refer to them: {_list_some(left_out)}. "
            "To take one in, run `git add -N` on it."
        )
    return inputs


def _list_some(names: set[str]) -> str:
    """Return the first few names, with any source files first."""
    ordered = sorted(names, key=lambda name: (not name.endswith(cmake_paths.CODE_SUFFIXES), name))
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(ordered[:_MOST_NAMED]) + more
