"""Checks a tarball of source code, and turns it into a commit without ever unpacking it."""

import os
import posixpath
import shutil
import tarfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO

from buildtool import events
from buildtool.errors import SourceError
from buildtool.net import download, pypi
from buildtool.privacy.redaction import redact
from buildtool.recipe import recipe_paths
from buildtool.recipe.schema import PYPI_PREFIX
from buildtool.source.gitstore import GitStore
from buildtool.state import store

MAX_BYTES = 2 * 2**30  # packed, and unpacked
MAX_FILES = 200_000


class _UnusableArchive(Exception):
    """The archive is refused. The text says why, as a clause of the error's message."""


def import_as_commit(git: GitStore, location: str, sha256: str, subdir: str | None = None) -> str:
    """Return a commit with the files of the tarball, or of one folder of it. It is the same on every machine.

    `location` is a path, a URL or a release on PyPI.
    """
    memo_key = ("archive", sha256, subdir) if subdir else ("archive", sha256)
    cached_commit: str | None = git.read_memo(*memo_key)
    if cached_commit:
        return cached_commit
    try:
        with store.scratch_folder("archive") as scratch:
            tarball = _obtain_tarball(location, sha256, scratch)
            actual_sha256 = store.cached_sha256(tarball)
            if actual_sha256 != sha256:
                raise _UnusableArchive(
                    f"it has the wrong sha256: {actual_sha256}, where the recipe says {sha256}"
                )
            with events.step(f"Read {tarball.name}"):
                tree = _import_tree(git, tarball, subdir)
                commit = git.make_commit(tree, [], f"Archive with sha256 {sha256}")
    except (download.DownloadError, _UnusableArchive) as error:
        raise _archive_error(location, str(error)) from error
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise _archive_error(location, "it is not a whole tar archive") from error
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise _archive_error(location, str(error.strerror)) from error
    git.pin_commit(commit)
    git.write_memo(commit, *memo_key)
    return commit


def _obtain_tarball(location: str, sha256: str, scratch: Path) -> Path:
    """Return the tarball's path, after downloading it if it is not a local file."""
    if location.startswith(PYPI_PREFIX):
        release = location.removeprefix(PYPI_PREFIX)
        with events.step(f"Download the source distribution {release}"):
            return pypi.download_sdist(release, sha256, scratch)
    if recipe_paths.is_url(location):
        return download.fetch_file(location, sha256, limit=MAX_BYTES)
    return Path(location)


def _archive_error(location: str, reason: str) -> SourceError:
    return SourceError(
        f"Can't use the archive {redact(location)}: {reason}.",
        "Check source.archive and source.sha256.",
        id="source-archive-unusable",
    )


def _checked_members(tar: tarfile.TarFile) -> Iterator[tuple[str, tarfile.TarInfo]]:
    """Yield each file and link with its normalized path. An archive that is too large or unsafe is refused."""
    total_size = 0
    for count, member in enumerate(tar):
        total_size += member.size
        if total_size > MAX_BYTES or count >= MAX_FILES:
            raise _UnusableArchive(f"it is past the limit of 2 GiB or {MAX_FILES:,} files")
        if member.name.startswith("/") or ".." in member.name.split("/"):
            raise _UnusableArchive(f"the path '{member.name}' leaves its folder")
        path = posixpath.normpath(member.name)
        is_git_metadata = ".git" in path.lower().split("/")
        is_macos_metadata = posixpath.basename(path).startswith("._")
        if is_git_metadata or is_macos_metadata:
            continue
        if member.isfile() or member.issym() or member.islnk():
            yield path, member


def _find_tree_prefix(names: Collection[str], subdir: str | None) -> str:
    """Return what the paths of the source tree's files start with in the archive.

    Most archives wrap everything in one folder. `subdir` may be given with that folder or without.
    """
    first_parts = {name.partition("/")[0] for name in names}
    is_wrapped = len(first_parts) == 1 and all("/" in name for name in names)
    wrapper = f"{min(first_parts)}/" if is_wrapped else ""
    if not subdir:
        return wrapper
    for prefix in (f"{wrapper}{subdir}/", f"{subdir}/"):
        if any(name.startswith(prefix) for name in names):
            return prefix

    cmake_folders = [posixpath.dirname(name) for name in names if name.endswith("/CMakeLists.txt")]
    subfolders = [folder.removeprefix(wrapper) for folder in cmake_folders if f"{folder}/" != wrapper]
    shallowest = sorted(subfolders, key=lambda folder: (folder.count("/"), folder))[:3]
    hint = (
        f"These hold a CMakeLists.txt: {', '.join(shallowest)}."
        if shallowest
        else "Correct it, or remove it."
    )
    raise SourceError(
        f"The archive has no folder {subdir}, which source.subdir names.", hint, id="source-subdir-not-found"
    )


def _import_tree(git: GitStore, tarball: Path, subdir: str | None) -> str:
    """Copy the tarball's files into the store with `git fast-import`, and return their tree."""
    with tarfile.open(tarball) as tar, store.scratch_folder("archive") as scratch:
        members = dict(_checked_members(tar))
        if not members:
            raise _UnusableArchive("it holds no file")
        prefix = _find_tree_prefix(members, subdir)
        with (scratch / "stream").open("wb") as stream:
            stream.write(b"commit refs/archive\ncommitter x <x> 0 +0000\ndata 0\n")
            for path, member in members.items():
                if path.startswith(prefix):
                    _write_member(stream, tar, member, path.removeprefix(prefix))
        with git.locked_for_writing():
            git.run("update-ref", "-d", "refs/archive")
            git.run("fast-import", "--quiet", data=scratch / "stream")
            return git.run_for_text("rev-parse", "refs/archive^{tree}")


def _write_member(stream: IO[bytes], tar: tarfile.TarFile, member: tarfile.TarInfo, path: str) -> None:
    """Write the `git fast-import` command that puts a file or a link at `path`."""
    quoted_path = "".join(f"\\{byte:03o}" for byte in os.fsencode(path))
    if member.issym():
        target = posixpath.normpath(posixpath.join(posixpath.dirname(path), member.linkname))
        if target.startswith("/") or target.split("/")[0] == "..":
            raise _UnusableArchive(f"the link '{member.name}' leaves its folder")
        link = os.fsencode(member.linkname)
        stream.write(f'M 120000 inline "{quoted_path}"\ndata {len(link)}\n'.encode() + link + b"\n")
        return
    try:
        content = tar.extractfile(member)
    except KeyError:
        content = None
    if content is None:
        raise _UnusableArchive(f"the link '{member.name}' leads to no file of the archive")
    # A hard link doesn't state the size of the file that it leads to.
    size = content.seek(0, os.SEEK_END) if member.islnk() else member.size
    content.seek(0)
    mode = "100755" if member.mode & 0o100 else "100644"
    stream.write(f'M {mode} inline "{quoted_path}"\ndata {size}\n'.encode())
    shutil.copyfileobj(content, stream)
    stream.write(b"\n")
