"""Resolves a recipe's source and its lock to the commit that the patches go on."""

import shlex
from collections.abc import Sequence

from buildtool import events
from buildtool.errors import SourceError, UsageError
from buildtool.recipe import lock
from buildtool.recipe.load import RecipeFile
from buildtool.recipe.lock import Lock, LockedPatch, LockedSource
from buildtool.recipe.schema import Pin
from buildtool.source import absent, archive, fetch, merge
from buildtool.source.gitstore import GitStore
from buildtool.source.merge import Base
from buildtool.source.patches import Patch

_RELOCK = "Run `buildtool lock` if the change is meant."


def resolve(git: GitStore, file: RecipeFile, saved_lock: Lock | None, *, fresh: bool = False) -> Base:
    """Fetch and merge the recipe's pins. One that is written as in `saved_lock` stays at its locked commit."""
    source, name = file.recipe.source, lock.path_of(file).name

    def commit_of(pin: Pin) -> str:
        locked = _locked_commit(file, saved_lock, pin)
        for path in file.extended:  # an inherited pin is locked by its own recipe, until this one locks it
            if not locked and not fresh:
                parent = RecipeFile(path, file.recipe)
                locked = _locked_commit(parent, lock.read(parent), pin)
        if locked and not locked.startswith(pin.commit or ""):
            raise SourceError(
                f"{name} holds another commit than the recipe names.", "Run `buildtool lock --update`."
            )
        return fetch.resolve(git, pin, locked, source.mirrors, fresh=fresh)

    if source.archive:
        commit = archive.commit_of(git, source.archive, str(source.sha256), source.subdir)
    else:
        commit = commit_of(source)
    merges = [(pin, commit_of(pin)) for pin in source.merges]
    base = merge.stack(git, commit, source.repo, merges)
    _note_absent_files(git, base)
    now = as_lock(git, file, base, ())
    if (
        saved_lock
        and (saved_lock.source, saved_lock.merge) == (now.source, now.merge)
        and saved_lock.tree not in (None, now.tree)
    ):
        raise SourceError(
            f"The merges give tree {now.tree} here, and {name} holds {saved_lock.tree}.",
            "Use the version of git that wrote the lock, or run `buildtool lock --update`.",
        )
    return base


def pinned_commits(git: GitStore, file: RecipeFile) -> list[str]:
    """Return the recipe's pin with its merges, and then without. A source that can't be reached gives none."""
    source = file.recipe.source
    if source.commit and not source.merge:
        return [source.commit]
    try:
        base = resolve(git, file, lock.read(file))
    except SourceError as error:
        events.warn(f"The recipe's pin is not known. {error.message}")
        return []
    return [base.head, base.commit]


def _note_absent_files(git: GitStore, base: Base) -> None:
    absent_files = absent.find_absent(git, git.tree_of(base.head))
    if names := ", ".join(map(absent_files.describe, absent_files.paths[:8])):
        events.note(f"Not fetched: {names}. A build that uses any of them is refused.")


def _locked_commit(file: RecipeFile, saved_lock: Lock | None, pin: Pin) -> str | None:
    entries = (saved_lock.source, *saved_lock.merge) if saved_lock else ()
    return next((entry.commit for entry in entries if entry.asked == lock.asked(file, pin)), None)


def as_lock(git: GitStore, file: RecipeFile, base: Base, patches: Sequence[Patch]) -> Lock:
    merges = zip(file.recipe.source.merges, base.merges, strict=True)
    return Lock(
        source=LockedSource(asked=lock.asked(file), commit=base.commit),
        merge=tuple(LockedSource(asked=lock.asked(file, pin), commit=done.commit) for pin, done in merges),
        tree=git.tree_of(base.head) if base.merges else None,
        patches=_hashes(patches),
    )


def _hashes(patches: Sequence[Patch]) -> tuple[LockedPatch, ...]:
    return tuple(LockedPatch(name=patch.name, sha256=patch.sha256) for patch in patches)


def note_earlier_edition(file: RecipeFile) -> None:
    """Say so if a lock keeps the recipe on the shipped pin or patches of an earlier release."""
    if file.restored_sets:
        events.note(
            f"A lock keeps {file.name} on the pin and patches that an earlier buildtool shipped. "
            f"To take the current ones, run `buildtool lock --update {shlex.quote(str(file.path))}`."
        )


def check_drift(file: RecipeFile, saved_lock: Lock | None, patches: Sequence[Patch], *, strict: bool) -> None:
    """Warn, or if `strict` fail, when the recipe or its patches have changed since the lock was written."""
    name = lock.path_of(file).name
    if saved_lock is None:
        if strict:
            raise UsageError(f"--locked was given, and there is no {name}.", "Run `buildtool lock` first.")
        return
    drift = [] if saved_lock.source.asked == lock.asked(file) else ["the source"]
    if [entry.asked for entry in saved_lock.merge] != [
        lock.asked(file, pin) for pin in file.recipe.source.merges
    ]:
        drift.append("the merges")
    if saved_lock.patches != (now := _hashes(patches)):
        drift += sorted({patch.name for patch in set(saved_lock.patches) ^ set(now)}) or [
            "the patches' order"
        ]
    if drift and strict:
        raise SourceError(f"Changed since {name} was written: {', '.join(drift)}.", _RELOCK)
    if drift:
        events.warn(f"Changed since {name} was written: {', '.join(drift)}. {_RELOCK}")
