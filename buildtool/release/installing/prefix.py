"""The folder that releases are installed in.

Each build lies in versions/BUILD. Each release is a manifest in releases/, beside a link to its build's folder, and
the link `current` switches between those links in one step. The folders runtime/ and models/ hold the CUDA libraries
and the models that must outlast the state folder, and services/ has a folder for each service.

An earlier buildtool kept one manifest in the build's folder, and linked `current` to that folder. Such a build is
read as the release that its manifest describes. A build with no manifest is a release under its own name.
"""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from buildtool import events
from buildtool.errors import PublishError
from buildtool.formats.document import Document
from buildtool.release import stored_formats
from buildtool.release.archives import build_manifests, release_manifests
from buildtool.release.archives.build_manifests import BuildManifest, FileName
from buildtool.release.archives.release_manifests import ReleaseManifest
from buildtool.state import locks, store

_EARLIER_MANIFEST_NAME = "published.json"
_STATE_NAME = "install.json"
_SHARED_FOLDERS = ("versions", "runtime", "models")

_State = TypeVar("_State", bound=Document)


class _InstallState(Document):
    """The content of install.json."""

    format: int
    history: tuple[FileName, ...]  # the releases, in the order in which they became current


def read_state_file(path: Path, model: type[_State], newest_format: int) -> _State | None:
    """Return a JSON file of a prefix, or None if it is missing or damaged.

    Raises `PublishError` if a later buildtool wrote it.
    """
    if not path.is_file():
        return None
    try:
        return stored_formats.parse_document(path.read_bytes(), str(path), model, newest_format)
    except PublishError as error:
        if error.id == stored_formats.LATER_FORMAT_ID:
            raise
        return None


def write_flushed(path: Path, text: str) -> None:
    """Replace a file in one step, with content that has been flushed to the disk."""
    with store.atomic_write(path) as partial, partial.open("wb") as file:
        file.write(os.fsencode(text))
        file.flush()
        os.fsync(file.fileno())


@dataclass(frozen=True)
class InstalledRelease:
    """A release in a prefix."""

    prefix: "InstallPrefix"
    name: str

    @property
    def build_name(self) -> str:
        """The name of the release's build."""
        return release_manifests.build_name_of(self.name)

    @property
    def folder(self) -> Path:
        """The folder of the build's files, which all its releases share."""
        return self.prefix.version_folder(self.build_name)

    @property
    def manifest_path(self) -> Path:
        """Where the release's manifest is written."""
        return self.prefix.path / "releases" / (self.name + release_manifests.SUFFIX)

    def read_manifest(self) -> ReleaseManifest | None:
        """Return the manifest that the release was installed with, or None if it had none or that is damaged."""
        for path in (self.manifest_path, self.folder / _EARLIER_MANIFEST_NAME):
            release_manifest = read_state_file(path, ReleaseManifest, stored_formats.RELEASE_MANIFEST_FORMAT)
            if release_manifest and self.name in (release_manifest.release, self.build_name):
                return release_manifest.with_evidence(())
        return None

    def read_build_manifest(self) -> BuildManifest:
        """Return what the release's build is. Raises `PublishError` if no manifest says so any longer."""
        return self.read_manifest() or self.check_files()

    def check_files(self) -> BuildManifest:
        """Check every file of the build, and return its manifest. Raises `PublishError` if any is damaged."""
        return build_manifests.check_unpacked_build(self.folder, str(self.folder))

    def is_intact(self) -> bool:
        """Return whether every file of the build matches its manifest."""
        try:
            self.check_files()
        except PublishError:
            return False
        return True

    def has_profiles_of(self, other_name: str | None) -> bool:
        """Return whether another release has the same profiles, whatever its build."""
        other = InstalledRelease(self.prefix, other_name or "")
        return self.name.removeprefix(self.build_name) == other.name.removeprefix(other.build_name)

    def has_recipe_of(self, other_name: str) -> bool:
        """Return whether another release is installed, and comes from the same recipe."""
        try:
            other_recipe = InstalledRelease(self.prefix, other_name).read_build_manifest().recipe
        except PublishError:
            return False
        return other_recipe == self.read_build_manifest().recipe


@dataclass(frozen=True)
class InstallPrefix:
    """A folder of installed releases, one of which is current."""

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
        """The path of the link that leads to the folder of the current release's build."""
        return self.path / "current"

    @property
    def current(self) -> str | None:
        """The name of the current release. It is None if there is no link, or buildtool did not make the link."""
        linked_name = self._read_current_link()
        return self.release(linked_name).name if linked_name else None

    def _read_current_link(self) -> str | None:
        if not self.current_link.is_symlink():
            return None
        match = re.fullmatch(r"(?:releases|versions)/(\w[\w.+-]*)/?", os.readlink(self.current_link))
        return match[1] if match else None

    def release(self, name: str) -> InstalledRelease:
        """Return the release of a name. A build that an earlier buildtool installed stands for its release."""
        release = InstalledRelease(self, name)
        release_manifest = release.read_manifest() if name == release.build_name else None
        if release_manifest and release_manifest.name == name:
            return InstalledRelease(self, release_manifest.release)
        return release

    def version_folder(self, build_name: str) -> Path:
        """Return the folder of a build, whether or not it is installed."""
        return self.path / "versions" / build_name

    def list_versions(self) -> list[str]:
        """Return the names of the installed builds, sorted by name."""
        return sorted(path.name for path in self.path.glob("versions/[!.]*"))

    def list_releases(self) -> list[str]:
        """Return the names of the installed releases, sorted by name."""
        names: set[str] = set()
        for build_name in self.list_versions():
            manifest_paths = self.path.glob(f"releases/{build_name}-p*{release_manifests.SUFFIX}")
            own_names = {path.name.removesuffix(release_manifests.SUFFIX) for path in manifest_paths}
            earlier_name = self.release(build_name).name
            if earlier_name != build_name or not own_names:
                own_names.add(earlier_name)
            names |= own_names
        return sorted(names)

    def require_current(self) -> InstalledRelease:
        """Return the current release. Raises `PublishError` if nothing is installed."""
        current = self.current
        if current is None:
            raise PublishError(
                f"Nothing is installed in {self.path}.",
                "Run `buildtool deploy` or `buildtool install ARCHIVE` first, or check --prefix.",
                id="nothing-installed",
            )
        return InstalledRelease(self, current)

    def make_shared_folders(self) -> list[Path]:
        """Return the folders in which any release's programs, libraries and models lie, and create them."""
        folders = [self.path / name for name in _SHARED_FOLDERS]
        with self.lock_for_writing():
            for folder in folders:
                folder.mkdir(exist_ok=True)
        return folders

    def list_user_files(self, name: str) -> list[str]:
        """Return the files in a version's folder that installing it did not put there."""
        folder = self.version_folder(name)
        installed_names = {_EARLIER_MANIFEST_NAME}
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
        """Return the releases in the order in which they became current, ending with the current release.

        If install.json is damaged, that is the only one. Raises `PublishError` if a later buildtool wrote it.
        """
        state = read_state_file(self.path / _STATE_NAME, _InstallState, stored_formats.INSTALL_FORMAT)
        names = [self.release(name).name for name in (state.history if state else ())]
        current = self.current
        if current not in names:
            return [current] if current else []
        # The releases after the current one were rolled back, or never became current.
        while names[-1] != current:
            names.pop()
        return names

    def repair_history(self) -> None:
        """Write a damaged install.json anew, and say what that forgets. The caller holds the lock.

        Raises `PublishError` if a later buildtool wrote it, so call this before anything changes.
        """
        path = self.path / _STATE_NAME
        if path.exists() and not read_state_file(path, _InstallState, stored_formats.INSTALL_FORMAT):
            events.warn(
                f"{path} was damaged, so only `rollback --to` can reach a release before {self.current}."
            )
            self._write_history(self.read_history())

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
                    self._give_folders_to_owner()
        except OSError as error:
            raise PublishError(
                f"Can't write in {self.path}: {error.strerror}.",
                "Give --prefix a writable folder with free space.",
                id="prefix-write-failed",
            ) from error

    def _refuse_foreign_link(self) -> None:
        """Raise `PublishError` if `current` is a file, a folder or a link of the user's."""
        if os.path.lexists(self.current_link) and self._read_current_link() is None:
            raise PublishError(
                f"{self.current_link} exists, and is not a link that buildtool made.",
                "Move it, or use another --prefix.",
                id="prefix-link-foreign",
            )

    def _delete_unfinished_files(self) -> None:
        """Delete the staging folders and the half-written files of this run or of a killed run."""
        staging_pattern = ".buildtool-" + "[0-9a-f]" * 8
        for subfolder in _SHARED_FOLDERS:
            for path in self.path.glob(f"{subfolder}/{staging_pattern}"):
                shutil.rmtree(path, ignore_errors=True)
        half_written = (".current", f".{_STATE_NAME}", ".update.json", "releases/.*")
        for pattern in (*half_written, "services/*/.current", "services/*/.update.json"):
            for path in self.path.glob(f"{pattern}.*.partial"):
                path.unlink()

    def _give_folders_to_owner(self) -> None:
        """Give the folders and locks that root has made to the prefix's owner, whose timer has to write there."""
        owner = self.path.stat()
        if os.geteuid() != 0 or owner.st_uid == 0:
            return
        for folder, subfolders, files, descriptor in os.fwalk(self.path):
            if Path(folder) == self.path:
                subfolders[:] = set(subfolders) & {*_SHARED_FOLDERS, "releases", "services"}
            if os.fstat(descriptor).st_uid == 0:
                os.fchown(descriptor, owner.st_uid, owner.st_gid)
            for name in set(files) & {".lock", ".update.lock"}:
                # A second name could be that of any file of root's.
                if os.stat(name, dir_fd=descriptor, follow_symlinks=False).st_nlink == 1:
                    os.chown(name, owner.st_uid, owner.st_gid, dir_fd=descriptor, follow_symlinks=False)

    def new_staging_path(self, subfolder: str) -> Path:
        """Return an unused path in versions/, runtime/ or models/, at which to prepare a folder.

        Whatever is still at that path when `lock_for_writing` ends is deleted.
        """
        (self.path / subfolder).mkdir(exist_ok=True)
        return self.path / subfolder / f".buildtool-{os.urandom(4).hex()}"

    def switch_to(self, name: str, *, remember: bool) -> None:
        """Make a release current. With `remember`, it is added to the history, so that it can be rolled back."""
        history = self.read_history()
        if remember and name != self.current:
            history.append(name)
        # The history and the release's link are written first, since by themselves they change nothing.
        self._write_history(history)
        (self.path / "releases").mkdir(exist_ok=True)
        store.atomic_symlink(
            self.path / "releases" / name, f"../versions/{release_manifests.build_name_of(name)}"
        )
        store.atomic_symlink(self.current_link, f"releases/{name}")

    def _write_history(self, history: list[str]) -> None:
        state = _InstallState(format=stored_formats.INSTALL_FORMAT, history=tuple(history))
        write_flushed(self.path / _STATE_NAME, state.to_text())
