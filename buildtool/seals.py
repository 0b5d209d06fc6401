"""Seals: the hashes that an entry of the state had when it was made, by which damage to it is seen.

An entry is a file or a folder. Files that are added to a folder later are no part of its seal.
"""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from buildtool import events, store
from buildtool.errors import BuildtoolError

_FORMAT = 1

Files = dict[str, tuple[int, int, str]]
"""The size, modification time and hash of each file, by its name in the entry."""


def move_in(made: Path, path: Path) -> None:
    """Rename a finished entry to its place in the state, sealed, instead of whatever is there."""
    _write(path, _describe(made, {}, ()))
    path.parent.mkdir(parents=True, exist_ok=True)
    with store.scratch("replaced") as trash:
        if path.is_dir():
            path.rename(trash / "entry")
        made.replace(path)


def seal(path: Path) -> None:
    """Seal an entry as it is now."""
    _write(path, _describe(path, {}, ()))


@contextmanager
def changing(path: Path, *, but: Collection[str]) -> Iterator[None]:
    """Lift a folder's seal for the block, and seal it again without the folders of these names at its top.

    A block that is stopped, or that meets a full disk, leaves no seal.
    """
    known = _read(path) or {}
    _place(path).unlink(missing_ok=True)
    try:
        yield
    except BuildtoolError:
        _write(path, _describe(path, known, but))
        raise
    _write(path, _describe(path, known, but))


def has_seal(path: Path) -> bool:
    return _place(path).exists()


def is_intact(path: Path) -> bool:
    """Whether an entry is there, sealed and undamaged. Ask this of what is quickly made again."""
    return path.exists() and _read(path) is not None and not is_damaged(path)


def is_there(path: Path) -> bool:
    """Whether an entry is there, and not known to be damaged. Ask this of what takes long to make again."""
    return path.exists() and not is_damaged(path)


def is_damaged(path: Path) -> bool:
    """Whether an entry differs from its seal, with a note if so. One with no seal, as from 0.1.0, is trusted."""
    sealed = _read(path)
    if not sealed or not path.exists():
        return False
    now: Files = {}
    for name, known in sealed.items():
        file = os.path.normpath(os.path.join(path, name))
        try:
            now[name] = _facts(file, known)
        except OSError:
            now[name] = (0, 0, "")
        if now[name][2] != known[2]:
            events.note(f"{file} is damaged or missing, so {path.name} is not used as it is.")
            return True
    if now != sealed:  # only the times have changed, as in a copy
        _write(path, now)
    return False


def _describe(path: Path, known: Files, but: Collection[str]) -> Files:
    files = {os.path.relpath(file, path): file for file in _files(path, but)}
    return {name: _facts(file, known.get(name)) for name, file in files.items()}


def _files(path: Path, but: Collection[str]) -> Iterator[str]:
    if not path.is_dir():
        yield str(path)
    for folder, folders, names in os.walk(path):
        if folder == str(path):
            folders[:] = set(folders).difference(but)
        links = [name for name in folders if os.path.islink(os.path.join(folder, name))]
        yield from (os.path.join(folder, name) for name in (*names, *links))


def _facts(file: str, known: tuple[int, int, str] | None) -> tuple[int, int, str]:
    """A file is read only if its size or its time is not the known one. A link counts by where it points."""
    stat = os.lstat(file)
    if known and known[:2] == (stat.st_size, stat.st_mtime_ns):
        return known
    content = os.readlink(file) if os.path.islink(file) else store.sha256_afresh(Path(file))
    return stat.st_size, stat.st_mtime_ns, content


def _place(path: Path) -> Path:
    return store.folder("seals") / store.digest(os.path.relpath(path, store.home()))[:32]


def _read(path: Path) -> Files | None:
    stored = store.read_json(_place(path))
    if not isinstance(stored, dict) or stored.get("format") != _FORMAT:
        return None
    return {name: tuple(facts) for name, facts in stored["files"].items()}


def _write(path: Path, files: Files) -> None:
    store.write_json(_place(path), {"format": _FORMAT, "files": files})
