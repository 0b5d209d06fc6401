"""Turns a checkout's commits into patches, and finds the file that each patch came from."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from git import Commit

from buildtool.errors import PatchError, UsageError
from buildtool.patching.checkout import PATCH_FILE_TRAILER, SeriesCheckout
from buildtool.source import diff, mail, series
from buildtool.source.gitstore import GitStore
from buildtool.source.merge import SourceBase
from buildtool.source.patches import Patch


@dataclass(frozen=True)
class ExportedPatch:
    """One patch of the series that is to be saved."""

    content: bytes
    origin: Path | None  # the file that it came from, or None for a new patch
    changed: bool = False  # whether that file holds something else
    subject: str = ""  # a new file is named after it
    strip: int | None = None  # as in `Patch`


@dataclass(frozen=True)
class _PatchIdentity:
    """What a commit and its patch file are recognised by."""

    file_name: str | None  # a commit that was made in the checkout has none
    description: mail.PatchDescription
    content: bytes


# A commit is matched with a file that has the same key. The keys go from the surest to the weakest.
_MATCHING_KEYS: tuple[Callable[[_PatchIdentity], Hashable], ...] = (
    lambda patch: (patch.file_name, _changes_without_context(patch.content)),
    lambda patch: patch.file_name,
    lambda patch: (patch.description.subject, _changes_without_context(patch.content)),
    lambda patch: patch.description.subject,
)


def export_commits(
    git: GitStore, checkout: SeriesCheckout, base: str, patches: Sequence[Patch]
) -> list[ExportedPatch]:
    """Return the checkout's commits after `base` as patches.

    A commit that its file among `patches` still describes keeps the file's bytes. Any other commit is left out
    if it changes nothing.
    """
    git.run_with_remote("fetch", "--quiet", "--no-tags", "--", str(checkout.git.path), "HEAD")
    with checkout.open_repo() as repo:
        commits = _commits_after(base, repo.head.commit, checkout)
        commit_identities = [_identify_commit(git, commit) for commit in commits]
        parents_and_trees = [(commit.parents[0].hexsha, commit.tree.hexsha) for commit in commits]
    file_identities = [
        _PatchIdentity(patch.name, mail.describe_patch(git, patch), patch.content) for patch in patches
    ]
    file_positions = _match_commits_to_files(commit_identities, file_identities)

    exported = []
    for position, commit_identity in enumerate(commit_identities):
        parent, tree = parents_and_trees[position]
        subject = commit_identity.description.subject
        origin = None
        if position in file_positions:
            patch = patches[file_positions[position]]
            file_identity = file_identities[file_positions[position]]
            origin = patch.path
            is_unchanged = commit_identity.content == file_identity.content
            if not is_unchanged and _do_descriptions_agree(
                file_identity.description, commit_identity.description
            ):
                is_unchanged = _gives_tree(git, patch, parent, tree)
            if is_unchanged:
                exported.append(
                    ExportedPatch(patch.content, origin, changed=False, subject=subject, strip=patch.strip)
                )
                continue
        if tree != git.tree_of(parent):
            exported.append(ExportedPatch(commit_identity.content, origin, changed=True, subject=subject))
    return exported


def _commits_after(base: str, head: Commit, checkout: SeriesCheckout) -> list[Commit]:
    """Return the commits after `base`, oldest first.

    This follows parents. Git's ranges go by date, and the series' commits are dated before their base.
    """
    cut_off_commits = checkout.git.shallow_commits()
    commits = []
    commit = head
    while commit.hexsha != base:
        if len(commit.parents) != 1 or commit.hexsha in cut_off_commits:
            raise UsageError(
                f"The history in {checkout.folder} is not a straight line on the tag `base`.",
                "Run `git rebase base` there. To move the pin, use `buildtool patch rebase --onto REF`.",
                id="checkout-history-not-linear",
            )
        commits.append(commit)
        commit = commit.parents[0]
    return commits[::-1]


def _identify_commit(git: GitStore, commit: Commit) -> _PatchIdentity:
    """Write a commit as a patch, and take the name of its file out of its message."""
    description = mail.describe_commit(commit)
    trailer = PATCH_FILE_TRAILER.search(description.message)
    file_name = trailer[1] if trailer else None
    description = replace(description, message=PATCH_FILE_TRAILER.sub("", description.message).strip())
    content = mail.format_patch(git, commit.tree.hexsha, commit.parents[0].hexsha, description)
    return _PatchIdentity(file_name, description, content)


def _match_commits_to_files(
    commits: Sequence[_PatchIdentity], files: Sequence[_PatchIdentity]
) -> dict[int, int]:
    """Return the position of each commit that came from a file, with the position of that file."""
    file_positions: dict[int, int] = {}
    for key_of in _MATCHING_KEYS:
        matched_files = set(file_positions.values())
        unmatched_files_by_key = defaultdict[Hashable, deque[int]](deque)
        for position, file in enumerate(files):
            if position not in matched_files:
                unmatched_files_by_key[key_of(file)].append(position)
        for position, commit in enumerate(commits):
            if position in file_positions:
                continue
            files_with_same_key = unmatched_files_by_key[key_of(commit)]
            if files_with_same_key:
                file_positions[position] = files_with_same_key.popleft()
    return file_positions


def _changes_without_context(content: bytes) -> Hashable:
    """Return a patch's file names and changed lines, which stay the same when its context moves."""
    try:
        file_diffs = diff.parse_diffs(content)
    except diff.DiffError:
        return None
    file_names = []
    changed_lines = []
    for file_diff in file_diffs:
        file_names.append(Path(str(file_diff.new or file_diff.old)).name)
        for hunk in file_diff.hunks:
            changed_lines += [line for line in hunk.lines if line[0] in "+-"]
    return tuple(file_names), tuple(changed_lines)


def _do_descriptions_agree(file: mail.PatchDescription, commit: mail.PatchDescription) -> bool:
    """Return whether the message and, if the file names one, the author are the same. Dates may differ."""
    stated_keys = [key for key in ("GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL") if key in file.author]
    has_same_author = all(file.author[key] == commit.author[key] for key in stated_keys)
    return has_same_author and file.message.split() == commit.message.split()


def _gives_tree(git: GitStore, patch: Patch, parent: str, tree: str) -> bool:
    """Return whether a patch applies to the commit `parent`, and gives `tree`."""
    try:
        return series.apply_series(git, SourceBase(parent, parent), [patch]).tree == tree
    except PatchError:
        return False
