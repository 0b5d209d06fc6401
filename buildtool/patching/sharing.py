"""Finds the other recipes that use a recipe's patches, so that changing those never changes another's tree.

No list of all recipes exists. We know those that buildtool has read before, and look for more near the recipe.
"""

import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from buildtool import store
from buildtool.errors import UsageError
from buildtool.recipe import paths, yamlfile
from buildtool.recipe.load import RecipeFile
from buildtool.recipe.schema import SELECTORS
from buildtool.source import patches

_SEARCH_DEPTH = 3
_MOST_FOLDERS = 2000  # for each search, which may start in a home folder


@dataclass(frozen=True)
class OtherRecipe:
    path: Path
    used_paths: frozenset[Path]  # its entries of `patches` and their files, with every link followed
    inherits_patches: bool  # whether it takes its `patches` from the recipe that is being changed


def remember(file: RecipeFile, patch_files: Sequence[Path]) -> None:
    """Record that a recipe uses these patches, so that it is found wherever it lies."""
    if not file.path.is_file():  # it is only being tried
        return
    for folder in _folders([*file.recipe.patches, *patch_files]):
        recipes = store.read_memo("recipes", str(folder)) or []
        if str(file.path) not in recipes:
            with store.lock("recipes", "the list of recipes"):
                recipes = filter(os.path.isfile, store.read_memo("recipes", str(folder)) or [])
                store.write_memo([*recipes, str(file.path)], "recipes", str(folder))


def other_recipes(file: RecipeFile) -> list[OtherRecipe]:
    """Return the recipes that may use the same patches.

    One that inherits its pin from this recipe is left out: it moves with this one, and needs the moved patches.
    """
    patch_files = [path for entry in file.recipe.patches for path in patches.files_of(entry)]
    folders = _folders([*file.recipe.patches, *patch_files])
    candidates = {Path(name) for folder in folders for name in store.read_memo("recipes", str(folder)) or []}
    candidates.update(_nearby_files(file, folders))
    others = (_read(path, file.path) for path in sorted(candidates - {file.path}))
    return [other for other in others if other]


def _folders(patch_paths: Sequence[Path]) -> set[Path]:
    """Return the real folders of these entries and files, but for the shipped sets and restored copies of them."""
    real_paths = [path.resolve() for path in patch_paths]
    folders = {path if path.is_dir() else path.parent for path in real_paths}
    temporary = store.home() / "tmp"
    return {
        folder for folder in folders if not (paths.shipped_name(folder) or folder.is_relative_to(temporary))
    }


def _nearby_files(file: RecipeFile, patch_folders: set[Path]) -> Iterator[Path]:
    """Yield the YAML files in the project and around its patches, and those beside the project that name it."""
    project = next((folder for folder in file.path.parents if (folder / ".git").exists()), file.path.parent)
    for root in {
        project,
        file.path.parent,
        *(folder.parent for folder in patch_folders - {file.path.parent}),
    }:
        yield from (
            path for path in _yaml_files(root, _SEARCH_DEPTH) if _mentions(path, "patches", "extends")
        )
    yield from (path for path in _yaml_files(project.parent, 2) if _mentions(path, f"{project.name}/"))


def _yaml_files(root: Path, depth: int) -> Iterator[Path]:
    """Yield the YAML files in a folder and down to `depth` folders below it, the nearest first."""
    folders = [(str(root), depth)]
    for folder, depth_left in itertools.islice(folders, _MOST_FOLDERS):  # the list grows on the way
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if entry.name.endswith((".yaml", ".yml")) and entry.is_file():
                    yield Path(entry.path).resolve()
                elif depth_left and not entry.name.startswith(".") and entry.is_dir(follow_symlinks=False):
                    folders.append((entry.path, depth_left - 1))


def _mentions(path: Path, *words: str) -> bool:
    """Return whether a file holds any of these words. Most YAML files are no recipes, and parsing is slow."""
    try:
        with path.open("rb") as file:
            content = file.read(yamlfile.MAX_BYTES).replace(b"\0", b"")  # which UTF-16 has between letters
    except OSError:
        return False
    return any(os.fsencode(word) in content for word in words)


def _read(path: Path, changing: Path) -> OtherRecipe | None:
    """Read no more of a recipe than its pin and its patches: the rest may need variables that are not set now."""
    chain = dict(_chain(path))
    pinned_in = next((link for link, data in chain.items() if _has_pin(data)), None)
    listed_in = next((link for link, data in chain.items() if "patches" in data), None)
    links = list(chain)
    nearer_links = links[: links.index(changing)] if changing in chain else links
    if listed_in is None or pinned_in not in nearer_links:
        return None
    entries = chain[listed_in]["patches"]
    used_paths = set()
    for name in entries if isinstance(entries, list) else [entries]:
        with suppress(UsageError, OSError):
            if isinstance(name, str):
                entry = paths.find_patches(paths.expand(name, str(listed_in)), listed_in.parent)
                used_paths.add(entry)
                used_paths.update(patch.resolve() for patch in patches.files_of(entry))
    return OtherRecipe(path, frozenset(used_paths), inherits_patches=listed_in not in nearer_links)


def _chain(path: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yield a file's keys, then those of the recipe that it extends, and so on as far as they can be read."""
    with suppress(UsageError):
        for _ in range(yamlfile.MAX_DEPTH):
            data = yamlfile.read(path).data
            yield path, data
            if not isinstance(parent := data.get("extends"), str):
                return
            path = paths.find_recipe(paths.expand(parent, str(path)), path.parent)


def _has_pin(data: dict[str, Any]) -> bool:
    source = data.get("source")
    return isinstance(source, dict) and any(source.get(name) for name in (*SELECTORS, "archive"))
