"""Finds the commit that a user's checkout grew from, which becomes the reference.

A base that is too late hides the user's own commits in the reference. So no branch counts unless it is known
to be upstream's: `origin` may be the user's fork, and a local `master` may hold their work.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from git import GitCommandError, Repo

from buildtool.errors import UsageError

_UPSTREAM_URL = re.compile(r"[/:](ggml-org|ggerganov)/llama\.cpp(\.git)?/?$", re.IGNORECASE)


@dataclass(frozen=True)
class ForkPoint:
    """The last commit that a checkout's HEAD shares with upstream, a pin or another ref."""

    commit: str
    meets: str  # what HEAD meets there, in words for the user


def named_fork_point(repo: Repo, base: str) -> ForkPoint:
    """Return where HEAD meets the branch, tag or commit that --base names."""
    hint = "Give --base a branch, a tag or a commit that HEAD grew from. A shallow clone may need `git fetch --deepen`."
    try:
        commit = repo.git.rev_parse("--verify", "--end-of-options", f"{base}^{{commit}}")
    except GitCommandError as error:
        raise UsageError(f"The checkout has no commit '{base}'.", hint, id="base-not-found") from error
    fork_point = _find_fork_point(repo, commit, base)
    if not fork_point:
        raise UsageError(f"HEAD has no history in common with {base}.", hint, id="base-unrelated")
    return fork_point


def default_fork_point(repo: Repo, pins: Sequence[str]) -> ForkPoint | None:
    """Return where HEAD meets the first of the recipe's `pins` that it can, or else upstream, or else None.

    If HEAD has commits of upstream's that are later than the pin, those are not the user's, and go into the base.
    """
    at_each_pin = (_find_fork_point(repo, pin, "the recipe's pin") for pin in pins)
    at_pin = next(filter(None, at_each_pin), None)
    branch = _upstream_branch(repo)
    at_upstream = _find_fork_point(repo, f"refs/remotes/{branch}", branch) if branch else None
    if at_pin and at_upstream:
        is_upstream_later = repo.is_ancestor(repo.commit(at_pin.commit), repo.commit(at_upstream.commit))
        if is_upstream_later:
            return at_upstream
    return at_pin or at_upstream


def _find_fork_point(repo: Repo, revision: str, name: str) -> ForkPoint | None:
    """Return where HEAD meets a revision, or None if the checkout lacks it or they share no history."""
    try:
        return ForkPoint(repo.git.merge_base(revision, "HEAD"), name)
    except GitCommandError:
        return None


def _upstream_branch(repo: Repo) -> str | None:
    """Return the main branch of a remote that points to llama.cpp, or else of the one named `upstream`."""
    remotes = [remote.name for remote in repo.remotes if _UPSTREAM_URL.search(remote.url)]
    remote_refs = repo.git.for_each_ref("--format=%(refname)", "refs/remotes").split()
    for remote in (*remotes, "upstream"):
        for branch in ("HEAD", "master", "main"):
            if f"refs/remotes/{remote}/{branch}" in remote_refs:
                return f"{remote}/{branch}"
    return None
