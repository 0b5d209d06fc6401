"""A folder of installed builds: versions/NAME for each, and the link `current`, which switches in one step."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from buildtool import events, store
from buildtool.document import Document, Json
from buildtool.errors import PublishError
from buildtool.release import manifest, record
from buildtool.release.record import Record

INSTALL_VERSION = 1
_STATE = "install.json"
RECORD_NAME = "published.json"  # in a version's folder


class _State(Document):
    format: int
    history: tuple[manifest.FileName, ...]  # in the order in which they became current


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

    def record(self, name: str) -> Record | None:
        """What was published beside a version's archive."""
        path = self.version(name) / RECORD_NAME
        return record.parse(path.read_bytes(), str(path)) if path.is_file() else None

    def files_added_to(self, name: str) -> list[str]:
        """Return the files in a version's folder that installing it did not put there."""
        folder = self.version(name)
        installed = {RECORD_NAME}
        with suppress(PublishError, OSError):  # without its manifest, no file is known to be ours
            build = manifest.parse((folder / manifest.FILE_NAME).read_bytes(), name, manifest.Manifest)
            installed.update(build.file_names())
            installed.update(link for link in build.requires.cuda_libraries if (folder / link).is_symlink())
        files = [path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()]
        return sorted({str(path.relative_to(folder)) for path in files} - installed)

    def history(self) -> list[str]:
        """The versions in the order in which they became current, up to the current one."""
        path, names = self.path / _STATE, []
        if path.exists():
            names = list(manifest.parse(path.read_bytes(), str(path), _State, INSTALL_VERSION).history)
        if self.current not in names:
            return [self.current] if self.current else []
        while names[-1] != self.current:  # rolled back, or never made current
            names.pop()
        return names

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
        """Make a version current. The history is written first, since by itself it changes nothing."""
        history = self.history()
        if remember and name != self.current:
            history.append(name)
        with store.replacing(self.path / _STATE) as partial, partial.open("w") as file:
            file.write(_State(format=INSTALL_VERSION, history=tuple(history)).to_text())
            file.flush()
            os.fsync(file.fileno())
        store.link(self.link, f"versions/{name}")

    def summary(self) -> Json:
        return {
            "prefix": str(self.path),
            "current": self.current,
            "previous": self.previous,
            "path": str(self.link),
            "versions": self.versions(),
        }
