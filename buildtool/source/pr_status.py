"""Finds out what upstream did with a pull request: merged, squashed, reworked or reverted it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from buildtool.source import deepen
from buildtool.source.gitstore import GitStore
from buildtool.source.worktree import Worktree


@dataclass(frozen=True)
class PullRequestChange:
    """What a pull request changes, in a form that can be merged, and where upstream took it."""

    fork: str  # the commit of upstream that it starts from
    commit: str  # has the PR's tree, and is no ancestor of upstream
    landed: str | None  # the commit in which upstream took it, if that is known
    in_history: bool = False  # whether upstream has its very commits, and not only its number


def describe_pr_outside_history(
    git: GitStore, fork: str, base: str, pr_head: str, pr_number: int | None
) -> PullRequestChange:
    """Describe a PR whose commits upstream lacks. A subject that ends in (#N) marks a squash of it."""
    log = git.run_for_text("log", "--reverse", "--format=%H %s", f"{fork}..{base}").splitlines()
    squash_commits = (line[:40] for line in log if line.endswith(f"(#{pr_number})"))
    return PullRequestChange(fork, pr_head, landed=next(squash_commits, None))


def describe_pr_inside_history(
    git: GitStore, upstream: str, pr_head: str, repos: Sequence[str]
) -> PullRequestChange:
    """Describe a PR whose commits upstream has. After a fast-forward, only its last commit can be identified."""
    descendants = {
        pr_head,
        *git.run_for_text("rev-list", "--ancestry-path", f"{pr_head}..{upstream}").split(),
    }
    main_line = git.run_for_text("rev-list", "--first-parent", upstream).split()
    # The PR landed in the oldest commit of the main line that has it.
    landed = [commit for commit in main_line if commit in descendants][-1]
    parents = deepen.fetch_parents(git, landed, repos)
    fork = parents[0] if parents else pr_head
    if landed != pr_head:
        deepen.fetch_history_between(git, fork, pr_head, repos)
        fork = git.run_for_text("merge-base", fork, pr_head)
    # Git would see nothing to merge in the PR's own commits, so a new commit stands in for them.
    stand_in = git.make_commit(git.tree_of(pr_head), [fork], "A change")
    return PullRequestChange(fork, stand_in, landed, in_history=True)


def was_wholly_reverted(
    git: GitStore, repository: Worktree, change: PullRequestChange, base: str, pr_head: str
) -> bool:
    """Return whether nothing is left in `base` of a PR that came in with a merge commit."""
    revert = git.make_commit(git.tree_of(change.fork), [pr_head], "A revert")
    result = repository.try_merge(base, revert)
    return change.landed != pr_head and not (result.conflicts or result.changed)


def was_reworked(git: GitStore, repository: Worktree, change: PullRequestChange, base: str) -> bool:
    """Return whether a change conflicts with `base` only because upstream took it and then built on it."""
    if repository.try_merge(base, change.commit, "-Xours").changed:
        # Even apart from the conflicts, some of the change is missing.
        return False
    paths = list(git.changed_paths(git.tree_of(change.fork), git.tree_of(change.commit)))
    lines_of_revert = _changed_lines(git, change.commit, change.fork, paths)
    rev_list = ("--literal-pathspecs", "rev-list", "--first-parent", f"{change.fork}..{base}", "--", *paths)
    # Go back to the last commit that plainly holds the change, or plainly lacks it.
    for commit in git.run_for_text(*rev_list).split():
        if change.in_history and commit == change.landed:
            return True
        if lines_of_revert and _changed_lines(git, f"{commit}^", commit, paths) == lines_of_revert:
            return False
        result = repository.try_merge(commit, change.commit)
        if not result.conflicts:
            return not result.changed
    return False


def _changed_lines(git: GitStore, old: str, new: str, paths: list[str]) -> Counter[bytes]:
    """Count the lines that are added or removed between two commits, each with its + or -."""
    output, _ = git.run("--literal-pathspecs", "diff", "-U0", old, new, "--", *paths)
    lines = (line for line in output.split(b"\n") if not line.startswith((b"+++ ", b"--- ")))
    return Counter(line for line in lines if line.startswith((b"+", b"-")))
