"""A folder on this machine as a destination."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from buildtool.errors import PublishError
from buildtool.release import stored_formats
from buildtool.state import locks, store


@dataclass(frozen=True)
class FolderDestination:
    """A `Destination` that keeps its files in a folder on this machine."""

    path: Path

    def locate(self, name: str) -> str:
        """Return the path of a file."""
        return str(self.path / name)

    def read(self, name: str) -> bytes | None:
        """Return the content of a small file, or None if there is no such file."""
        if not self.has(name):
            return None
        with (self.path / name).open("rb") as file:
            return file.read(stored_formats.MAX_DOCUMENT_BYTES)

    def fetch(self, name: str, sha256: str | None) -> Path:
        """Return the path of a file in the folder itself. Raises `PublishError` if it doesn't exist."""
        if not self.has(name):
            raise PublishError(
                f"{self.path / name} doesn't exist.",
                "Check the path, or publish it again.",
                id="published-file-missing",
            )
        return self.path / name

    def require_writable(self) -> None:
        """Raise `PublishError` unless the folder can be written to, or can be created."""
        nearest_existing = next(path for path in (self.path, *self.path.parents) if os.path.exists(path))
        if not nearest_existing.is_dir() or not os.access(nearest_existing, os.W_OK):
            raise PublishError(
                f"Can't publish to {self.path}: {nearest_existing} is not a writable folder.",
                "Give --to another folder.",
                id="destination-not-writable",
            )

    @contextmanager
    def lock_for_writing(self) -> Iterator[None]:
        """Create and lock the folder for the block. An `OSError` in the block becomes a `PublishError`."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with locks.folder_lock(self.path) as is_locked:
                # Without the lock, as on some network file systems, a partial file may belong to a live run.
                if is_locked:
                    self._delete_partial_files()
                yield
        except OSError as error:
            raise PublishError(
                f"Can't publish to {self.path}: {error.strerror}.",
                "Give --to a writable folder with free space.",
                id="destination-write-failed",
            ) from error

    def _delete_partial_files(self) -> None:
        """Delete the half-written files that a killed run left, as far as that is allowed."""
        with suppress(OSError):
            for path in self.path.glob(".*.partial"):
                if re.fullmatch(store.PARTIAL_NAME_PATTERN, path.name):
                    path.unlink()

    def require_room(self, names: Sequence[str]) -> None:
        """Do nothing, since a folder holds any number of files."""

    def finish(self) -> None:
        """Do nothing, since each file is public as soon as it is written."""

    def list_names(self) -> list[str]:
        """Return the names of the files, in the order in which they were last modified."""
        files = [path for path in self.path.iterdir() if path.is_file()]
        files.sort(key=lambda path: (path.stat().st_mtime_ns, path.name))
        return [path.name for path in files]

    def has(self, name: str) -> bool:
        """Return whether a file of that name exists."""
        return os.path.isfile(self.path / name)

    def sha256_of(self, name: str) -> str:
        """Read an existing file, and return its hash."""
        return store.compute_sha256(self.path / name)

    def put(self, name: str, file: Path) -> None:
        """Copy a file into the folder, where it appears under `name` in one step."""
        with store.atomic_write(self.path / name) as partial:
            shutil.copyfile(file, partial)

    def delete(self, name: str) -> None:
        """Delete a file, if it exists."""
        (self.path / name).unlink(missing_ok=True)
