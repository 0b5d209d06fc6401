"""A folder of installed builds: versions/NAME for each, and the link `current`, which switches in one step."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from buildtool import events, store
from buildtool.errors import PublishError
from buildtool.release import manifest

INSTALL_VERSION = 1
_STATE = "install.json"


class _State(manifest.Shape):
    previous: dict[manifest.FileName, manifest.FileName]  # for each version, the one that it replaced


@dataclass(frozen=True)
class Prefix:
    path: Path

    @classmethod
    def at(cls, given: Path | None) -> "Prefix":
        import platformdirs

        return cls(
            Path(os.path.abspath(os.path.expanduser(given or platformdirs.user_data_path("buildtool"))))
        )

    @property
    def link(self) -> Path:
        return self.path / "current"

    @property
    def current(self) -> str | None:
        return Path(os.readlink(self.link)).name if self.link.is_symlink() else None

    def version(self, name: str) -> Path:
        return self.path / "versions" / name

    def versions(self) -> list[str]:
        return sorted(path.name for path in self.path.glob("versions/[!.]*"))

    def require_current(self) -> str:
        if self.current is None:
            raise PublishError(
                f"Nothing is installed in {self.path}.", "Run `buildtool install` first, or check --prefix."
            )
        return self.current

    def previous(self) -> dict[str, str]:
        path = self.path / _STATE
        if not path.exists():
            return {}
        return dict(manifest.parse(path.read_bytes(), str(path), _State, INSTALL_VERSION)["previous"])

    @contextmanager
    def writing(self) -> Iterator[None]:
        from filelock import FileLock, Timeout

        try:
            (self.path / "versions").mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / ".lock")
            try:
                lock.acquire(timeout=0.5)
            except Timeout:
                events.note(f"Waiting for another run that is using {self.path}.")
                lock.acquire()
            try:
                if os.path.lexists(self.link) and not self.link.is_symlink():
                    raise PublishError(
                        f"{self.link} is not a link of ours.", "Move it, or use another --prefix."
                    )
                self._tidy()
                yield
            finally:
                self._tidy()
                lock.release()
        except OSError as error:
            raise PublishError(
                f"Can't write in {self.path}: {error.strerror}.",
                "Give --prefix a writable folder with free space.",
            ) from error

    def _tidy(self) -> None:
        for path in self.path.glob("*/.buildtool-*"):
            shutil.rmtree(path, ignore_errors=True)
        for path in (*self.path.glob(".current.*.partial"), *self.path.glob(f".{_STATE}.*.partial")):
            path.unlink()

    def staging(self, kind: str) -> Path:
        """A name beside the finished folders of its kind. What is left there is removed."""
        (self.path / kind).mkdir(exist_ok=True)
        return self.path / kind / f".buildtool-{os.urandom(4).hex()}"

    def switch(self, name: str, *, remember: bool) -> None:
        """The way back is written first: by itself it changes nothing."""
        previous = self.previous()
        if remember and self.current not in (None, name):
            previous[name] = str(self.current)
        with store.replacing(self.path / _STATE) as partial, partial.open("w") as file:
            file.write(json.dumps({"format": INSTALL_VERSION, "previous": previous}, indent=2) + "\n")
            file.flush()
            os.fsync(file.fileno())
        with store.replacing(self.link) as partial:
            partial.symlink_to(f"versions/{name}")

    def summary(self) -> dict[str, Any]:
        return {
            "prefix": str(self.path),
            "current": self.current,
            "previous": self.previous().get(self.current or ""),
            "path": str(self.link),
            "versions": self.versions(),
        }
