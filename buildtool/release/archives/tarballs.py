"""Packing and unpacking .tar.gz archives. The same files always pack to the same bytes."""

import gzip
import io
import os
import shutil
import tarfile
import zlib
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import IO

from buildtool.builder.build_store import StoredBuild
from buildtool.errors import PublishError
from buildtool.formats import byte_sizes
from buildtool.privacy import redaction
from buildtool.release.archives import build_manifests
from buildtool.release.archives.build_manifests import BuildManifest
from buildtool.state import store

SUFFIX = ".tar.gz"
MAX_BYTES = 32 * 2**30  # packed or unpacked
MAX_ENTRIES = 10_000

# The header has no file name and no time. It is compared separately, since gzip's checksum doesn't cover it.
_GZIP_HEADER = bytes.fromhex("1f8b0800 00000000 00ff")
# The only folders of an archive, as path parts below its top folder.
_FOLDERS = ((), ("licenses",))


def pack_build(path: Path, built: StoredBuild, build_manifest: BuildManifest) -> None:
    """Write an archive with a build's programs, their libraries, the licences and the manifest.

    Raises `PublishError` if a file has changed since it was built, or holds a secret.
    """
    files: dict[str, Path | bytes] = {build_manifests.FILE_NAME: build_manifest.to_text().encode()}
    for name, sha256 in built.files.items():
        file = built.bin_dir / name
        if store.compute_sha256(file) != sha256:
            raise PublishError(
                f"{file} has changed since it was verified.",
                "Run the command again to rebuild it.",
                id="build-changed-before-packing",
            )
        _require_no_secret(file, built.record.options)
        files[name] = file
    for name in build_manifest.licenses:
        files[f"licenses/{name}"] = built.folder / "licenses" / name
    pack_files(path, build_manifest.name, files, build_manifest.links)


def _require_no_secret(path: Path, cmake_options: Mapping[str, str]) -> None:
    """Refuse a file into which the value of a secret CMake option was compiled."""
    for name, value in cmake_options.items():
        # Any program may hold a short value or a plain word by chance.
        is_distinctive = len(value) >= 8 and not value.isalpha()
        if redaction.is_secret_name(name) and is_distinctive and value.encode() in path.read_bytes():
            raise PublishError(
                f"Nothing is published, since {path.name} holds the value of the CMake option {name}.",
                "Have the program read the secret when it runs. If it is no secret, rename the option.",
                id="secret-compiled-in",
            )


def pack_files(
    path: Path, top_folder: str, files: Mapping[str, Path | bytes], links: Mapping[str, str]
) -> None:
    """Write an archive whose single top folder holds these files and symbolic links.

    `files` gives the content or the path for each name, and `links` gives the target for each name.
    """

    def make_header(
        name: str, mode: int, size: int = 0, entry_type: bytes = tarfile.REGTYPE, link_target: str = ""
    ) -> tarfile.TarInfo:
        header = tarfile.TarInfo(f"{top_folder}/{name}".rstrip("/"))
        header.mode = mode
        header.size = size
        header.type = entry_type
        header.linkname = link_target
        return header

    with (
        path.open("wb") as packed_file,
        gzip.GzipFile(filename="", mode="wb", compresslevel=6, fileobj=packed_file, mtime=0) as gzip_stream,
        tarfile.open(fileobj=gzip_stream, mode="w", format=tarfile.GNU_FORMAT) as tar,
    ):
        for folder in ("", "licenses"):
            tar.addfile(make_header(folder, 0o755, entry_type=tarfile.DIRTYPE))
        for name, file in sorted(files.items()):
            if isinstance(file, bytes):
                tar.addfile(make_header(name, 0o644, len(file)), io.BytesIO(file))
                continue
            with file.open("rb") as content:
                status = file.stat()
                tar.addfile(make_header(name, _normalize_mode(status.st_mode), status.st_size), content)
        for name, target in sorted(links.items()):
            tar.addfile(make_header(name, 0o777, entry_type=tarfile.SYMTYPE, link_target=target))


def _normalize_mode(mode: int) -> int:
    """Return 755 for a file that its owner may execute, and 644 for any other."""
    return 0o755 if mode & 0o100 else 0o644


def unpack(path: Path, folder: Path, what: str) -> None:
    """Unpack the content of an archive's top folder into the new `folder`. `what` names the archive in errors.

    Raises `PublishError` if the archive is damaged, or holds anything that `pack_files` doesn't write.
    """
    (folder / "licenses").mkdir(parents=True)
    try:
        with path.open("rb") as packed_file, gzip.GzipFile(fileobj=packed_file) as gzip_stream:
            if packed_file.read(len(_GZIP_HEADER)) != _GZIP_HEADER:
                raise ValueError("its gzip header is not the one that buildtool writes")
            packed_file.seek(0)
            with tarfile.open(fileobj=gzip_stream, mode="r|") as tar:
                _extract_members(tar, folder)
            # Reading to the end also makes gzip compare the stream's checksum.
            padding = gzip_stream.read(2**20)
            if padding.strip(b"\0") or gzip_stream.read(1):
                raise ValueError("something follows its last file")
    except (ValueError, EOFError, FileExistsError, tarfile.TarError, zlib.error, gzip.BadGzipFile) as error:
        raise PublishError(
            f"{what} is damaged, or not an archive that buildtool packed: {error}.",
            "Fetch it again.",
            id="release-archive-damaged",
        ) from error


def _extract_members(tar: tarfile.TarFile, folder: Path) -> None:
    """Extract every member into `folder`. Raises `ValueError` if the archive is too large."""
    total_bytes = 0
    for count, member in enumerate(tar):
        total_bytes += member.size
        if count >= MAX_ENTRIES or total_bytes > MAX_BYTES:
            raise ValueError(
                f"it is past the limit of {MAX_ENTRIES:,} files or {byte_sizes.format_size(MAX_BYTES)}"
            )
        _extract_member(tar, member, folder)


def _extract_member(tar: tarfile.TarFile, member: tarfile.TarInfo, folder: Path) -> None:
    """Extract a plain file, or a link to a file in the same folder. Raises `ValueError` for any other member."""
    path_parts = PurePosixPath(member.name).parts[1:]
    if member.isdir() and path_parts in _FOLDERS:
        return
    is_path_allowed = bool(path_parts) and path_parts[:-1] in _FOLDERS and ".." not in path_parts
    if is_path_allowed:
        path = folder.joinpath(*path_parts)
        if member.issym() and "/" not in member.linkname and member.linkname.strip("."):
            path.symlink_to(member.linkname)
            return
        content = tar.extractfile(member) if member.isreg() else None
        if content:
            _write_new_file(path, content, _normalize_mode(member.mode))
            return
    raise ValueError(f"the entry {member.name!r} is not allowed in it")


def _write_new_file(path: Path, content: IO[bytes], mode: int) -> None:
    """Write a file that must not exist yet, and flush it to the disk."""
    with path.open("xb") as file:
        shutil.copyfileobj(content, file, 2**20)
        os.fchmod(file.fileno(), mode)
        file.flush()
        os.fsync(file.fileno())
