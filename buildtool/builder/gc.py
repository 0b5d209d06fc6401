"""Frees disk space. The least recently used entry goes first, and an entry that is in use always stays.

Only what buildtool made is counted or removed. The state folder may hold the user's files too.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from buildtool.state import ownership, store

_BLOCK_BYTES = 512  # the unit of `st_blocks`


@dataclass(frozen=True)
class StoreEntry:
    """A file or folder of the store that is kept or removed as a whole."""

    path: Path
    size: int  # in bytes on the disk
    used: float  # the time of its last use

    @property
    def is_toolkit(self) -> bool:
        """Return whether the entry is a managed toolkit."""
        return self.path.parent.name == "toolkits"


@dataclass(frozen=True)
class GcResult:
    """What a garbage collection removed, and what it had to leave."""

    before: int  # the size of the store, in bytes
    removed: list[StoreEntry]
    in_use: list[StoreEntry]

    @property
    def size_after(self) -> int:
        """Return the size of the store after the collection, in bytes."""
        return self.before - sum(entry.size for entry in self.removed)


def collect_garbage(budget: int, *, dry_run: bool) -> GcResult:
    """Remove what killed runs left, then the oldest entries until the store takes at most `budget` bytes."""
    home = store.home()
    removed: list[StoreEntry] = []
    in_use: list[StoreEntry] = []
    with store.named_lock("gc", "gc"):
        busy_paths = _find_paths_used_by_processes(home)
        abandoned = [_measure(path) for path in _folders_of_other_runs()]
        removable = [_measure(path) for path in ownership.list_removable_entries()]
        lasting = [_measure(path) for path in ownership.list_lasting_entries()]
        size_before = sum(entry.size for entry in (*abandoned, *removable, *lasting))
        size = size_before
        # Toolkits come last, once it is known which builds stay and link to them.
        removable.sort(key=lambda entry: (entry.is_toolkit, entry.used))
        for entry in abandoned + removable:
            if size <= budget and entry not in abandoned:
                break
            if entry.is_toolkit:
                removed_paths = {removed_entry.path for removed_entry in removed}
                busy_paths |= _find_paths_used_by_builds(home, removed_paths)
            is_busy = any(path.is_relative_to(entry.path) for path in busy_paths)
            if not is_busy and _remove_unless_held(entry.path, dry_run):
                removed.append(entry)
                size -= entry.size
            else:
                in_use.append(entry)
    return GcResult(size_before, removed, in_use)


def _folders_of_other_runs() -> set[Path]:
    return set(ownership.list_run_folders()) - {store.command_folder()}


def _find_paths_used_by_builds(home: Path, removed_builds: set[Path]) -> set[Path]:
    """Return the real paths behind the files and links of the builds that stay."""
    links = home.glob("builds/*/bin/*")
    return {link.resolve() for link in links if link.parent.parent not in removed_builds}


def _remove_unless_held(path: Path, dry_run: bool) -> bool:
    """Remove an entry unless a run holds it, and return whether it was free to remove."""
    if path.parent.name == "logs":
        # A run reads its logs back, and any other run may have written this log.
        is_free = all(_remove_unless_held(folder, dry_run=True) for folder in _folders_of_other_runs())
        if is_free and not dry_run:
            path.unlink(missing_ok=True)
        return is_free
    with store.scratch_folder("gc") as trash, store.try_lock_unused(path) as is_free:
        if is_free and not dry_run:
            # A rename is atomic, so no entry is left half-deleted.
            with suppress(FileNotFoundError):
                path.rename(trash / "entry")
    return is_free


def _stat_recursively(path: Path) -> Iterator[os.stat_result]:
    """Yield the status of a path and of everything under it."""
    # Another run may be deleting its own files.
    with suppress(OSError):
        yield path.lstat()
    for folder, subfolders, files in os.walk(path):
        for name in (*subfolders, *files):
            with suppress(OSError):
                yield os.lstat(os.path.join(folder, name))


def _measure(path: Path) -> StoreEntry:
    """Return the entry at a path, with its size on the disk and the newest modification time in it."""
    size = 0
    last_use = 0.0
    for status in _stat_recursively(path):
        size += status.st_blocks * _BLOCK_BYTES
        last_use = max(last_use, status.st_mtime)
    return StoreEntry(path, size, last_use)


def _find_paths_used_by_processes(home: Path) -> set[Path]:
    """Return the files under `home` that any process has mapped or open, such as a server started by hand."""
    names = set()
    for process_folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            mappings = (process_folder / "maps").read_text(errors="surrogateescape").splitlines()
            names |= {line[line.index("/") :] for line in mappings if " /" in line}
            for link in (process_folder / "cwd", *(process_folder / "fd").iterdir()):
                with suppress(OSError):
                    names.add(os.readlink(link))
    return {Path(name) for name in names if name.startswith(f"{home}/")}
