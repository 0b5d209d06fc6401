"""The folder that builds are installed in.

Each build lies in versions/NAME, and the link `current` switches between them in one step. The folders runtime/
and models/ hold the CUDA libraries and the models that must outlast the state folder.
"""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from buildtool.errors import PublishError
from buildtool.formats.document import Document, Json
from buildtool.release import stored_formats
from buildtool.release.archives import build_manifests, release_manifests
from buildtool.release.archives.build_manifests import FileName
from buildtool.release.archives.release_manifests import ReleaseManifest
from buildtool.state import locks, store

# The copy of a build's release manifest, in the folder of its version.
RELEASE_MANIFEST_NAME = "published.json"

_STATE_NAME = "install.json"


class _InstallState(Document):
    """The content of install.json."""

    format: int
    history: tuple[FileName, ...]  # the versions, in the order in which they became current


@dataclass(frozen=True)
class InstallPrefix:
    """A folder of installed builds, one of which is current."""

    path: Path

    @classmethod
    def from_option(cls, path: Path | None) -> "InstallPrefix":
        """Return the prefix at a path, or the default prefix in the user's data folder if the path is None."""
        import platformdirs

        if path is None:
            path = platformdirs.user_data_path("buildtool")
        return cls(Path(os.path.abspath(os.path.expanduser(path))))

    @property
    def current_link(self) -> Path:
        """The path of the link that leads to the current version's folder."""
        return self.path / "current"

    @property
    def current(self) -> str | None:
        """The name of the current version. It is None if there is no link, or buildtool did not make the link."""
        if not self.current_link.is_symlink():
            return None
        match = re.fullmatch(r"versions/(\w[\w.+-]*)/?", os.readlink(self.current_link))
        return match[1] if match else None

    @property
    def previous(self) -> str | None:
        """The name of the version that the current version replaced, if any."""
        history = self.read_history()
        return history[-2] if len(history) >= 2 else None

    def version_folder(self, name: str) -> Path:
        """Return the folder of a version, whether or not it is installed."""
        return self.path / "versions" / name

    def list_versions(self) -> list[str]:
        """Return the names of the installed versions, sorted by name."""
        return sorted(path.name for path in self.path.glob("versions/[!.]*"))

    def require_current(self) -> str:
        """Return the name of the current version. Raises `PublishError` if nothing is installed."""
        if self.current is None:
            raise PublishError(
                f"Nothing is installed in {self.path}.",
                "Run `buildtool install` first, or check --prefix.",
                id="nothing-installed",
            )
        return self.current

    def read_release_manifest(self, name: str) -> ReleaseManifest | None:
        """Return the release manifest that a version was installed with, or None if it had none."""
        path = self.version_folder(name) / RELEASE_MANIFEST_NAME
        if not path.is_file():
            return None
        return release_manifests.parse_release_manifest(path.read_bytes(), str(path))

    def list_user_files(self, name: str) -> list[str]:
        """Return the files in a version's folder that installing it did not put there."""
        folder = self.version_folder(name)
        installed_names = {RELEASE_MANIFEST_NAME}
        # If the build manifest can't be read, every other file counts as the user's.
        with suppress(PublishError, OSError):
            build_manifest = build_manifests.parse_build_manifest(
                (folder / build_manifests.FILE_NAME).read_bytes(), name
            )
            installed_names.update(build_manifest.file_names())
            for library in build_manifest.requires.cuda_libraries:
                if (folder / library).is_symlink():
                    installed_names.add(library)
        files = [path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()]
        present_names = {str(path.relative_to(folder)) for path in files}
        return sorted(present_names - installed_names)

    def read_history(self) -> list[str]:
        """Return the versions in the order in which they became current, ending with the current version.

        Raises `PublishError` if install.json is damaged, or comes from a newer release of buildtool.
        """
        state_path = self.path / _STATE_NAME
        names = []
        if state_path.exists():
            state = stored_formats.parse_document(
                state_path.read_bytes(), str(state_path), _InstallState, stored_formats.INSTALL_FORMAT
            )
            names = list(state.history)
        current = self.current
        if current not in names:
            return [current] if current else []
        # The versions after the current one were rolled back, or never became current.
        while names[-1] != current:
            names.pop()
        return names

    @contextmanager
    def lock_for_writing(self) -> Iterator[None]:
        """Create and lock the prefix for the block, and delete unfinished files before and after it.

        An `OSError` in the block becomes a `PublishError`.
        """
        try:
            (self.path / "versions").mkdir(parents=True, exist_ok=True)
            with locks.exclusive_lock(self.path / ".lock", str(self.path)):
                try:
                    self._refuse_foreign_link()
                    self._delete_unfinished_files()
                    yield
                finally:
                    self._delete_unfinished_files()
        except OSError as error:
            raise PublishError(
                f"Can't write in {self.path}: {error.strerror}.",
                "Give --prefix a writable folder with free space.",
                id="prefix-write-failed",
            ) from error

    def _refuse_foreign_link(self) -> None:
        """Raise `PublishError` if `current` is a file, a folder or a link of the user's."""
        if os.path.lexists(self.current_link) and self.current is None:
            raise PublishError(
                f"{self.current_link} exists, and is not a link that buildtool made.",
                "Move it, or use another --prefix.",
                id="prefix-link-foreign",
            )

    def _delete_unfinished_files(self) -> None:
        """Delete the staging folders and the half-written files of this run or of a killed run."""
        staging_pattern = ".buildtool-" + "[0-9a-f]" * 8
        for subfolder in ("versions", "runtime", "models"):
            for path in self.path.glob(f"{subfolder}/{staging_pattern}"):
                shutil.rmtree(path, ignore_errors=True)
        for path in (*self.path.glob(".current.*.partial"), *self.path.glob(f".{_STATE_NAME}.*.partial")):
            path.unlink()

    def new_staging_path(self, subfolder: str) -> Path:
        """Return an unused path in versions/, runtime/ or models/, at which to prepare a folder.

        Whatever is still at that path when `lock_for_writing` ends is deleted.
        """
        (self.path / subfolder).mkdir(exist_ok=True)
        return self.path / subfolder / f".buildtool-{os.urandom(4).hex()}"

    def switch_to(self, name: str, *, remember: bool) -> None:
        """Make a version current. With `remember`, it is added to the history, so that it can be rolled back."""
        history = self.read_history()
        if remember and name != self.current:
            history.append(name)
        # The history is written before the link, since the history by itself changes nothing.
        state = _InstallState(format=stored_formats.INSTALL_FORMAT, history=tuple(history))
        self.write_state_file(_STATE_NAME, state)
        store.atomic_symlink(self.current_link, f"versions/{name}")

    def write_state_file(self, file_name: str, state: Document) -> None:
        """Replace a JSON file of the prefix in one step, with content that has been flushed to the disk."""
        with store.atomic_write(self.path / file_name) as partial, partial.open("w") as file:
            file.write(state.to_text())
            file.flush()
            os.fsync(file.fileno())

    def summary(self) -> Json:
        """Return the keys that describe the prefix in a command's JSON output."""
        return {
            "prefix": str(self.path),
            "current": self.current,
            "previous": self.previous,
            "path": str(self.current_link),
            "versions": self.list_versions(),
        }
