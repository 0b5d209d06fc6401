"""Resolves a recipe's source and its lock to the commit that the patches go on."""

import shlex
from collections.abc import Sequence

from buildtool import events
from buildtool.errors import SourceError, UsageError
from buildtool.recipe import lockfile
from buildtool.recipe.loading import RecipeFile
from buildtool.recipe.lockfile import LockedPatch, LockedSource, RecipeLock
from buildtool.recipe.schema import Pin
from buildtool.source import absent_content, fetch, merge, source_archive
from buildtool.source.gitstore import GitStore
from buildtool.source.merge import SourceBase
from buildtool.source.patches import Patch

_RELOCK_HINT = "If you meant to change this, run `buildtool lock`."


def resolve_base(
    git: GitStore, file: RecipeFile, saved_lock: RecipeLock | None, *, fresh: bool = False
) -> SourceBase:
    """Fetch and merge the recipe's pins. A pin that is written as in `saved_lock` stays at its locked commit.

    With `fresh`, the locks of extended recipes and a remote's earlier answers are not used.
    """
    source = file.recipe.source
    lock_name = lockfile.lock_path_of(file).name

    def fetch_locked_pin(pin: Pin) -> str:
        locked_commit = _locked_commit(file, saved_lock, pin)
        # An inherited pin is locked by its own recipe, until this one locks it.
        for path in file.extended:
            if not locked_commit and not fresh:
                parent = RecipeFile(path, file.recipe)
                locked_commit = _locked_commit(parent, lockfile.read_lock(parent), pin)
        if locked_commit and not locked_commit.startswith(pin.commit or ""):
            raise SourceError(
                f"{lock_name} holds another commit than the recipe names.",
                "Run `buildtool lock --update`.",
                id="lock-commit-mismatch",
            )
        return fetch.fetch_pin(git, pin, locked_commit, source.mirrors, fresh=fresh)

    if source.archive:
        commit = source_archive.import_as_commit(git, source.archive, str(source.sha256), source.subdir)
    else:
        commit = fetch_locked_pin(source)
    merges = [(pin, fetch_locked_pin(pin)) for pin in source.merges]
    base = merge.merge_pins(git, commit, source.repo, merges)
    _note_absent_files(git, base)

    current_lock = make_lock(git, file, base, ())
    if saved_lock:
        has_same_commits = saved_lock.source == current_lock.source and saved_lock.merge == current_lock.merge
        if has_same_commits and saved_lock.tree not in (None, current_lock.tree):
            raise SourceError(
                f"The merges give tree {current_lock.tree} here, and {lock_name} holds {saved_lock.tree}.",
                "Use the version of git that wrote the lock, or run `buildtool lock --update`.",
                id="lock-tree-mismatch",
            )
    return base


def pinned_commits(git: GitStore, file: RecipeFile) -> list[str]:
    """Return the recipe's pin with its merges, and then without. A source that can't be reached gives none."""
    source = file.recipe.source
    if source.commit and not source.merge:
        return [source.commit]
    try:
        base = resolve_base(git, file, lockfile.read_lock(file))
    except SourceError as error:
        events.warn(f"The recipe's pinned commit can't be looked up. {error.message}")
        return []
    return [base.head, base.commit]


def _note_absent_files(git: GitStore, base: SourceBase) -> None:
    absent_files = absent_content.find_absent_files(git, git.tree_of(base.head))
    names = ", ".join(map(absent_files.describe_path, absent_files.paths[:8]))
    if names:
        events.note(f"Not fetched: {names}. A build that uses any of them is refused.")


def _locked_commit(file: RecipeFile, saved_lock: RecipeLock | None, pin: Pin) -> str | None:
    """Return the commit that a lock holds for a pin, or None unless it has the pin as the recipe writes it."""
    entries = (saved_lock.source, *saved_lock.merge) if saved_lock else ()
    return next((entry.commit for entry in entries if entry.asked == lockfile.record_pin(file, pin)), None)


def make_lock(git: GitStore, file: RecipeFile, base: SourceBase, patches: Sequence[Patch]) -> RecipeLock:
    """Return the lock that records this base and these patches for a recipe."""
    locked_source = LockedSource(asked=lockfile.record_pin(file), commit=base.commit)
    locked_merges = tuple(
        LockedSource(asked=lockfile.record_pin(file, pin), commit=merged.commit)
        for pin, merged in zip(file.recipe.source.merges, base.merges, strict=True)
    )
    return RecipeLock(
        source=locked_source,
        merge=locked_merges,
        tree=git.tree_of(base.head) if base.merges else None,
        patches=_as_locked_patches(patches),
    )


def _as_locked_patches(patches: Sequence[Patch]) -> tuple[LockedPatch, ...]:
    return tuple(LockedPatch(name=patch.name, sha256=patch.sha256) for patch in patches)


def note_earlier_edition(file: RecipeFile) -> None:
    """Say so if a lock keeps the recipe on the shipped pin or patches of an earlier release."""
    if file.restored_sets:
        events.note(
            f"A lock keeps {file.name} on the pin and patches that an earlier buildtool shipped. "
            f"To take the current ones, run `buildtool lock --update {shlex.quote(str(file.path))}`."
        )


def check_changes_since_lock(
    file: RecipeFile, saved_lock: RecipeLock | None, patches: Sequence[Patch], *, strict: bool
) -> None:
    """Warn, or if `strict` fail, when the recipe or its patches have changed since the lock was written."""
    lock_name = lockfile.lock_path_of(file).name
    if saved_lock is None:
        if strict:
            raise UsageError(
                f"--locked was given, and there is no {lock_name}.",
                "Run `buildtool lock` first.",
                id="lock-missing",
            )
        return
    changes = _changes_since_lock(file, saved_lock, patches)
    if not changes:
        return
    message = f"Changed since {lock_name} was written: {', '.join(changes)}."
    if strict:
        raise SourceError(message, _RELOCK_HINT, id="lock-out-of-date")
    events.warn(f"{message} {_RELOCK_HINT}")


def _changes_since_lock(file: RecipeFile, saved_lock: RecipeLock, patches: Sequence[Patch]) -> list[str]:
    """Return the words for each thing in which the recipe differs from its lock."""
    changes = []
    if saved_lock.source.asked != lockfile.record_pin(file):
        changes.append("the source")
    locked_merges = [entry.asked for entry in saved_lock.merge]
    current_merges = [lockfile.record_pin(file, pin) for pin in file.recipe.source.merges]
    if locked_merges != current_merges:
        changes.append("the merges")
    current_patches = _as_locked_patches(patches)
    if saved_lock.patches != current_patches:
        changed_names = {patch.name for patch in set(saved_lock.patches) ^ set(current_patches)}
        changes += sorted(changed_names) or ["the patches' order"]
    return changes
