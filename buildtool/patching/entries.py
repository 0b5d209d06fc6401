"""Shares out a changed series among the entries of a recipe's `patches`, and chooses each patch's file."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from buildtool.patching.export import ExportedPatch
from buildtool.recipe import recipe_paths
from buildtool.recipe.loading import RecipeFile
from buildtool.source import mail, patches


@dataclass(eq=False)
class PatchesEntry:
    """An entry of the recipe's `patches`, which is a folder or a single file."""

    path: Path
    is_folder: bool
    is_shared: bool = False  # whether it is shipped or serves another recipe, and so must not be changed
    old_files: list[Path] = field(default_factory=list)  # the files that it gives now
    new_patches: list[ExportedPatch] = field(default_factory=list)  # the patches that it is to give
    new_files: list[Path] = field(default_factory=list)  # the file for each of `new_patches`

    @property
    def is_own_folder(self) -> bool:
        """Whether the entry is a folder that only this recipe uses, and into which files may be written."""
        return self.is_folder and not self.is_shared


def read_patches_entry(file: RecipeFile, path: Path, used_by_others: set[Path]) -> PatchesEntry:
    """Return an entry of a recipe's `patches` as it is now. `used_by_others` has the paths of other recipes."""
    folder = path if path.is_dir() else path.parent
    is_in_shipped_set = bool(recipe_paths.shipped_name(folder))
    is_restored = file.entry_as_listed(path) != path
    is_shipped = is_restored or (is_in_shipped_set and not recipe_paths.is_shipped_recipe(file.path))
    is_inherited = path in file.extended_patches or folder in file.extended_patches
    old_files = patches.files_of_entry(path)
    real_paths = (own_path.resolve() for own_path in (path, *old_files))
    # The shipped recipes are changed together, by the developers of buildtool.
    is_used_by_another = not used_by_others.isdisjoint(real_paths) and not is_in_shipped_set
    is_shared = is_shipped or is_inherited or is_used_by_another
    return PatchesEntry(path, is_folder=path.is_dir(), is_shared=is_shared, old_files=old_files)


def arrange_series(
    file: RecipeFile,
    series: Sequence[ExportedPatch],
    old_entries: list[PatchesEntry],
    used_by_others: set[Path],
) -> list[PatchesEntry]:
    """Return the entries that give `series`, in order, with their new patches and files filled in.

    A shared entry that would have to change is left out, and its patches go to a folder of the recipe's own.
    """
    usable_entries = [entry for entry in old_entries if not entry.is_shared or _stays_whole(entry, series)]
    new_entries = _distribute_patches(file, series, usable_entries, used_by_others)
    _insert_empty_folders(usable_entries, new_entries)
    _choose_files(new_entries)
    return new_entries


def _stays_whole(entry: PatchesEntry, series: Sequence[ExportedPatch]) -> bool:
    """Return whether a shared entry's patches are all in the series, unchanged and in a row."""
    if not entry.old_files:
        return True
    unchanged_files = [None if patch.changed else patch.origin for patch in series]
    for start, path in enumerate(unchanged_files):
        if (
            path == entry.old_files[0]
            and unchanged_files[start : start + len(entry.old_files)] == entry.old_files
        ):
            return True
    return False


def _distribute_patches(
    file: RecipeFile,
    series: Sequence[ExportedPatch],
    old_entries: list[PatchesEntry],
    used_by_others: set[Path],
) -> list[PatchesEntry]:
    """Give each patch to an entry, and return the entries that got a patch, in their new order.

    A folder takes everything from its first patch to its last, so that it is listed only once.
    """
    entry_by_file: dict[Path | None, PatchesEntry] = {}
    for entry in old_entries:
        for path in entry.old_files:
            entry_by_file[path] = entry
    owners = [entry_by_file.get(patch.origin) for patch in series]
    last_position_by_folder = {
        owner: position for position, owner in enumerate(owners) if owner and owner.is_folder
    }
    emptied_folders = [
        entry for entry in old_entries if entry.is_folder and entry not in last_position_by_folder
    ]

    new_entries: list[PatchesEntry] = []
    for position, (patch, owner) in enumerate(zip(series, owners, strict=True)):
        if new_entries and position <= last_position_by_folder.get(new_entries[-1], -1):
            entry = new_entries[-1]
        elif owner and owner.is_folder:
            entry = owner
        elif owner:
            entry = PatchesEntry(
                owner.path, is_folder=False, is_shared=owner.is_shared, old_files=owner.old_files
            )
        else:
            candidates = emptied_folders
            if patch.origin is None:
                # A new patch may go at the front of the folder that comes next.
                later_owners = [later_owner for later_owner in owners[position:] if later_owner]
                candidates = later_owners[:1] + emptied_folders
            entry = _entry_for_homeless_patch(file, patch, new_entries, candidates, used_by_others)
        if not entry.new_patches:
            new_entries.append(entry)
        entry.new_patches.append(patch)
    return new_entries


def _insert_empty_folders(old_entries: list[PatchesEntry], new_entries: list[PatchesEntry]) -> None:
    """Keep each folder that got no patch in `new_entries`, after the entries that came before it."""
    for old_position, entry in enumerate(old_entries):
        would_give_shared_patches = entry.is_shared and entry.old_files
        if not entry.is_folder or entry.new_patches or would_give_shared_patches:
            continue
        earlier_paths = {earlier.path for earlier in old_entries[:old_position]}
        insert_at = 0
        for position, new_entry in enumerate(new_entries):
            if new_entry.path in earlier_paths:
                insert_at = position + 1
        new_entries.insert(insert_at, entry)


def _entry_for_homeless_patch(
    file: RecipeFile,
    patch: ExportedPatch,
    entries_so_far: list[PatchesEntry],
    candidates: list[PatchesEntry],
    used_by_others: set[Path],
) -> PatchesEntry:
    """Return the entry for a patch that has none: the user's nearest folder, or else a new entry."""
    previous = entries_so_far[-1] if entries_so_far else None
    if previous and previous.is_own_folder:
        return previous
    for entry in candidates:
        if entry.is_own_folder and not entry.new_patches:
            return entry

    taken_paths = {*file.recipe.patches, *file.extended_patches, *used_by_others}
    taken_paths.update(entry.path for entry in entries_so_far)
    if (
        previous
        and patch.strip is None
        and not previous.is_shared
        and previous.path.parent not in taken_paths
    ):
        # The patch goes beside the file before it. `_choose_files` gives the entry its own path.
        return PatchesEntry(previous.path, is_folder=False)
    folder = next(path for path in _possible_folders(file) if path not in taken_paths and _is_vacant(path))
    return PatchesEntry(folder, is_folder=True)


def _possible_folders(file: RecipeFile) -> Iterator[Path]:
    """Yield, without end, the paths that a recipe's new folder of patches could have, the plainest first."""
    yield file.path.parent / "patches"
    yield file.path.parent / f"patches-{file.name}"
    for number in itertools.count(2):
        yield file.path.parent / f"patches-{file.name}-{number}"


def _is_vacant(folder: Path) -> bool:
    """Return whether a path is unused, or is a folder with nothing but Markdown and hidden files."""
    holds_only_notes = all(path.suffix == ".md" or path.name.startswith(".") for path in folder.glob("*"))
    return holds_only_notes and not folder.is_file()


class _FileNamer:
    """Hands out the names of new patch files in one folder."""

    def __init__(self, folder: Path) -> None:
        self._taken_names = {path.name for path in folder.glob("*")}
        self._highest_number = max(map(_leading_number, self._taken_names), default=0)

    def take_name(self, patch: ExportedPatch, previous_name: str) -> str:
        """Return the patch's old name if it is free and sorts after `previous_name`, or else a newly numbered name."""
        if patch.origin and patch.origin.name not in self._taken_names and patch.origin.name > previous_name:
            name = patch.origin.name
        else:
            name = mail.patch_file_name(self._highest_number + 1, patch.subject)
        self._taken_names.add(name)
        self._highest_number = max(self._highest_number, _leading_number(name))
        return name


def _leading_number(name: str) -> int:
    digits = re.match(r"\d{1,6}", name)
    return int(digits[0]) if digits else 0


def _choose_files(entries: list[PatchesEntry]) -> None:
    """Fill in each entry's `new_files`, and point an entry for a single file at that file."""
    namers: dict[Path, _FileNamer] = {}
    for entry in entries:
        folder = entry.path if entry.is_folder else entry.path.parent
        old_files = set(entry.old_files)
        previous_name = ""
        for patch in entry.new_patches:
            if patch.origin and patch.origin in old_files:
                path = patch.origin
            else:
                if folder not in namers:
                    namers[folder] = _FileNamer(folder)
                path = folder / namers[folder].take_name(patch, previous_name)
            entry.new_files.append(path)
            previous_name = path.name
        if not entry.is_folder:
            entry.path = entry.new_files[0]
