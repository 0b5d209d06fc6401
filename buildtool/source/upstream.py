"""Where a recipe's source can move to. Each `Source` here is exact: it and all its merges have a commit."""

from typing import TypeVar

from buildtool import events
from buildtool.errors import SourceError, UsageError
from buildtool.recipe.schema import SELECTORS, Pin, Source
from buildtool.source import fetch, history, merge, tags
from buildtool.source.gitstore import GitFailure, GitStore
from buildtool.source.merge import Base, MergeError
from buildtool.text import redact

AnyPin = TypeVar("AnyPin", bound=Pin)


def require_repo(source: Source) -> None:
    if source.archive:
        raise UsageError(
            "The recipe's source is an archive, which has no later commits.",
            "Set source.repo, and move to one of its commits with `buildtool patch rebase --onto REF`.",
        )


def exact(source: Source, base: Base) -> Source:
    """Return a recipe's source with the commits that it resolved to."""
    merges = (_with_commit(pin, done.commit) for pin, done in zip(source.merge, base.merges, strict=True))
    return source.model_copy(update={"commit": base.commit, "merge": tuple(merges)})


def at(source: Source, commit: str) -> Source:
    """Return the source on another commit. It still names its branch, if it has one."""
    return _onto(source, Pin(commit=commit, branch=source.branch))


def newest(git: GitStore, source: Source, onto: str | None) -> Source:
    """Return the source on `onto` or else on the newest upstream, with its pull requests as they are now."""
    held = str(source.commit)
    source = source.model_copy(update={"merge": tuple(_refreshed(git, pin) for pin in source.merges)})
    if source.pr:
        source = _refreshed(git, source)
    if onto:
        wanted = fetch.pin_named(git, source.repo, onto)
    else:
        wanted = _newest_pin(git, source)
    commit = fetch.resolve(git, wanted, None, source.mirrors, fresh=True)
    if (
        not (onto or source.branch)
        and commit != held
        and has_history(git, source, str(source.commit), commit)
    ):
        if git.is_ancestor(commit, str(source.commit)):  # the pin is ahead of it
            return source
        if not (source.pr or source.ref == wanted.ref is not None or git.is_ancestor(held, commit)):
            raise UsageError(
                f"The pin {held[:9]} has commits that the newest upstream, {commit[:9]}, lacks.",
                f"Name its branch in source.branch. To leave those commits behind, give --onto {wanted.tag or commit}.",
            )
    if wanted.ref is None:
        return at(source, commit)
    return _onto(source, _with_commit(wanted, commit))


def has_landed(git: GitStore, source: Source, pin: Pin) -> bool:
    """Return whether the source's commit, without any other merge, holds what a pin changes."""
    try:
        alone = merge.stack(git, str(source.commit), source.repo, [(pin, str(pin.commit))])
    except MergeError:
        return False
    return alone.head == source.commit


def repos(source: Source) -> list[str]:
    return [source.repo, *(mirror.repo for mirror in source.mirrors if mirror.repo)]


def has_history(git: GitStore, source: Source, one: str, other: str) -> bool:
    """Fetch the history between two commits, and return whether the repo has it."""
    try:
        with git.writing():
            history.join(git, one, other, repos(source))
    except SourceError as error:
        events.note(error.message)
        return False
    return True


def main_line(git: GitStore, source: Source, old: str, new: str) -> list[str]:
    """Return the commit where `old` meets `new`, and all after it up to `new`; nothing if that can't be told."""
    if not has_history(git, source, old, new):
        return []
    try:
        start = git.text("merge-base", old, new)
    except GitFailure:  # they are unrelated
        return []
    return [start, *git.text("rev-list", "--reverse", "--first-parent", f"{start}..{new}").split()]


def _with_commit(pin: AnyPin, commit: str) -> AnyPin:
    return pin.model_copy(update={"commit": commit})


def _onto(source: Source, wanted: Pin) -> Source:
    """A pull request that was the pin becomes the first merge, so that it is not left behind."""
    merges = source.merge
    if source.pr and source.pr != wanted.pr:
        merges = (Pin(pr=source.pr, commit=source.commit), *merges)
    return source.model_copy(update={name: getattr(wanted, name) for name in SELECTORS} | {"merge": merges})


def _refreshed(git: GitStore, pin: AnyPin) -> AnyPin:
    """Return a pull request or a branch at its newest commit. A branch is often deleted once it has merged."""
    if not (pin.pr or pin.branch):
        return pin
    head = _ask(git, pin.repo, str(pin.ref))
    if head is None:
        events.warn(f"{pin.name} is gone from {redact(pin.repo)}, so it stays at {str(pin.commit)[:9]}.")
        return pin
    return _with_commit(pin, fetch.resolve(git, _with_commit(pin, head), None))


def _newest_pin(git: GitStore, source: Source) -> Pin:
    """Return the source's branch, else the newest tag of its tag's form, else the repo's default branch."""
    if source.branch:
        return Pin(repo=source.repo, branch=source.branch)
    if source.tag:
        return Pin(repo=source.repo, tag=tags.newest_alike(git, source.repo, source.tag, str(source.commit)))
    if head := _ask(git, source.repo, "HEAD"):
        return Pin(repo=source.repo, commit=head)
    raise SourceError(
        f"{redact(source.repo)} has no default branch.", "Name one in source.branch, or give --onto."
    )


def _ask(git: GitStore, repo: str, ref: str) -> str | None:
    try:
        return fetch.remote_head(git, repo, ref)
    except GitFailure as failure:
        raise fetch.unreachable(repo, ref, failure) from failure
