"""Fetches the commit that a recipe pins into the git store."""

import re
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from buildtool import events, process
from buildtool.errors import SourceError, UsageError
from buildtool.recipe import paths
from buildtool.recipe.schema import Mirror, Pin
from buildtool.source import mirrors
from buildtool.source.gitstore import GitFailure, GitStore, remote_environment
from buildtool.text import redact

_HEAD_CHECK_INTERVAL = 3600
_HEAD_CHECK_TIMEOUT = 5


def resolve(
    git: GitStore, source: Pin, locked: str | None, others: Sequence[Mirror] = (), *, fresh: bool = False
) -> str:
    """Return the pin's commit, fetched if the store lacks it.

    A commit from the recipe or the lock never moves. A bare name is asked of the remote; unless
    `fresh`, its last answer stands in while the remote can't be reached.
    """
    _warn_of_uncommitted(source.repo)
    if locked and source.ref and not source.commit:
        _warn_if_moved(git, source, source.ref, locked)
    wanted = locked or source.commit or _head(git, source, fresh)
    return git.pinned(wanted) or _fetch(git, source, wanted, others)


def of_hash(git: GitStore, repo: str, commit: str) -> str:
    """Return a commit of a repository, fetched if the store lacks it."""
    return git.pinned(commit) or _fetch(git, Pin(repo=repo, commit=commit), commit, ())


def pin_named(git: GitStore, repo: str, name: str) -> Pin:
    """Return the pin for a name on the command line: a hash, pr:N, or a tag or branch of the remote."""
    try:
        if number := re.fullmatch(
            r"(?:pr[:/ -]?|#)([0-9]+)|(?:refs/)?pull/([0-9]+)/head", name, re.IGNORECASE
        ):
            return Pin(repo=repo, pr=int(number[1] or number[2]))
        if re.fullmatch(r"[0-9a-fA-F]{7,40}", name):
            return Pin(repo=repo, commit=name)
        tag = Pin(repo=repo, tag=name)
    except ValueError as error:
        raise UsageError(
            f"'{name}' is no commit, tag, branch or PR.", "Give a hash, a name, or pr:N."
        ) from error
    with suppress(GitFailure):  # asking for the branch will say what is wrong
        if remote_head(git, repo, str(tag.ref)):
            return tag
    return Pin(repo=repo, branch=name)


def remote_head(git: GitStore, repo: str, ref: str, timeout: float = 120) -> str | None:
    """Return the commit that a remote's ref is at, or None if it has no such ref."""
    names = [f"{ref}^{{}}", ref, _on_gitlab(ref)]
    output = git.remote("ls-remote", "--", repo, *names, timeout=timeout)
    heads = {line.partition("\t")[2]: line.partition("\t")[0] for line in output.splitlines()}
    return next((heads[name] for name in names if name in heads), None)


def _on_gitlab(ref: str) -> str:
    return re.sub(r"^refs/pull/", "refs/merge-requests/", ref)


def _head(git: GitStore, source: Pin, fresh: bool) -> str:
    assert source.ref is not None
    repo = redact(source.repo)
    try:
        head = remote_head(git, source.repo, source.ref)
    except GitFailure as failure:
        last: str | None = git.read_memo("head", repo, source.ref)
        if last and not fresh:
            events.warn(f"{repo} can't be reached; using {last[:9]}, where {source.ref} last stood.")
            return last
        raise unreachable(repo, source.ref, failure) from failure
    if head is None:
        raise SourceError(f"{repo} has no {source.ref}.", "Check the name or number in the recipe's source.")
    git.write_memo(head, "head", repo, source.ref)
    return head


def unreachable(repo: str, wanted: str, failure: GitFailure) -> SourceError:
    return SourceError(
        f"Can't ask {redact(repo)} for {wanted}: {_reason(failure)}",
        "Check source.repo and your network. Mirrors serve only a commit: pin or lock one to use them.",
    )


def _warn_if_moved(git: GitStore, source: Pin, ref: str, locked: str) -> None:
    """Warn if a locked name has moved. To keep builds quick, a distant remote is asked once an hour."""
    key = ("checked", redact(source.repo), ref, locked)
    when, head = git.read_memo(*key) or (0, locked)
    distant = paths.is_url(source.repo) and not source.repo.startswith("file:")
    if not distant or time.time() - when > _HEAD_CHECK_INTERVAL:
        with suppress(GitFailure):
            head = remote_head(git, source.repo, ref, _HEAD_CHECK_TIMEOUT)
        git.write_memo((time.time(), head), *key)
    if head != locked:
        state = f"has moved to {head[:9]}" if head else "is gone from the remote"
        events.warn(f"{ref} {state}; using the locked {locked[:9]}. `buildtool lock --update` follows it.")


def _warn_of_uncommitted(repo: str) -> None:
    if paths.is_url(repo) or not Path(repo, ".git").exists():
        return
    command = ["git", "--no-optional-locks", "-C", repo, "status", "--porcelain"]
    status = process.capture(command, env=remote_environment())
    if status.ok and status.output.strip():
        events.warn(f"{repo} has uncommitted changes. They are not built: commit them, or make a patch.")


def _fetch(git: GitStore, source: Pin, commit: str, others: Sequence[Mirror]) -> str:
    places = [Mirror(repo=source.repo), *others]
    if known := mirrors.known(commit):
        commit = known[0]
        places.append(known[1])
    failures = []
    with git.writing():
        if found := git.pinned(commit):  # another run fetched it while we waited
            return found
        for place in places:
            name = redact(place.repo or f"the source distribution {place.pypi}")
            try:
                with events.step(f"Fetch {commit[:9]} from {name}"), mirrors.as_repository(place) as repo:
                    return _fetch_from(git, repo, commit, source.ref)
            except GitFailure as failure:
                failures.append(f"  {name}: {_reason(failure)}")
    raise SourceError(
        "\n".join([f"Can't get commit {commit}:", *failures]),
        "Check source.repo, the hash and your network, or add a clone that has it to source.mirrors.",
    )


def _fetch_from(git: GitStore, repo: str, commit: str, ref: str | None) -> str:
    fetch = ("fetch", "--quiet", "--no-tags", "--no-recurse-submodules")
    if len(commit) < 40 and not paths.is_url(repo):
        command = ["git", "-C", repo, "rev-parse", "--verify", "--quiet", f"{commit}^{{commit}}"]
        local = process.capture(command, env=remote_environment())
        commit = local.output.strip() if local.ok and local.output.startswith(commit) else commit
    by_hash = len(commit) == 40
    if by_hash:
        try:
            git.remote(*fetch, "--depth=1", "--", repo, commit)
        except GitFailure as failure:
            if "unadvertised" not in str(failure):
                raise
            by_hash = False
    if not by_hash:  # only a history can tell what a short or unadvertised hash means
        wanted = "+refs/heads/*:refs/searched/heads/*"
        if ref:
            listed = git.remote("ls-remote", "--", repo, _on_gitlab(ref)).split()
            wanted = f"+{_on_gitlab(ref) if _on_gitlab(ref) in listed else ref}:refs/searched/ref"
        git.remote(*fetch, "--prune", f"--depth={2**31 - 1}", "--", repo, wanted)
    full = git.commit_of(commit)
    if not full or not full.startswith(commit):
        raise GitFailure("it has no such commit")
    git.pin(full)
    return full


def _reason(failure: GitFailure) -> str:
    if "not our ref" in str(failure):
        return "it has no such commit"
    lines = redact(str(failure)).splitlines() or ["git gave no reason"]
    return next((line for line in lines if line.startswith("fatal:")), lines[0]).removeprefix("fatal: ")
