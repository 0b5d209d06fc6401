"""Plans where a changed series goes: the patch files, `series` files, and the recipe's `patches`.

A folder of the user's stays in the recipe, so that files put into it later count. Shared patches, which
are shipped or are used by another recipe, are never changed: an entry that would change is copied whole.
"""

import os
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from buildtool import events
from buildtool.errors import UsageError
from buildtool.patching import sharing
from buildtool.patching.entries import PatchesEntry, arrange_series, read_patches_entry
from buildtool.patching.export import ExportedPatch
from buildtool.recipe import recipe_paths, yaml_reader
from buildtool.recipe.loading import RecipeFile
from buildtool.source import patches
from buildtool.source.patches import Patch


@dataclass(frozen=True)
class PatchOutcome:
    """What saving a series does to one patch file."""

    name: str
    status: Literal["unchanged", "changed", "added", "dropped"]


@dataclass(frozen=True)
class LayoutPlan:
    """The changes to the user's files after which a recipe gives a new series."""

    patches: list[Patch]  # the new series
    outcomes: list[PatchOutcome]
    files: dict[Path, bytes | None]  # the content to write; None deletes the file
    entries: list[str] | None  # the recipe's new `patches`, or None if it stays as it is


def plan_layout(file: RecipeFile, series: Sequence[ExportedPatch], *, moves_pin: bool = False) -> LayoutPlan:
    """Return the changes after which the recipe gives `series`. Nothing is written.

    With `moves_pin` the series is for another commit, so it must not reach a recipe that keeps its own pin.
    """
    inheriting_recipes = []
    used_by_others: set[Path] = set()
    for other_recipe in sharing.find_other_recipes(file):
        if other_recipe.inherits_patches:
            inheriting_recipes.append(other_recipe.path)
        else:
            used_by_others |= other_recipe.used_paths

    old_entries = [
        read_patches_entry(file, path, used_by_others) for path in dict.fromkeys(file.recipe.patches)
    ]
    new_entries = arrange_series(file, series, old_entries, used_by_others)
    new_entry_paths = [entry.path for entry in new_entries]
    _warn_of_copied_folders(file, old_entries, new_entry_paths)
    written_entries = None
    if new_entry_paths != [entry.path for entry in old_entries]:
        written_entries = [_spell_entry(file.entry_as_listed(path), file.path) for path in new_entry_paths]

    new_patches = []
    for entry in new_entries:
        for patch, path in zip(entry.new_patches, entry.new_files, strict=True):
            new_patches.append(Patch(path, patch.content, patch.strip))
    files = _files_to_write(old_entries, new_entries)
    if moves_pin and inheriting_recipes and (files or written_entries is not None):
        raise UsageError(
            f"{inheriting_recipes[0]} has its own pin and inherits its patches from {file.name}, so moving them "
            "would change its tree. Nothing was written.",
            f"Copy the `patches` line of {file.name} into it, and run again. It then keeps the patches as they are.",
            id="patches-inherited-with-other-pin",
        )
    return LayoutPlan(new_patches, _list_outcomes(old_entries, series, new_patches), files, written_entries)


def _warn_of_copied_folders(
    file: RecipeFile, old_entries: list[PatchesEntry], new_entry_paths: list[Path]
) -> None:
    """Warn of each shared folder that the recipe will no longer name."""
    for entry in old_entries:
        if entry.is_shared and entry.is_folder and entry.path not in new_entry_paths:
            events.warn(
                f"{file.entry_as_listed(entry.path)} serves other recipes too, so it stays as it is. "
                f"{file.name} now has its own copy of those patches, and no longer names that folder."
            )


def _list_outcomes(
    old_entries: list[PatchesEntry], series: Sequence[ExportedPatch], new_patches: list[Patch]
) -> list[PatchOutcome]:
    """Return the outcome of each patch of the new series, and then of each patch that was dropped."""
    outcomes = []
    for exported, new_patch in zip(series, new_patches, strict=True):
        if exported.origin is None:
            outcomes.append(PatchOutcome(new_patch.name, "added"))
        else:
            outcomes.append(PatchOutcome(new_patch.name, "changed" if exported.changed else "unchanged"))
    origins = {exported.origin for exported in series}
    for entry in old_entries:
        outcomes += [PatchOutcome(path.name, "dropped") for path in entry.old_files if path not in origins]
    return outcomes


def _files_to_write(
    old_entries: list[PatchesEntry], new_entries: list[PatchesEntry]
) -> dict[Path, bytes | None]:
    """Return the new content of each patch and `series` file that changes, or None to delete it."""
    files_in_use: set[Path] = set()
    for entry in new_entries:
        files_in_use.update(entry.new_files)
    files: dict[Path, bytes | None] = {}
    for entry in old_entries:
        if not entry.is_shared:
            files |= {path: None for path in entry.old_files if path not in files_in_use}
    for entry in new_entries:
        for patch, path in zip(entry.new_patches, entry.new_files, strict=True):
            if patch.changed or path != patch.origin:
                files[path] = patch.content
        if entry.is_own_folder:
            series_content = _new_series_file(entry, files)
            if series_content is not None:
                files[entry.path / "series"] = series_content
    return files


def _new_series_file(entry: PatchesEntry, files: dict[Path, bytes | None]) -> bytes | None:
    """Return the new content of a folder's `series` file, or None if it needs no change. Comments in it stay."""
    old_lines = patches.read_series_lines(entry.path)
    if old_lines is None and _is_name_order_enough(entry, files):
        return None

    old_line_by_file = {}
    for line in old_lines or ():
        file_name, _ = patches.parse_series_line(line)
        old_line_by_file[entry.path / file_name] = line
    patch_lines: deque[str] = deque()
    for path, patch in zip(entry.new_files, entry.new_patches, strict=True):
        patch_lines.append(_with_strip_option(old_line_by_file.get(path, path.name), patch.strip))

    # Comments and blank lines keep their places, and the patches fill the other lines in their new order.
    new_lines = []
    for line in old_lines or ():
        file_name, _ = patches.parse_series_line(line)
        if not file_name:
            new_lines.append(line)
        elif patch_lines:
            new_lines.append(patch_lines.popleft())
    new_lines += patch_lines
    if new_lines == old_lines:
        return None
    return "".join(f"{line}\n" for line in new_lines).encode()


def _is_name_order_enough(entry: PatchesEntry, files: dict[Path, bytes | None]) -> bool:
    """Return whether a folder gives its new patches with no `series` file, once `files` are written or deleted."""
    if any(patch.strip is not None for patch in entry.new_patches):
        return False
    deleted_files = {path for path, content in files.items() if content is None}
    remaining_files = {*entry.path.glob("*"), *entry.new_files} - deleted_files
    return entry.new_files == sorted(filter(patches.has_patch_name, remaining_files))


def _with_strip_option(line: str, strip: int | None) -> str:
    """Return a line of a `series` file with the -pN that its patch needs now."""
    _, stated_strip = patches.parse_series_line(line)
    if stated_strip is None and strip is not None:
        return f"{line} -p{strip}"
    if stated_strip not in (strip, 1):
        return patches.STRIP_OPTION.sub("", line)
    return line


def _spell_entry(path: Path, recipe_path: Path) -> str:
    """Return the text by which a recipe is to name an entry: the text that it has now, or else the plainest."""
    recipe_folder = recipe_path.parent
    written_patches = yaml_reader.read_document(recipe_path).data.get("patches") or []
    spellings = list(written_patches) if isinstance(written_patches, list) else [written_patches]
    shipped_name = recipe_paths.shipped_name(path)
    if (
        shipped_name
        and not recipe_folder.is_relative_to(recipe_paths.SHIPPED)
        and not (recipe_folder / shipped_name).exists()
    ):
        return shipped_name
    relative_path = os.path.relpath(path, recipe_folder)
    spellings += [relative_path, f"./{relative_path}"]
    for spelling in spellings:
        with suppress(UsageError):
            if (
                recipe_paths.find_patches(
                    recipe_paths.expand_variables(spelling, str(recipe_path)), recipe_folder
                )
                == path.resolve()
            ):
                return str(spelling)
    raise UsageError(
        f"The path {path} can't be written into {recipe_path}. Nothing was written.",
        "Rename it so that it holds no ${...}, which a recipe reads as a variable.",
        id="patch-path-not-expressible",
    )
