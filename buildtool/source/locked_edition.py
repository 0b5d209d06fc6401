"""Loads a recipe with the edition of the shipped recipes and patches that its lock was written with.

A lock does not say which of its patches were shipped. So the recipe is read against each edition, and the
one that comes closest to the lock is taken. Any difference that remains is the user's own change.
"""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from buildtool.errors import PatchError, UsageError
from buildtool.recipe import editions, loading, lockfile, recipe_paths
from buildtool.recipe.editions import Edition
from buildtool.recipe.loading import RecipeFile
from buildtool.recipe.lockfile import LockedPatch, RecipeLock
from buildtool.source import patches
from buildtool.state import store

_AS_ON_DISK = Edition(recipes={}, sets={})


class _Distance(NamedTuple):
    """How far a recipe is from its lock. The earlier fields weigh more, and all are zero if the two agree."""

    locked_items_missing: int = 0
    entries_with_unlocked_patches: int = 0
    is_reordered: bool = False


def load_as_locked(name: str | Path | None) -> RecipeFile:
    """Load a recipe as usual, but with the shipped pin and patches that its lock holds.

    A recipe with no lock follows the nearest lock among the recipes that it extends.
    """
    file = loading.load_recipe(name)
    uses_shipped_recipe = any(map(recipe_paths.is_shipped_recipe, (file.path, *file.extended)))
    if not uses_shipped_recipe and not any(map(recipe_paths.shipped_name, file.recipe.patches)):
        return file
    edition = _edition_of_nearest_lock(file)
    if edition == _AS_ON_DISK:
        return file
    return _with_restored_sets(loading.load_recipe(file.path, edition.recipes), edition)


def _edition_of_nearest_lock(file: RecipeFile) -> Edition:
    """Return the edition that fits the recipe's lock, or else the first lock among the recipes that it extends."""
    for path in (file.path, *file.extended):
        try:
            if saved_lock := lockfile.read_lock(RecipeFile(path, file.recipe)):
                locked_file = file if path == file.path else loading.load_recipe(path)
                return _closest_edition(locked_file, saved_lock)
        except (UsageError, PatchError):
            # A damaged lock or a missing patch is reported by the step that needs it.
            break
    return _AS_ON_DISK


def _closest_edition(file: RecipeFile, saved_lock: RecipeLock) -> Edition:
    """Return the newest edition under which the recipe is as close to its lock as it gets."""
    closest = _AS_ON_DISK
    least_distance = _distance_from_lock(file, _AS_ON_DISK, saved_lock)
    if least_distance == _Distance():
        return closest
    for edition in _earlier_editions(file):
        distance = _distance_from_lock(loading.load_recipe(file.path, edition.recipes), edition, saved_lock)
        if distance < least_distance:
            closest = edition
            least_distance = distance
    return closest


def _earlier_editions(file: RecipeFile) -> list[Edition]:
    """Return the earlier editions, newest first, without the recipes and sets that were edited in this clone.

    Such an edit is the user's own change and no upgrade, so it must be built.
    """
    recorded = list(editions.read_editions().values())
    if not recorded:
        return []
    newest, *earlier = recorded
    unedited_recipes = {
        path.stem
        for path in (file.path, *file.extended)
        if recipe_paths.is_shipped_recipe(path)
        and loading.read_shipped_recipe(path) == newest.recipes.get(path.stem)
    }
    earlier_sets = {name for edition in earlier for name in edition.sets}
    unedited_sets = {
        name for name in earlier_sets if editions.hash_current_set(name) == newest.sets.get(name, {})
    }
    return [
        Edition(
            recipes={name: recipe for name, recipe in edition.recipes.items() if name in unedited_recipes},
            sets={name: hashes for name, hashes in edition.sets.items() if name in unedited_sets},
        )
        for edition in earlier
    ]


def _distance_from_lock(file: RecipeFile, edition: Edition, saved_lock: RecipeLock) -> _Distance:
    pins = [lockfile.record_pin(file, pin) for pin in (file.recipe.source, *file.recipe.source.merges)]
    locked_pins = [entry.asked for entry in (saved_lock.source, *saved_lock.merge)]
    patches_by_entry = [_patches_of_entry(entry, edition) for entry in file.recipe.patches]
    series = [patch for entry_patches in patches_by_entry for patch in entry_patches or ()]
    locked_patches = set(saved_lock.patches)
    shared_in_recipe_order = [patch for patch in series if patch in locked_patches]
    shared_in_lock_order = [patch for patch in saved_lock.patches if patch in series]
    entries_with_unlocked_patches = sum(
        entry_patches is None or not locked_patches.issuperset(entry_patches)
        for entry_patches in patches_by_entry
    )
    if file.patches_listed_in and recipe_paths.is_shipped_recipe(file.patches_listed_in):
        # The user chose this list as a whole. That an edition had a shorter one is no sign of that edition.
        entries_with_unlocked_patches = min(entries_with_unlocked_patches, 1)
    return _Distance(
        locked_items_missing=(pins != locked_pins) + len(locked_patches.difference(series)),
        entries_with_unlocked_patches=entries_with_unlocked_patches,
        is_reordered=shared_in_recipe_order != shared_in_lock_order,
    )


def _patches_of_entry(entry: Path, edition: Edition) -> list[LockedPatch] | None:
    """Return what an entry of `patches` gives under an edition, or None if there is no such entry."""
    shipped_name = recipe_paths.shipped_name(entry)
    if shipped_name and (hashes := edition.patches_of(shipped_name)):
        return [LockedPatch(name=name, sha256=sha256) for name, sha256 in hashes.items()]
    if not entry.exists():
        return None
    return [LockedPatch(name=patch.name, sha256=patch.sha256) for patch in patches.read_entry(entry)]


def _with_restored_sets(file: RecipeFile, edition: Edition) -> RecipeFile:
    """Point each entry whose set has changed since the edition at a copy, which lasts for the command."""
    restored_sets = store.command_folder() / f"shipped-{store.digest_json(edition.sets)[:12]}"
    entries = []
    for entry in file.recipe.patches:
        shipped_name = recipe_paths.shipped_name(entry) or ""
        set_name = shipped_name.partition("/")[0]
        if edition.patches_of(shipped_name) and edition.sets[set_name] != editions.hash_current_set(set_name):
            editions.restore_set(edition.sets[set_name], restored_sets / set_name)
            entries.append(restored_sets / shipped_name)
        else:
            entries.append(entry)
    recipe = file.recipe.model_copy(update={"patches": tuple(entries)})
    return replace(file, recipe=recipe, restored_sets=restored_sets)
