"""Runs `git bisect` with a function that marks each commit."""

import re
from collections.abc import Callable, Sequence
from typing import Literal

from buildtool.errors import UsageError
from buildtool.source import deepen, worktree
from buildtool.source.gitstore import GitFailure, GitStore

BisectMark = Literal["good", "bad", "skip"]

_FIRST_BAD = re.compile(r"^(\w{40}) is the first\b", re.MULTILINE)
_POSSIBLY_FIRST_BAD = re.compile(r"^# possible first.*\[(\w{40})\]", re.MULTILINE)


def fetch_bisect_range(git: GitStore, good: str, bad: str, repos: Sequence[str]) -> None:
    """Fetch the history between two commits. Raise `UsageError` unless `good` is an ancestor of `bad`."""
    with git.locked_for_writing():
        deepen.fetch_history_between(git, good, bad, repos)
    if good == bad or not git.is_ancestor(good, bad):
        raise UsageError(
            f"The good commit {good[:9]} is not an ancestor of the bad one, {bad[:9]}.",
            "Give the older commit as --good and the newer as --bad.",
            id="good-commit-not-ancestor",
        )


def find_first_bad_commit(
    git: GitStore, good: str, bad: str, judge: Callable[[str], BisectMark]
) -> list[str]:
    """Return the first bad commit; or, where skipped ones are in the way, every commit that it could be."""
    with worktree.temporary_worktree(git) as repository:
        repository.run("update-ref", "--no-deref", "HEAD", bad)
        output = repository.run_for_text("bisect", "start", "--no-checkout", bad, good)
        while not (conclusion := _FIRST_BAD.search(output)):
            commit = repository.run_for_text("rev-parse", "BISECT_HEAD")
            mark = judge(commit)
            try:
                output = repository.run_for_text("bisect", mark, commit)
            except GitFailure:
                # Git also fails when only skipped commits are left, and its log then lists them.
                suspects = _POSSIBLY_FIRST_BAD.findall(repository.run_for_text("bisect", "log"))
                if not suspects:
                    raise
                return suspects
        return [conclusion[1]]
