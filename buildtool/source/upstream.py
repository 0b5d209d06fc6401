"""Finds the commits that a recipe's source can move to.

Each `Source` that these functions return is exact: it and all its merges name a commit.
"""

from typing import TypeVar

from buildtool import events
from buildtool.errors import SourceError, UsageError
from buildtool.privacy.redaction import redact
from buildtool.recipe.schema import PIN_SELECTORS, Pin, Source
from buildtool.source import deepen, fetch, merge, tags
from buildtool.source.gitstore import GitFailure, GitStore
from buildtool.source.merge import MergeError, SourceBase

AnyPin = TypeVar("AnyPin", bound=Pin)


def require_repo(source: Source) -> None:
    """Raise `UsageError` if the source is an archive, and so has no later commits to move to."""
    if source.archive:
        raise UsageError(
            "The recipe's source is an archive, which has no later commits.",
            "Set source.repo, and move to one of its commits with `buildtool patch rebase --onto REF`.",
            id="source-has-no-repo",
        )


def with_resolved_commits(source: Source, base: SourceBase) -> Source:
    """Return a recipe's source with the commits that it resolved to."""
    merges = (_with_commit(pin, merged.commit) for pin, merged in zip(source.merge, base.merges, strict=True))
    return source.model_copy(update={"commit": base.commit, "merge": tuple(merges)})


def source_at_commit(source: Source, commit: str) -> Source:
    """Return the source on another commit. It still names its branch, if it has one."""
    return _with_pin(source, Pin(commit=commit, branch=source.branch))


def newest_source(git: GitStore, source: Source, onto: str | None) -> Source:
    """Return the source on `onto` or else on the newest upstream, with its pull requests as they are now."""
    recipe_commit = str(source.commit)
    source = source.model_copy(update={"merge": tuple(_at_newest_commit(git, pin) for pin in source.merges)})
    if source.pr:
        source = _at_newest_commit(git, source)
    if onto:
        new_pin = fetch.pin_for_name(git, source.repo, onto)
    else:
        new_pin = _newest_pin(git, source)
    new_commit = fetch.fetch_pin(git, new_pin, None, source.mirrors, fresh=True)

    # Where the user named nothing to follow, the move must not lose commits that the pin has.
    is_chosen_by_user = bool(onto or source.branch)
    must_check_history = not is_chosen_by_user and new_commit != recipe_commit
    if must_check_history and try_fetch_history(git, source, str(source.commit), new_commit):
        is_pin_ahead = git.is_ancestor(new_commit, str(source.commit))
        if is_pin_ahead:
            return source
        keeps_its_ref = new_pin.ref is not None and source.ref == new_pin.ref
        if not (source.pr or keeps_its_ref or git.is_ancestor(recipe_commit, new_commit)):
            raise UsageError(
                f"The pin {recipe_commit[:9]} has commits that the newest upstream, {new_commit[:9]}, lacks.",
                "Set source.branch to the branch that the pinned commit is on. "
                f"To leave those commits behind, give --onto {new_pin.tag or new_commit}.",
                id="pin-not-on-upstream",
            )
    if new_pin.ref is None:
        return source_at_commit(source, new_commit)
    return _with_pin(source, _with_commit(new_pin, new_commit))


def has_landed(git: GitStore, source: Source, pin: Pin) -> bool:
    """Return whether the source's commit, without any other merge, holds what a pin changes."""
    try:
        base = merge.merge_pins(git, str(source.commit), source.repo, [(pin, str(pin.commit))])
    except MergeError:
        return False
    return base.head == source.commit


def list_repos(source: Source) -> list[str]:
    """Return the URL or path of the source's repo, and those of its git mirrors."""
    return [source.repo, *(mirror.repo for mirror in source.mirrors if mirror.repo)]


def try_fetch_history(git: GitStore, source: Source, first: str, second: str) -> bool:
    """Fetch the history between two commits, and return whether the repo has it."""
    try:
        with git.locked_for_writing():
            deepen.fetch_history_between(git, first, second, list_repos(source))
    except SourceError as error:
        events.note(error.message)
        return False
    return True


def main_line_commits(git: GitStore, source: Source, old: str, new: str) -> list[str]:
    """Return the merge base of `old` and `new`, and each first-parent commit after it up to `new`.

    The list is empty if the repo lacks that history, or the two commits are unrelated.
    """
    if not try_fetch_history(git, source, old, new):
        return []
    try:
        start = git.run_for_text("merge-base", old, new)
    except GitFailure:  # they are unrelated
        return []
    return [start, *git.run_for_text("rev-list", "--reverse", "--first-parent", f"{start}..{new}").split()]


def _with_commit(pin: AnyPin, commit: str) -> AnyPin:
    return pin.model_copy(update={"commit": commit})


def _with_pin(source: Source, new_pin: Pin) -> Source:
    """Return the source on a new pin. A PR that was the pin becomes the first merge, so that it is not lost."""
    merges = source.merge
    if source.pr and source.pr != new_pin.pr:
        merges = (Pin(pr=source.pr, commit=source.commit), *merges)
    selectors = {name: getattr(new_pin, name) for name in PIN_SELECTORS}
    return source.model_copy(update=selectors | {"merge": merges})


def _at_newest_commit(git: GitStore, pin: AnyPin) -> AnyPin:
    """Return a pull request or a branch at its newest commit. A branch is often deleted once it has merged."""
    if not (pin.pr or pin.branch):
        return pin
    head = _look_up_head(git, pin.repo, str(pin.ref))
    if head is None:
        events.warn(f"{pin.name} is gone from {redact(pin.repo)}, so it stays at {str(pin.commit)[:9]}.")
        return pin
    return _with_commit(pin, fetch.fetch_pin(git, _with_commit(pin, head), None))


def _newest_pin(git: GitStore, source: Source) -> Pin:
    """Return the source's branch, else the newest tag of its tag's form, else the repo's default branch."""
    if source.branch:
        return Pin(repo=source.repo, branch=source.branch)
    if source.tag:
        return Pin(
            repo=source.repo, tag=tags.newest_similar_tag(git, source.repo, source.tag, str(source.commit))
        )
    if head := _look_up_head(git, source.repo, "HEAD"):
        return Pin(repo=source.repo, commit=head)
    raise SourceError(
        f"{redact(source.repo)} has no default branch.",
        "Name one in source.branch, or give --onto.",
        id="no-default-branch",
    )


def _look_up_head(git: GitStore, repo: str, ref: str) -> str | None:
    """Return the commit of a remote's ref, or None if it has none. An unreachable remote raises `SourceError`."""
    try:
        return fetch.look_up_remote_ref(git, repo, ref)
    except GitFailure as failure:
        raise fetch.unreachable_remote_error(repo, ref, failure) from failure
