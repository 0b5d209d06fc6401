"""Detecting damage to entries of the state folder, by the checksums that they had when they were made.

An entry is a file or a folder. Files that are added to a folder later have no checksum, and are not checked.
"""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from buildtool import events
from buildtool.errors import BuildtoolError
from buildtool.state import store, versioned

_FORMAT = 1


class _Checksum(NamedTuple):
    """What is recorded of one file."""

    size: int
    modified_ns: int
    content: str  # a file's sha256, or a symbolic link's target


_UNREADABLE = _Checksum(0, 0, "")

_Checksums = dict[str, _Checksum]
"""The checksum of each file, by its path within the entry."""


def move_into_store(finished: Path, path: Path) -> None:
    """Record the checksums of the new entry `finished`, and rename it to `path`, replacing what is there."""
    _write_checksums(path, _compute_checksums(finished, {}, ()))
    path.parent.mkdir(parents=True, exist_ok=True)
    with store.scratch_folder("replaced") as trash:
        if path.is_dir():
            path.rename(trash / "entry")
        finished.replace(path)


def record_checksums(path: Path) -> None:
    """Record the checksums of an entry as it is now."""
    _write_checksums(path, _compute_checksums(path, {}, ()))


@contextmanager
def updating_checksums(path: Path, *, but: Collection[str]) -> Iterator[None]:
    """Drop a folder's checksums for the block, and record them anew after it.

    The top-level folders named in `but` get no checksums. A block that is interrupted, or that meets a
    full disk, leaves the entry without any.
    """
    previous = _read_checksums(path) or {}
    _checksum_file(path).unlink(missing_ok=True)
    try:
        yield
    except BuildtoolError:
        _write_checksums(path, _compute_checksums(path, previous, but))
        raise
    _write_checksums(path, _compute_checksums(path, previous, but))


def has_checksums(path: Path) -> bool:
    """Return whether checksums were recorded for an entry."""
    return _checksum_file(path).exists()


def is_intact(path: Path) -> bool:
    """Return whether an entry exists, has checksums and matches them. Use this for what is quickly made again."""
    return path.exists() and _read_checksums(path) is not None and not is_damaged(path)


def is_present(path: Path) -> bool:
    """Return whether an entry exists and is not known to be damaged. Use this for what is slow to make again."""
    return path.exists() and not is_damaged(path)


def is_damaged(path: Path) -> bool:
    """Return whether an entry differs from its checksums, and tell the user if so.

    An entry without checksums, such as one made by release 0.1.0, is trusted.
    """
    recorded = _read_checksums(path)
    if not recorded or not path.exists():
        return False
    current: _Checksums = {}
    for name, expected in recorded.items():
        file = os.path.normpath(os.path.join(path, name))
        try:
            current[name] = _compute_checksum(file, expected)
        except OSError:
            current[name] = _UNREADABLE
        if current[name].content != expected.content:
            events.note(f"{file} is damaged or missing, so {path.name} is not used as it is.")
            return True
    # Only the times can differ here, as after a copy. Recording them saves reading the files next time.
    if current != recorded:
        _write_checksums(path, current)
    return False


def _compute_checksums(path: Path, previous: _Checksums, skipped_folders: Collection[str]) -> _Checksums:
    """Return the checksums of an entry's files, reusing those in `previous` for files that are unchanged."""
    files = {os.path.relpath(file, path): file for file in _list_files(path, skipped_folders)}
    return {name: _compute_checksum(file, previous.get(name)) for name, file in files.items()}


def _list_files(path: Path, skipped_folders: Collection[str]) -> Iterator[str]:
    """Yield the files and symbolic links of an entry."""
    if not path.is_dir():
        yield str(path)
    for folder, subfolders, file_names in os.walk(path):
        if folder == str(path):
            subfolders[:] = set(subfolders).difference(skipped_folders)
        links_to_folders = [name for name in subfolders if os.path.islink(os.path.join(folder, name))]
        for name in (*file_names, *links_to_folders):
            yield os.path.join(folder, name)


def _compute_checksum(file: str, previous: _Checksum | None) -> _Checksum:
    """Return a file's checksum. The file is read only if its size or time differs from `previous`."""
    stat = os.lstat(file)
    if previous and previous.size == stat.st_size and previous.modified_ns == stat.st_mtime_ns:
        return previous
    content = os.readlink(file) if os.path.islink(file) else store.compute_sha256(Path(file))
    return _Checksum(stat.st_size, stat.st_mtime_ns, content)


def _checksum_file(path: Path) -> Path:
    """Return the file that holds an entry's checksums. Its name survives a move of the state folder."""
    relative_path = os.path.relpath(path, store.home())
    return store.make_folder("seals") / store.digest_json(relative_path)[:32]


def _read_checksums(path: Path) -> _Checksums | None:
    document = versioned.read_versioned_json(_checksum_file(path), _FORMAT)
    if document is None:
        return None
    return {name: _Checksum(*fields) for name, fields in document["files"].items()}


def _write_checksums(path: Path, checksums: _Checksums) -> None:
    store.write_json(_checksum_file(path), {"format": _FORMAT, "files": checksums})
