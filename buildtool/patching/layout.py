"""Plans where a changed series goes: the patch files, `series` files, and the recipe's `patches`.

A folder of the user's stays in the recipe, so that files put into it later count. Shared patches, which
are shipped or are used by another recipe, are never changed: an entry that would be is copied whole.
"""

import itertools
import os
import re
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from buildtool import events
from buildtool.errors import UsageError
from buildtool.patching import sharing
from buildtool.patching.export import Exported
from buildtool.recipe import paths, yamlfile
from buildtool.recipe.load import RecipeFile
from buildtool.source import mail, patches
from buildtool.source.patches import Patch


@dataclass(frozen=True)
class Outcome:
    name: str
    status: Literal["unchanged", "changed", "added", "dropped"]


@dataclass(frozen=True)
class Plan:
    patches: list[Patch]  # the new series
    outcomes: list[Outcome]
    files: dict[Path, bytes | None]  # to write; None deletes
    entries: list[str] | None  # the recipe's new `patches`, or None if it stays as it is


@dataclass(eq=False)
class _Entry:
    """An entry of the recipe's `patches`."""

    path: Path
    is_folder: bool
    shared: bool = False
    old: list[Path] = field(default_factory=list)  # the files that it gives now
    new: list[Exported] = field(default_factory=list)  # the patches that it is to give
    placed: list[Path] = field(default_factory=list)  # their files

    @property
    def is_own_folder(self) -> bool:
        return self.is_folder and not self.shared


def plan(file: RecipeFile, series: Sequence[Exported], *, moves_pin: bool = False) -> Plan:
    """Return the changes after which the recipe gives `series`. Nothing is written.

    With `moves_pin` the series is for another commit, so it must not reach a recipe that stays on its own.
    """
    other_recipes = sharing.other_recipes(file)
    heirs = [other.path for other in other_recipes if other.inherits_patches]
    used_by_others = {
        path for other in other_recipes if not other.inherits_patches for path in other.used_paths
    }
    before = [_read_entry(file, path, used_by_others) for path in dict.fromkeys(file.recipe.patches)]
    kept = [entry for entry in before if not entry.shared or _stays_whole(entry, series)]
    after = _distribute(file, series, kept, used_by_others)
    _name_files(after)
    placed = [path for entry in after for path in entry.placed]

    listed = [entry.path for entry in after]
    for entry in before:
        if entry.shared and entry.is_folder and entry.path not in listed:
            events.warn(
                f"{file.unrestored(entry.path)} serves other recipes too, so it stays as it is. {file.name} now has "
                "its own copy of those patches, and no longer names that folder."
            )
    entries = None
    if listed != [entry.path for entry in before]:
        entries = [_as_written(file.unrestored(path), file.path) for path in listed]
    saved = [Patch(path, patch.content, patch.strip) for patch, path in zip(series, placed, strict=True)]
    files = _files(before, after)
    if moves_pin and heirs and (files or entries is not None):
        raise UsageError(
            f"{heirs[0]} has its own pin and inherits its patches from {file.name}, so moving them would change "
            "its tree. Nothing was written.",
            f"Copy the `patches` line of {file.name} into it, and run again. It then keeps the patches as they are.",
        )
    return Plan(saved, _outcomes(before, series, placed), files, entries)


def _outcomes(before: list[_Entry], series: Sequence[Exported], placed: list[Path]) -> list[Outcome]:
    outcomes = []
    for patch, path in zip(series, placed, strict=True):
        if patch.origin is None:
            outcomes.append(Outcome(path.name, "added"))
        else:
            outcomes.append(Outcome(path.name, "changed" if patch.changed else "unchanged"))
    origins = {patch.origin for patch in series}
    dropped = [path for entry in before for path in entry.old if path not in origins]
    return outcomes + [Outcome(path.name, "dropped") for path in dropped]


def _files(before: list[_Entry], after: list[_Entry]) -> dict[Path, bytes | None]:
    """Return the new content of each patch and `series` file that changes, or None to delete it."""
    in_use = {path for entry in after for path in entry.placed}
    own = [path for entry in before if not entry.shared for path in entry.old]
    files: dict[Path, bytes | None] = {path: None for path in own if path not in in_use}
    for entry in after:
        for patch, path in zip(entry.new, entry.placed, strict=True):
            if patch.changed or path != patch.origin:
                files[path] = patch.content
        if entry.is_own_folder:
            files |= _series_file(entry, files)
    return files


def _read_entry(file: RecipeFile, path: Path, used_by_others: set[Path]) -> _Entry:
    folder = path if path.is_dir() else path.parent
    is_restored = file.unrestored(path) != path
    shipped = is_restored or bool(paths.shipped_name(folder) and not paths.is_shipped_recipe(file.path))
    extended = path in file.extended_patches or folder in file.extended_patches
    files = patches.files_of(path)
    is_used_by_another = not used_by_others.isdisjoint(used.resolve() for used in (path, *files))
    # The shipped recipes are changed together, by the developers of buildtool.
    is_used_by_another = is_used_by_another and not paths.shipped_name(folder)
    return _Entry(path, path.is_dir(), shipped or extended or is_used_by_another, files)


def _stays_whole(entry: _Entry, series: Sequence[Exported]) -> bool:
    """Return whether a shared entry's patches are all in the series, unchanged and in a row."""
    unchanged = [None if patch.changed else patch.origin for patch in series]
    starts = (at for at, origin in enumerate(unchanged) if [origin] == entry.old[:1])
    return not entry.old or any(unchanged[at : at + len(entry.old)] == entry.old for at in starts)


def _distribute(
    file: RecipeFile, series: Sequence[Exported], entries: list[_Entry], used_by_others: set[Path]
) -> list[_Entry]:
    """Give each patch to an entry, and return the entries in their new order.

    A folder takes everything from its first patch to its last, so that it is listed only once.
    """
    owner_of: dict[Path | None, _Entry] = {path: entry for entry in entries for path in entry.old}
    owners = [owner_of.get(patch.origin) for patch in series]
    last = {owner: at for at, owner in enumerate(owners) if owner and owner.is_folder}
    listed: list[_Entry] = []
    for at, (patch, owner) in enumerate(zip(series, owners, strict=True)):
        if listed and at <= last.get(listed[-1], -1):
            entry = listed[-1]
        elif owner and owner.is_folder:
            entry = owner
        elif owner:
            entry = _Entry(owner.path, False, owner.shared, owner.old)
        else:
            unfilled = [each for each in entries if each.is_folder and each not in last]
            if patch.origin is None:
                unfilled = [each for each in owners[at:] if each][:1] + unfilled
            entry = _entry_for_new(file, patch, listed, unfilled, used_by_others)
        if not entry.new:
            listed.append(entry)
        entry.new.append(patch)
    for at, entry in enumerate(entries):
        if entry.is_folder and not entry.new and not (entry.shared and entry.old):
            listed.insert(_place_after(entries[:at], listed), entry)
    return listed


def _place_after(earlier: list[_Entry], listed: list[_Entry]) -> int:
    """Return where an empty folder goes: after the entries that came before it."""
    before = {entry.path for entry in earlier}
    return max((at + 1 for at, entry in enumerate(listed) if entry.path in before), default=0)


def _entry_for_new(
    file: RecipeFile, patch: Exported, listed: list[_Entry], unfilled: list[_Entry], used_by_others: set[Path]
) -> _Entry:
    """Return the entry for a patch that has none: the user's nearest folder, or else a new one."""
    if listed and listed[-1].is_own_folder:
        return listed[-1]
    for entry in unfilled:
        if entry.is_own_folder and not entry.new:
            return entry
    taken = {*file.recipe.patches, *file.extended_patches, *used_by_others, *(entry.path for entry in listed)}
    if listed and patch.strip is None and not listed[-1].shared and listed[-1].path.parent not in taken:
        return _Entry(listed[-1].path, is_folder=False)  # beside the file before it; named later
    numbered = (f"patches-{file.name}-{number}" for number in itertools.count(2))
    names = itertools.chain(["patches", f"patches-{file.name}"], numbered)
    folders = (file.path.parent / name for name in names)
    return _Entry(next(path for path in folders if path not in taken and _is_vacant(path)), is_folder=True)


def _is_vacant(folder: Path) -> bool:
    remarks = all(path.suffix == ".md" or path.name.startswith(".") for path in folder.glob("*"))
    return remarks and not folder.is_file()


class _Names:
    """Hands out the names of new files in one folder."""

    def __init__(self, folder: Path) -> None:
        self._taken = {path.name for path in folder.glob("*")}
        self._highest = max(map(_number, self._taken), default=0)

    def new(self, patch: Exported, previous: str) -> str:
        """Return the patch's old name if that is free and sorts after `previous`, else the next number's."""
        if patch.origin and patch.origin.name not in self._taken and patch.origin.name > previous:
            name = patch.origin.name
        else:
            name = mail.file_name(self._highest + 1, patch.subject)
        self._taken.add(name)
        self._highest = max(self._highest, _number(name))
        return name


def _number(name: str) -> int:
    digits = re.match(r"\d{1,6}", name)
    return int(digits[0]) if digits else 0


def _name_files(entries: list[_Entry]) -> None:
    """Choose each patch's file, and point an entry for a single file at it."""
    names: dict[Path, _Names] = {}
    for entry in entries:
        folder = entry.path if entry.is_folder else entry.path.parent
        old, previous = set(entry.old), ""
        for patch in entry.new:
            if patch.origin and patch.origin in old:
                path = patch.origin
            else:
                if folder not in names:
                    names[folder] = _Names(folder)
                path = folder / names[folder].new(patch, previous)
            entry.placed.append(path)
            previous = path.name
        if not entry.is_folder:
            entry.path = entry.placed[0]


def _series_file(entry: _Entry, files: dict[Path, bytes | None]) -> dict[Path, bytes]:
    """Return a folder's `series` file, if it needs a new one. Remarks in it stay."""
    folder, old = entry.path, patches.series_lines(entry.path)
    if old is None and all(patch.strip is None for patch in entry.new):
        present = {path for path in (*folder.glob("*"), *entry.placed) if files.get(path, b"") is not None}
        if entry.placed == sorted(filter(patches.is_patch, present)):
            return {}
    known = {folder / patches.series_entry(line)[0]: line for line in old or ()}
    pending = deque(
        _with_strip(known.get(path, path.name), patch.strip)
        for path, patch in zip(entry.placed, entry.new, strict=True)
    )
    lines = []
    for line in old or ():
        if not patches.series_entry(line)[0]:
            lines.append(line)
        elif pending:
            lines.append(pending.popleft())
    lines += pending
    if lines == old:
        return {}
    return {folder / "series": "".join(f"{line}\n" for line in lines).encode()}


def _with_strip(line: str, strip: int | None) -> str:
    """Return a line of a `series` file with the -pN that its patch needs now."""
    stated = patches.series_entry(line)[1]
    if stated is None and strip is not None:
        return f"{line} -p{strip}"
    if stated not in (strip, 1):
        return patches.STRIP_OPTION.sub("", line)
    return line


def _as_written(path: Path, recipe: Path) -> str:
    """Return the words by which a recipe names an entry: those that it has now, or else the plainest."""
    home = recipe.parent
    written = yamlfile.read(recipe).data.get("patches") or []
    spellings = list(written) if isinstance(written, list) else [written]
    shipped_name = paths.shipped_name(path)
    if shipped_name and not home.is_relative_to(paths.SHIPPED) and not (home / shipped_name).exists():
        return shipped_name
    spellings += [os.path.relpath(path, home), f"./{os.path.relpath(path, home)}"]
    for spelling in spellings:
        with suppress(UsageError):
            if paths.find_patches(paths.expand(spelling, str(recipe)), home) == path.resolve():
                return str(spelling)
    raise UsageError(
        f"{recipe} can't name {path}. Nothing was written.", "Rename it, so that it holds no ${...}."
    )
