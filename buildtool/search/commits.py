"""Searches a range of upstream's commits: for the first that is bad, or for the newest on which all checks pass."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from buildtool import events
from buildtool.errors import BuildError, InconclusiveError, PatchError, SmokeError
from buildtool.formats.document import Document
from buildtool.search.slowdown import SlowdownMeasurement
from buildtool.server.server_build import ServerBuild
from buildtool.source import git_bisect
from buildtool.source.git_bisect import BisectMark
from buildtool.source.gitstore import GitStore
from buildtool.source.merge import MergeError

# A commit that fails with one of these is skipped, as with `git bisect skip`.
UNTESTABLE_ERRORS = (BuildError, MergeError, PatchError, SmokeError)

BuildCommit = Callable[[str], ServerBuild]
"""Returns the build of a commit, which it compiles if need be."""

MarkBuild = Callable[[ServerBuild], tuple[BisectMark, str]]
"""Returns whether a build is good, bad or to be skipped, and the reason."""

_FailureT = TypeVar("_FailureT")


@dataclass(frozen=True)
class MarkedCommit:
    """A commit that was tested, with its mark and the reason for that mark."""

    commit: str
    mark: BisectMark
    reason: str


class BisectResult(Document):
    """What `bisect` found. `candidates` holds several commits if skipped commits hide the first bad commit."""

    first_bad: str | None
    candidates: tuple[str, ...]
    tested: tuple[MarkedCommit, ...]
    subject: str | None = None
    reason: str | None = None
    slowdown: SlowdownMeasurement | None = None


@dataclass(frozen=True)
class CommitBoundary:
    """The newest commit on which all checks pass, and the commit after it."""

    last_good: str
    first_bad: str


def mark_commit(build_commit: BuildCommit, mark_build: MarkBuild, commit: str) -> MarkedCommit:
    """Build and test a commit, tell the user its mark, and return it. A commit that can't be tested is skipped."""
    try:
        mark, reason = mark_build(build_commit(commit))
    except UNTESTABLE_ERRORS as error:
        mark = "skip"
        reason = error.message
    events.note(f"{commit[:9]}: {mark}; {reason}")
    return MarkedCommit(commit, mark, reason)


def find_first_bad_commit(
    git: GitStore, good_commit: str, bad_end: MarkedCommit, build_commit: BuildCommit, mark_build: MarkBuild
) -> BisectResult:
    """Bisect between a good and a bad commit. Raises `InconclusiveError` if skipped commits hide the answer."""
    marked_commits = {bad_end.commit: bad_end}

    def mark_and_remember(commit: str) -> BisectMark:
        marked_commits[commit] = mark_commit(build_commit, mark_build, commit)
        return marked_commits[commit].mark

    candidates = git_bisect.find_first_bad_commit(git, good_commit, bad_end.commit, mark_and_remember)
    result = BisectResult(first_bad=None, candidates=tuple(candidates), tested=tuple(marked_commits.values()))
    if len(candidates) > 1:
        short_hashes = ", ".join(commit[:9] for commit in candidates)
        raise InconclusiveError(
            f"The first bad commit is one of {short_hashes}; all but one were skipped.",
            "Read those commits: they don't build, or can't be compared. With --slower, try more --rounds.",
            id="first-bad-commit-ambiguous",
            data=result.to_json(),
        )
    (first_bad,) = candidates
    subject = git.run_for_text("log", "-1", "--format=%s", first_bad)
    return result.replace(first_bad=first_bad, subject=subject, reason=marked_commits[first_bad].reason)


def find_newest_good_commit(
    commits: Sequence[str],
    failure: _FailureT,
    has_failure: Callable[[_FailureT, str], bool],
    run_all_checks: Callable[[str], _FailureT | None],
) -> CommitBoundary | None:
    """Search `commits`, oldest first, whose last has `failure`, for the newest on which all checks pass.

    This bisects for the start of the failure with `has_failure`, which is cheap, and then calls `run_all_checks`
    on the commit before that start. If another failure shows there, the search goes on with that failure.
    Return None if the first commit fails too.
    """
    bad_index = len(commits) - 1
    while bad_index > 0 and not has_failure(failure, commits[0]):
        bad_index = bisect.bisect_left(commits, True, lo=1, hi=bad_index, key=partial(has_failure, failure))
        earlier_failure = run_all_checks(commits[bad_index - 1])
        if earlier_failure is None:
            return CommitBoundary(commits[bad_index - 1], commits[bad_index])
        failure = earlier_failure
        bad_index -= 1
    return None
