"""Finds the other recipes that use a recipe's patches, so that changing the patches never changes their trees.

No list of all recipes exists. Those that buildtool has read before are remembered, and more are searched for
near the recipe.
"""

import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from buildtool.errors import UsageError
from buildtool.recipe import recipe_paths, yaml_reader
from buildtool.recipe.loading import RecipeFile
from buildtool.recipe.schema import PIN_SELECTORS
from buildtool.source import patches
from buildtool.state import store

_SEARCH_DEPTH = 3
_SEARCH_DEPTH_BESIDE_PROJECT = 2
_MOST_FOLDERS = 2000  # for each search, which may start in a home folder


@dataclass(frozen=True)
class OtherRecipe:
    """A recipe with a pin of its own, which may use the patches that are being changed."""

    path: Path
    used_paths: frozenset[Path]  # its entries of `patches` and their files, with every link followed
    inherits_patches: bool  # whether it takes its `patches` from the recipe that is being changed


def remember_recipe(file: RecipeFile, patch_files: Sequence[Path]) -> None:
    """Record that a recipe uses these patches, so that it is found wherever it lies."""
    # A recipe that is only being tried has no file.
    if not file.path.is_file():
        return
    for folder in _user_folders_of([*file.recipe.patches, *patch_files]):
        if str(file.path) in _remembered_recipes(folder):
            continue
        with store.named_lock("recipes", "the list of recipes"):
            existing_recipes = [path for path in _remembered_recipes(folder) if os.path.isfile(path)]
            store.write_memo([*existing_recipes, str(file.path)], "recipes", str(folder))


def _remembered_recipes(folder: Path) -> list[str]:
    """Return the paths of the recipes that were seen to use patches in a folder."""
    return store.read_memo("recipes", str(folder)) or []


def find_other_recipes(file: RecipeFile) -> list[OtherRecipe]:
    """Return the recipes that may use the same patches.

    A recipe that inherits its pin from `file` is left out: it moves along, and needs the moved patches.
    """
    patch_paths = list(file.recipe.patches)
    for entry in file.recipe.patches:
        patch_paths += patches.files_of_entry(entry)
    patch_folders = _user_folders_of(patch_paths)
    candidates: set[Path] = set()
    for folder in patch_folders:
        candidates.update(map(Path, _remembered_recipes(folder)))
    candidates.update(_nearby_yaml_files(file, patch_folders))
    other_recipes = (_read_other_recipe(path, file.path) for path in sorted(candidates - {file.path}))
    return [recipe for recipe in other_recipes if recipe]


def _user_folders_of(patch_paths: Sequence[Path]) -> set[Path]:
    """Return the real folders of these entries and files, except the shipped sets and restored copies of them."""
    real_paths = [path.resolve() for path in patch_paths]
    folders = {path if path.is_dir() else path.parent for path in real_paths}
    temporary = store.home() / "tmp"
    return {
        folder
        for folder in folders
        if not (recipe_paths.shipped_name(folder) or folder.is_relative_to(temporary))
    }


def _nearby_yaml_files(file: RecipeFile, patch_folders: set[Path]) -> Iterator[Path]:
    """Yield the YAML files in the project and around its patches, and those beside the project that name it."""
    recipe_folder = file.path.parent
    project = next((folder for folder in file.path.parents if (folder / ".git").exists()), recipe_folder)
    roots = {project, recipe_folder}
    roots.update(folder.parent for folder in patch_folders - {recipe_folder})
    for root in roots:
        for path in _yaml_files(root, _SEARCH_DEPTH):
            if _mentions_any(path, "patches", "extends"):
                yield path
    for path in _yaml_files(project.parent, _SEARCH_DEPTH_BESIDE_PROJECT):
        if _mentions_any(path, f"{project.name}/"):
            yield path


def _yaml_files(root: Path, depth: int) -> Iterator[Path]:
    """Yield the YAML files in a folder and down to `depth` folders below it, the nearest first."""
    # The loop appends subfolders to the list that it walks.
    folders = [(str(root), depth)]
    for folder, depth_left in itertools.islice(folders, _MOST_FOLDERS):
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if entry.name.endswith((".yaml", ".yml")) and entry.is_file():
                    yield Path(entry.path).resolve()
                elif depth_left and not entry.name.startswith(".") and entry.is_dir(follow_symlinks=False):
                    folders.append((entry.path, depth_left - 1))


def _mentions_any(path: Path, *words: str) -> bool:
    """Return whether a file holds any of these words. Most YAML files are no recipes, and parsing is slow."""
    try:
        with path.open("rb") as file:
            content = file.read(yaml_reader.MAX_BYTES)
    except OSError:
        return False
    # UTF-16 has zero bytes between its letters.
    content = content.replace(b"\0", b"")
    return any(os.fsencode(word) in content for word in words)


def _read_other_recipe(path: Path, changing_recipe: Path) -> OtherRecipe | None:
    """Return the recipe at `path`, or None if it has no patches, or no pin apart from that of `changing_recipe`.

    Only its pin and its patches are read, since the rest may need variables that are not set now.
    """
    keys_by_file = dict(_extends_chain(path))
    pinned_in = next((file for file, keys in keys_by_file.items() if _has_pin(keys)), None)
    patches_listed_in = next((file for file, keys in keys_by_file.items() if "patches" in keys), None)
    # What these files say overrides the recipe that is being changed.
    overriding_files = list(itertools.takewhile(lambda file: file != changing_recipe, keys_by_file))
    if patches_listed_in is None or pinned_in not in overriding_files:
        return None
    used_paths = _paths_used_by(keys_by_file[patches_listed_in]["patches"], patches_listed_in)
    return OtherRecipe(path, used_paths, inherits_patches=patches_listed_in not in overriding_files)


def _paths_used_by(written_patches: object, recipe_path: Path) -> frozenset[Path]:
    """Return the entries and files that a recipe's unchecked `patches` gives. A faulty entry is passed over."""
    names = written_patches if isinstance(written_patches, list) else [written_patches]
    used_paths = set()
    for name in names:
        if not isinstance(name, str):
            continue
        with suppress(UsageError, OSError):
            entry = recipe_paths.find_patches(
                recipe_paths.expand_variables(name, str(recipe_path)), recipe_path.parent
            )
            used_paths.add(entry)
            used_paths.update(patch.resolve() for patch in patches.files_of_entry(entry))
    return frozenset(used_paths)


def _extends_chain(path: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yield a recipe's path and keys, then those of the recipe that it extends, as far as they can be read."""
    with suppress(UsageError):
        for _ in range(yaml_reader.MAX_DEPTH):
            keys = yaml_reader.read_document(path).data
            yield path, keys
            extended_name = keys.get("extends")
            if not isinstance(extended_name, str):
                return
            path = recipe_paths.find_recipe(
                recipe_paths.expand_variables(extended_name, str(path)), path.parent
            )


def _has_pin(keys: dict[str, Any]) -> bool:
    source = keys.get("source")
    return isinstance(source, dict) and any(source.get(name) for name in (*PIN_SELECTORS, "archive"))
