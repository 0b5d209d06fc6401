"""Merges the pull requests and branches of `source.merge` into the pinned commit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from buildtool import events
from buildtool.errors import SourceError
from buildtool.recipe.schema import Pin
from buildtool.source import deepen, pr_status, worktree
from buildtool.source.gitstore import GitFailure, GitStore


@dataclass(frozen=True)
class MergedPin:
    """An entry of `source.merge`, with the commit that it resolved to and whether that changed anything."""

    name: str
    commit: str
    status: Literal["merged", "already-upstream"]


@dataclass(frozen=True)
class SourceBase:
    """A recipe's source before its patches: the pinned commit with the merges on top."""

    commit: str  # the pin
    head: str  # the pin with its merges
    merges: tuple[MergedPin, ...] = ()


class MergeError(SourceError):
    """An entry of `source.merge` can't be merged. `name` says which."""

    def __init__(self, name: str, message: str, hint: str, *, id: str) -> None:
        super().__init__(message, hint, id=id)
        self.name = name


class _MergeOutcome(NamedTuple):
    head: str  # has the change in it
    remark: str = ""  # for the user, if upstream took the change and altered it


def merge_pins(git: GitStore, commit: str, repo: str, pins: Sequence[tuple[Pin, str]]) -> SourceBase:
    """Merge each pin's commit into `commit` in turn. The same commits give the same head on every machine."""
    head = commit
    merges = []
    repos = [repo]
    for pin, pr_head in pins:
        repos.append(pin.repo)
        memo_key = ("merge and remark", head, pr_head, pin.pr)
        outcome = git.read_memo(*memo_key)
        if outcome is None:
            with git.locked_for_writing():
                deepen.fetch_history_between(git, head, pr_head, repos)
                with events.step(f"Merge {pin.name}"):
                    outcome = _merge_one(git, commit, head, pr_head, pin, repos)
                git.pin_commit(outcome.head)
            git.write_memo(outcome, *memo_key)
        new_head, remark = outcome
        if remark:
            events.warn(f"{pin.name}: {remark}.")
        elif new_head == head:
            events.note(f"{pin.name} is already in the source, so it is not merged again.")
        merges.append(MergedPin(pin.name, pr_head, "already-upstream" if new_head == head else "merged"))
        head = new_head
    return SourceBase(commit, head, tuple(merges))


def _merge_one(
    git: GitStore, upstream: str, base: str, pr_head: str, pin: Pin, repos: Sequence[str]
) -> _MergeOutcome:
    """Bring the change of `pr_head` into `base`, which is the pinned commit `upstream` with the earlier merges."""
    try:
        merge_base = git.run_for_text("merge-base", base, pr_head)
    except GitFailure:
        raise SourceError(
            f"{pin.name} shares no history with {base[:9]}.",
            "Check its repo and number, or apply it as a patch.",
            id="merge-unrelated-history",
        ) from None
    has_new_commits = merge_base != pr_head
    if has_new_commits:
        change = pr_status.describe_pr_outside_history(git, merge_base, base, pr_head, pin.pr)
    elif pr_head != upstream and git.is_ancestor(pr_head, upstream):
        change = pr_status.describe_pr_inside_history(git, upstream, pr_head, repos)
    else:
        # It is the pinned commit itself, or came with an earlier merge.
        return _MergeOutcome(base)

    upstream_took_it = f"upstream took it in {change.landed[:9]}" if change.landed else "upstream took it"
    with worktree.temporary_worktree(git) as repository:
        result = repository.try_merge(base, change.commit)
        if result.conflicts:
            if pr_status.was_reworked(git, repository, change, base):
                return _MergeOutcome(
                    base, f"{upstream_took_it} and has changed its lines since; those changes stay"
                )
            problem = f"it conflicts in {', '.join(result.conflicts)}"
            if not change.landed:
                raise MergeError(
                    pin.name,
                    f"{pin.name} ({pr_head[:9]}) doesn't merge: {problem}.",
                    "Pin a commit nearer to it, change the order of source.merge, or turn it into a patch.",
                    id="merge-conflict",
                )
        elif not result.changed:
            return _MergeOutcome(base)
        elif has_new_commits or pr_status.was_wholly_reverted(git, repository, change, base, pr_head):
            merge_commit = git.make_commit(str(result.tree), [base, pr_head], f"Merge {pr_head}")
            if not change.landed:
                return _MergeOutcome(merge_commit)
            remark = f"{upstream_took_it}, but reverted it or left part out, so it is merged again"
            return _MergeOutcome(merge_commit, remark)
        else:
            problem = f"the source lacks its change to {', '.join(result.changed)}"
    raise MergeError(
        pin.name,
        f"{pin.name} ({pr_head[:9]}): {upstream_took_it}, but reverted or altered it, and {problem}.",
        "Remove it from source.merge to build upstream's version, or make a patch of what you need.",
        id="merge-altered-upstream",
    )
