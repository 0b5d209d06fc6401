"""Fetches the commit that a recipe pins into the git store."""

import re
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from buildtool import events
from buildtool.errors import SourceError, UsageError
from buildtool.privacy.redaction import redact
from buildtool.recipe import recipe_paths
from buildtool.recipe.schema import Mirror, Pin
from buildtool.source import mirrors
from buildtool.source.gitstore import GitFailure, GitStore, remote_environment
from buildtool.system import process

_HEAD_CHECK_INTERVAL_SECONDS = 3600
_HEAD_CHECK_TIMEOUT_SECONDS = 5
_FULL_HASH_LENGTH = 40
_WHOLE_HISTORY = 2**31 - 1  # the depth that git takes to mean no limit
_PULL_REQUEST_NAME = re.compile(r"(?:pr[:/ -]?|#)([0-9]+)|(?:refs/)?pull/([0-9]+)/head", re.IGNORECASE)


def fetch_pin(
    git: GitStore,
    pin: Pin,
    locked_commit: str | None,
    recipe_mirrors: Sequence[Mirror] = (),
    *,
    fresh: bool = False,
) -> str:
    """Return the full hash of the pin's commit, which is fetched if the store lacks it.

    A commit from the recipe or the lock never moves. A branch, tag or PR with no commit is looked up on the
    remote. If the remote can't be reached, its last answer stands in, unless `fresh` is set.
    """
    _warn_of_uncommitted_changes(pin.repo)
    if locked_commit and pin.ref and not pin.commit:
        _warn_if_ref_moved(git, pin, pin.ref, locked_commit)
    commit = locked_commit or pin.commit or _look_up_head(git, pin, fresh)
    return git.find_pinned_commit(commit) or _fetch_from_any_mirror(git, pin, commit, recipe_mirrors)


def fetch_commit(git: GitStore, repo: str, commit: str) -> str:
    """Return the full hash of a repository's commit, which is fetched if the store lacks it."""
    return git.find_pinned_commit(commit) or _fetch_from_any_mirror(
        git, Pin(repo=repo, commit=commit), commit, ()
    )


def pin_for_name(git: GitStore, repo: str, name: str) -> Pin:
    """Return the pin for a name on the command line: a hash, pr:N, or a tag or branch of the remote."""
    try:
        if pull_request := _PULL_REQUEST_NAME.fullmatch(name):
            return Pin(repo=repo, pr=int(pull_request[1] or pull_request[2]))
        if re.fullmatch(r"[0-9a-fA-F]{7,40}", name):
            return Pin(repo=repo, commit=name)
        tag = Pin(repo=repo, tag=name)
    except ValueError as error:
        raise UsageError(
            f"'{name}' is not a valid commit, tag, branch or PR.",
            "Give a hash, a name, or pr:N.",
            id="ref-name-invalid",
        ) from error
    # If the remote can't be reached, looking up the branch will report that.
    with suppress(GitFailure):
        if look_up_remote_ref(git, repo, str(tag.ref)):
            return tag
    return Pin(repo=repo, branch=name)


def look_up_remote_ref(git: GitStore, repo: str, ref: str, timeout: float = 120) -> str | None:
    """Return the commit that a remote's ref is at, or None if it has no such ref."""
    # The first name gives the commit of an annotated tag.
    names = [f"{ref}^{{}}", ref, _gitlab_ref(ref)]
    heads = {}
    for line in git.run_with_remote("ls-remote", "--", repo, *names, timeout=timeout).splitlines():
        commit, _, name = line.partition("\t")
        heads[name] = commit
    return next((heads[name] for name in names if name in heads), None)


def _gitlab_ref(ref: str) -> str:
    """Return the name that GitLab has for the ref of a pull request. Any other ref stays as it is."""
    return re.sub(r"^refs/pull/", "refs/merge-requests/", ref)


def _look_up_head(git: GitStore, pin: Pin, fresh: bool) -> str:
    """Return the commit that the pin's branch, tag or PR is at, and remember it for when the remote is down."""
    assert pin.ref is not None
    repo = redact(pin.repo)
    try:
        head = look_up_remote_ref(git, pin.repo, pin.ref)
    except GitFailure as failure:
        last_head: str | None = git.read_memo("head", repo, pin.ref)
        if last_head and not fresh:
            events.warn(f"{repo} can't be reached; using {last_head[:9]}, where {pin.ref} last stood.")
            return last_head
        raise unreachable_remote_error(repo, pin.ref, failure) from failure
    if head is None:
        raise SourceError(
            f"{repo} has no {pin.ref}.",
            "Check the name or number in the recipe's source.",
            id="remote-ref-not-found",
        )
    git.write_memo(head, "head", repo, pin.ref)
    return head


def unreachable_remote_error(repo: str, wanted: str, failure: GitFailure) -> SourceError:
    """Return the error for a remote that could not be asked for `wanted`, such as a ref."""
    return SourceError(
        f"Can't ask {redact(repo)} for {wanted}: {_failure_reason(failure)}",
        "Check source.repo and your network. Mirrors serve only a commit: pin or lock one to use them.",
        id="git-remote-unreachable",
    )


def _warn_if_ref_moved(git: GitStore, pin: Pin, ref: str, locked_commit: str) -> None:
    """Warn if a locked ref has moved. To keep builds quick, a remote on the network is asked once an hour."""
    memo_key = ("checked", redact(pin.repo), ref, locked_commit)
    checked_at, head = git.read_memo(*memo_key) or (0, locked_commit)
    is_on_network = recipe_paths.is_url(pin.repo) and not pin.repo.startswith("file:")
    if not is_on_network or time.time() - checked_at > _HEAD_CHECK_INTERVAL_SECONDS:
        with suppress(GitFailure):
            head = look_up_remote_ref(git, pin.repo, ref, _HEAD_CHECK_TIMEOUT_SECONDS)
        git.write_memo((time.time(), head), *memo_key)
    if head != locked_commit:
        state = f"has moved to {head[:9]}" if head else "is gone from the remote"
        events.warn(
            f"{ref} {state}; using the locked {locked_commit[:9]}. To update the lock, run `buildtool lock --update`."
        )


def _warn_of_uncommitted_changes(repo: str) -> None:
    if recipe_paths.is_url(repo) or not Path(repo, ".git").exists():
        return
    command = ["git", "--no-optional-locks", "-C", repo, "status", "--porcelain"]
    status = process.run_captured(command, env=remote_environment())
    if status.ok and status.output.strip():
        events.warn(f"{repo} has uncommitted changes. They are not built: commit them, or make a patch.")


def _fetch_from_any_mirror(git: GitStore, pin: Pin, commit: str, recipe_mirrors: Sequence[Mirror]) -> str:
    """Try the pin's repo, the recipe's mirrors and then a built-in one. Return the commit's full hash."""
    origins = [Mirror(repo=pin.repo), *recipe_mirrors]
    if built_in := mirrors.find_built_in_mirror(commit):
        commit, built_in_mirror = built_in
        origins.append(built_in_mirror)
    failures = []
    with git.locked_for_writing():
        # Another run may have fetched it while this one waited for the lock.
        if pinned_commit := git.find_pinned_commit(commit):
            return pinned_commit
        for origin in origins:
            name = redact(origin.repo or f"the source distribution {origin.pypi}")
            try:
                with events.step(f"Fetch {commit[:9]} from {name}"), mirrors.as_repository(origin) as repo:
                    return _fetch_from_repo(git, repo, commit, pin.ref)
            except GitFailure as failure:
                failures.append(f"  {name}: {_failure_reason(failure)}")
    raise SourceError(
        "\n".join([f"Can't get commit {commit}:", *failures]),
        "Check source.repo, the hash and your network, or add a clone that has it to source.mirrors.",
        id="commit-unavailable",
    )


def _fetch_from_repo(git: GitStore, repo: str, commit: str, ref: str | None) -> str:
    """Fetch and pin a commit, whose hash may be short. Return its full hash, or raise `GitFailure`."""
    fetch = ("fetch", "--quiet", "--no-tags", "--no-recurse-submodules")
    if len(commit) < _FULL_HASH_LENGTH and not recipe_paths.is_url(repo):
        commit = _expand_hash_in_clone(repo, commit)
    can_fetch_by_hash = len(commit) == _FULL_HASH_LENGTH
    if can_fetch_by_hash:
        try:
            git.run_with_remote(*fetch, "--depth=1", "--", repo, commit)
        except GitFailure as failure:
            if "unadvertised" not in str(failure):
                raise
            can_fetch_by_hash = False
    if not can_fetch_by_hash:
        # Only a history can tell what a short or unadvertised hash means.
        refspec = _refspec_to_search(git, repo, ref)
        git.run_with_remote(*fetch, "--prune", f"--depth={_WHOLE_HISTORY}", "--", repo, refspec)
    full_hash = git.resolve_commit(commit)
    if not full_hash or not full_hash.startswith(commit):
        raise GitFailure("it has no such commit")
    git.pin_commit(full_hash)
    return full_hash


def _expand_hash_in_clone(clone: str, short_hash: str) -> str:
    """Return the full hash that a local clone has for a short one, or else the short one."""
    command = ["git", "-C", clone, "rev-parse", "--verify", "--quiet", f"{short_hash}^{{commit}}"]
    result = process.run_captured(command, env=remote_environment())
    if result.ok and result.output.startswith(short_hash):
        return result.output.strip()
    return short_hash


def _refspec_to_search(git: GitStore, repo: str, ref: str | None) -> str:
    """Return the refspec whose history should hold a commit: the pin's ref, or else every branch."""
    if not ref:
        return "+refs/heads/*:refs/searched/heads/*"
    gitlab_ref = _gitlab_ref(ref)
    is_on_gitlab = gitlab_ref in git.run_with_remote("ls-remote", "--", repo, gitlab_ref).split()
    return f"+{gitlab_ref if is_on_gitlab else ref}:refs/searched/ref"


def _failure_reason(failure: GitFailure) -> str:
    """Return the one line of git's messages that best says why it failed."""
    if "not our ref" in str(failure):
        return "it has no such commit"
    lines = redact(str(failure)).splitlines() or ["git gave no reason"]
    fatal_lines = (line for line in lines if line.startswith("fatal:"))
    return next(fatal_lines, lines[0]).removeprefix("fatal: ")
