"""The record of every edition of the shipped recipes and patches, so that a lock file survives an upgrade.

An edition is one state of all that buildtool ships and that decides a tree: each recipe's source and
list of patches, and each set's files. The newest edition is what `recipes/` and `patches/` hold.
"""

import hashlib
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from buildtool.errors import UsageError
from buildtool.recipe import recipe_paths
from buildtool.recipe.schema import RecipeSection

PatchHashes = dict[str, str]  # each file's name and sha256, in the order in which they are applied
_REINSTALL_HINT = "Install buildtool again, or restore the folder with git."


class ShippedRecipe(RecipeSection):
    """The keys of a shipped recipe that decide its tree, including those that it inherits."""

    source: dict[str, Any]
    patches: tuple[str, ...]  # each is SET or SET/FILE


class Edition(RecipeSection):
    """The shipped recipes and patch sets at one time, by their names."""

    recipes: dict[str, ShippedRecipe]
    sets: dict[str, PatchHashes]

    def patches_of(self, shipped_name: str) -> PatchHashes | None:
        """Return the patches that SET or SET/FILE stood for, or None if this edition had no such name."""
        set_name, _, file_name = shipped_name.partition("/")
        hashes = self.sets.get(set_name)
        if hashes is None or not file_name:
            return hashes
        return {file_name: hashes[file_name]} if file_name in hashes else None


def editions_folder() -> Path:
    """Return the folder that holds the editions and the superseded patches."""
    return recipe_paths.SHIPPED / "editions"


def read_editions() -> dict[int, Edition]:
    """Return the editions by their numbers, newest first."""
    editions = {}
    for path in editions_folder().glob("[0-9]*.json"):
        try:
            editions[int(path.stem)] = Edition.model_validate_json(path.read_bytes())
        except (ValidationError, ValueError) as error:
            raise UsageError(f"{path} is damaged.", _REINSTALL_HINT, id="edition-damaged") from error
    return dict(sorted(editions.items(), reverse=True))


def was_ever_shipped(shipped_name: str) -> bool:
    """Return whether any edition had a set or a patch called SET or SET/FILE."""
    return any(edition.patches_of(shipped_name) for edition in read_editions().values())


def hash_current_set(set_name: str) -> PatchHashes:
    """Return the patches that a shipped set has on disk now. A set that is gone has none."""
    files = sorted((recipe_paths.shipped_sets_folder() / set_name).glob("[!.]*"))
    return {
        path.name: hashlib.sha256(path.read_bytes()).hexdigest()
        for path in files
        if path.is_file() and path.suffix != ".md"
    }


def superseded_patch_path(sha256: str) -> Path:
    """Return where a patch is kept once no shipped set has it any longer."""
    return editions_folder() / "superseded" / f"{sha256}.patch"


def index_patches() -> dict[str, Path]:
    """Return the file of every patch that is shipped, current or superseded, by its sha256."""
    files = [*editions_folder().glob("superseded/*.patch"), *recipe_paths.shipped_sets_folder().glob("*/*")]
    return {hashlib.sha256(path.read_bytes()).hexdigest(): path for path in files if path.is_file()}


def restore_set(hashes: PatchHashes, destination: Path) -> None:
    """Write an earlier edition's set into a folder."""
    files = index_patches()
    destination.mkdir(parents=True, exist_ok=True)
    for name, sha256 in hashes.items():
        if sha256 not in files:
            raise UsageError(
                f"{editions_folder()} lacks the version of {name} that the lock holds.",
                _REINSTALL_HINT,
                id="edition-patch-missing",
            )
        (destination / name).write_bytes(files[sha256].read_bytes())
