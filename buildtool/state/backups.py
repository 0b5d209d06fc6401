"""Copies of the user's files, made in the state folder before buildtool replaces or removes them."""

import shutil
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from buildtool import events
from buildtool.state import integrity, store


def back_up(paths: Iterable[Path]) -> dict[Path, Path]:
    """Copy the files among `paths` into a new backup folder, and return the path of each file's copy."""
    files = [path for path in paths if path.is_file()]
    if not files:
        return {}
    timestamp = time.strftime("%Y%m%d-%H%M%S-")
    folder = Path(tempfile.mkdtemp(prefix=timestamp, dir=store.make_folder("backups")))
    copies = {}
    for number, path in enumerate(files, 1):
        copies[path] = folder / f"{number}-{path.parent.name}-{path.name}"
    for path, copy in copies.items():
        shutil.copy(path, copy)
        integrity.record_checksums(copy)
    events.note(f"The files that are replaced or removed are kept in {folder}.")
    return copies


def write_generated_file(path: Path, content: bytes) -> None:
    """Write a generated file, such as a report, atomically and through any symbolic link.

    An existing file is backed up first, unless it is exactly what buildtool last wrote there.
    """
    path = path.resolve()
    if path.is_file() and store.compute_sha256(path) != store.read_memo("output", str(path)):
        back_up([path])
    with store.atomic_write(path) as partial:
        partial.write_bytes(content)
    store.write_memo(store.compute_sha256(path), "output", str(path))
