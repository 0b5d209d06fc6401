"""Fetches as much history as a question needs, into a store that is otherwise shallow."""

from collections.abc import Sequence

from buildtool import events
from buildtool.errors import SourceError
from buildtool.privacy.redaction import redact
from buildtool.source.gitstore import GitFailure, GitStore

_FIRST_DEPTH = 32


def fetch_history_between(git: GitStore, first: str, second: str, repos: Sequence[str]) -> None:
    """Fetch history until every ancestor of only one of the two commits has its parents in the store.

    A common ancestor found earlier than that need not be the nearest, and a merge from it could give
    another tree than a full clone does. Call this while holding the store for writing.
    """
    depth = _FIRST_DEPTH
    while cut_off_commits := _cut_off_commits_between(git, first, second):
        with events.step(f"Fetch {depth} more commits of history"):
            failures = []
            for commit in sorted(cut_off_commits):
                try:
                    _fetch_ancestors(git, commit, depth, repos)
                except SourceError as error:
                    # The repo may begin at this commit, and the history of another may lead to it.
                    failures.append(error)
            if len(failures) == len(cut_off_commits):
                raise failures[0]
        depth *= 2


def _cut_off_commits_between(git: GitStore, first: str, second: str) -> set[str]:
    """Return the ancestors of only one of the two commits whose own parents have not been fetched."""
    return git.shallow_commits().intersection(git.run_for_text("rev-list", f"{first}...{second}").split())


def fetch_parents(git: GitStore, commit: str, repos: Sequence[str]) -> list[str]:
    """Return a commit's parents, fetching them if need be. Call this while holding the store for writing."""
    if commit in git.shallow_commits():
        commit_header = git.run_for_text("cat-file", "commit", commit).partition("\n\n")[0]
        if "\nparent " in commit_header:
            _fetch_ancestors(git, commit, _FIRST_DEPTH, repos)
    return git.run_for_text("rev-parse", f"{commit}^@").split()


def _fetch_ancestors(git: GitStore, commit: str, depth: int, repos: Sequence[str]) -> None:
    """Fetch the history before a commit from the first repo that has it, or raise `SourceError`."""
    distinct_repos = list(dict.fromkeys(repos))
    reason = "it has no more history"
    for repo in distinct_repos:
        try:
            git.run_with_remote("fetch", "--quiet", "--no-tags", f"--depth={depth}", "--", repo, commit)
        except GitFailure as failure:
            reason = redact(str(failure)).partition("\n")[0]
        if commit not in git.shallow_commits():
            return
    raise SourceError(
        f"Can't get the history before {commit[:9]} from {redact(', '.join(distinct_repos))}: {reason}",
        "Merging and bisecting need a repo with its history; a shallow clone or a package mirror has none.",
        id="git-history-unavailable",
    )
