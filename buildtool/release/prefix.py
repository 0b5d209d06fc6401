"""A folder of installed builds: versions/NAME for each, and the link `current`, which switches in one step."""

import json
import os
import re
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
    history: list[manifest.FileName]  # in the order in which they became current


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
        ours = self.link.is_symlink() and re.fullmatch(r"versions/(\w[\w.+-]*)/?", os.readlink(self.link))
        return ours[1] if ours else None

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

    def history(self) -> list[str]:
        """It ends with the current version: what follows that was rolled back, or never became current."""
        path = self.path / _STATE
        state = manifest.parse(path.read_bytes(), str(path), _State, INSTALL_VERSION) if path.exists() else {}
        names = list(state.get("history", ()))
        while self.current in names and names[-1] != self.current:
            names.pop()
        return names if self.current in names else [*filter(None, [self.current])]

    @property
    def previous(self) -> str | None:
        return next(iter(self.history()[-2:-1]), None)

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
                if os.path.lexists(self.link) and self.current is None:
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
        for kind in ("versions", "runtime", "models"):
            for path in self.path.glob(f"{kind}/.buildtool-{'[0-9a-f]' * 8}"):
                shutil.rmtree(path, ignore_errors=True)
        for path in (*self.path.glob(".current.*.partial"), *self.path.glob(f".{_STATE}.*.partial")):
            path.unlink()

    def staging(self, kind: str) -> Path:
        """A name beside the finished folders of its kind. What is left there is removed."""
        (self.path / kind).mkdir(exist_ok=True)
        return self.path / kind / f".buildtool-{os.urandom(4).hex()}"

    def switch(self, name: str, *, remember: bool) -> None:
        """The way back is written first: by itself it changes nothing."""
        history = self.history() + [name] * (remember and name != self.current)
        with store.replacing(self.path / _STATE) as partial, partial.open("w") as file:
            file.write(json.dumps({"format": INSTALL_VERSION, "history": history}, indent=2) + "\n")
            file.flush()
            os.fsync(file.fileno())
        with store.replacing(self.link) as partial:
            partial.symlink_to(f"versions/{name}")

    def summary(self) -> dict[str, Any]:
        return {
            "prefix": str(self.path),
            "current": self.current,
            "previous": self.previous,
            "path": str(self.link),
            "versions": self.versions(),
        }
