"""A folder on this machine."""

import fcntl
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from buildtool import store
from buildtool.errors import PublishError
from buildtool.release import manifest


@dataclass(frozen=True)
class Folder:
    path: Path

    def locate(self, name: str) -> str:
        return str(self.path / name)

    def read(self, name: str) -> bytes | None:
        if not self.has(name):
            return None
        with (self.path / name).open("rb") as file:
            return file.read(manifest.MAX_BYTES)

    def fetch(self, name: str, sha256: str | None) -> Path:
        if not self.has(name):
            raise PublishError(f"{self.path / name} doesn't exist.", "Check the path, or publish it again.")
        return self.path / name

    def require_writable(self) -> None:
        nearest = next(path for path in (self.path, *self.path.parents) if os.path.exists(path))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise PublishError(
                f"Can't publish to {self.path}: {nearest} is not a writable folder.", "Give --to another."
            )

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            handle = os.open(self.path, os.O_RDONLY)
            try:
                with suppress(OSError):  # a network file system may lock no folder
                    fcntl.flock(handle, fcntl.LOCK_EX)
                    for path in self.path.glob(".*.partial"):  # of a run that was killed
                        if re.fullmatch(store.PARTIAL_NAME, path.name):
                            path.unlink()
                yield
            finally:
                os.close(handle)
        except OSError as error:
            raise PublishError(
                f"Can't publish to {self.path}: {error.strerror}.",
                "Give --to a writable folder with free space.",
            ) from error

    def require_room(self, names: Sequence[str]) -> None:
        """A folder holds any number of files."""

    def finish(self) -> None:
        """Each file is public as soon as it is written."""

    def names(self) -> list[str]:
        files = [path for path in self.path.iterdir() if path.is_file()]
        return [path.name for path in sorted(files, key=lambda path: (path.stat().st_mtime_ns, path.name))]

    def has(self, name: str) -> bool:
        return os.path.isfile(self.path / name)

    def sha256(self, name: str) -> str:
        return store.sha256_afresh(self.path / name)

    def put(self, name: str, file: Path) -> None:
        with store.replacing(self.path / name) as partial:
            shutil.copyfile(file, partial)
