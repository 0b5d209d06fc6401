"""Freeing disk space: the least recently used goes first, and nothing that is in use goes at all.

Only what buildtool made is counted or removed. The state folder may hold the user's files too.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from buildtool import ownership, store


@dataclass(frozen=True)
class Entry:
    path: Path
    size: int
    used: float  # the time of its last use

    @property
    def is_toolkit(self) -> bool:
        return self.path.parent.name == "toolkits"


@dataclass(frozen=True)
class Collection:
    before: int
    removed: list[Entry]
    in_use: list[Entry]

    @property
    def after(self) -> int:
        return self.before - sum(entry.size for entry in self.removed)


def collect(budget: int, *, dry_run: bool) -> Collection:
    """Remove what killed runs left, then the oldest entries until the state folder fits the budget."""
    home, removed, in_use = store.home(), list[Entry](), list[Entry]()
    with store.lock("gc", "gc"):
        busy = _used_by_processes(home)
        abandoned = [_measure(path) for path in _other_runs()]
        entries = [_measure(path) for path in ownership.removable_entries()]
        lasting = [_measure(path) for path in ownership.lasting_entries()]
        size = before = sum(entry.size for entry in (*abandoned, *entries, *lasting))
        # A toolkit is judged last, once it is known which builds stay and link to it.
        for entry in abandoned + sorted(entries, key=lambda entry: (entry.is_toolkit, entry.used)):
            if size <= budget and entry not in abandoned:
                break
            if entry.is_toolkit:
                busy |= _linked_by_builds(home, but={other.path for other in removed})
            if not any(path.is_relative_to(entry.path) for path in busy) and _remove(entry.path, dry_run):
                removed.append(entry)
                size -= entry.size
            else:
                in_use.append(entry)
    return Collection(before, removed, in_use)


def _other_runs() -> set[Path]:
    return set(ownership.run_folders()) - {store.own_folder()}


def _linked_by_builds(home: Path, but: set[Path]) -> set[Path]:
    return {link.resolve() for link in home.glob("builds/*/bin/*") if link.parent.parent not in but}


def _remove(path: Path, dry_run: bool) -> bool:
    """Remove an entry unless a run holds it, and say whether. A rename does it, so none is left half-deleted."""
    if path.parent.name == "logs":  # a run reads its logs back, and any run may have written this one
        free = all(_remove(run, dry_run=True) for run in _other_runs())
        if free and not dry_run:
            path.unlink(missing_ok=True)
        return free
    with store.scratch("gc") as trash, store.unused(path) as free:
        if free and not dry_run:
            with suppress(FileNotFoundError):
                path.rename(trash / "entry")
    return free


def _walk(path: Path) -> Iterator[os.stat_result]:
    with suppress(OSError):  # another run may be deleting its own files
        yield path.lstat()
    for folder, folders, files in os.walk(path):
        for name in (*folders, *files):
            with suppress(OSError):
                yield os.lstat(os.path.join(folder, name))


def _measure(path: Path) -> Entry:
    size, used = 0, 0.0
    for stat in _walk(path):
        size, used = size + stat.st_blocks * 512, max(used, stat.st_mtime)
    return Entry(path, size, used)


def _used_by_processes(home: Path) -> set[Path]:
    """Files of the state that any process has mapped or open, such as a server started by hand."""
    found = set()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            lines = (process / "maps").read_text(errors="surrogateescape").splitlines()
            found |= {line[line.index("/") :] for line in lines if " /" in line}
            for link in (process / "cwd", *(process / "fd").iterdir()):
                with suppress(OSError):
                    found.add(os.readlink(link))
    return {Path(name) for name in found if name.startswith(f"{home}/")}
