"""Packing and unpacking. The same files always pack to the same bytes."""

import gzip
import io
import os
import shutil
import tarfile
import zlib
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from buildtool import store, text
from buildtool.builder.products import Built
from buildtool.errors import PublishError
from buildtool.release import manifest
from buildtool.release.manifest import Manifest

SUFFIX = ".tar.gz"
MAX_BYTES = 32 * 2**30  # packed or unpacked
MAX_ENTRIES = 10_000
_GZIP_HEADER = bytes.fromhex("1f8b0800 00000000 00ff")  # no name and no time; gzip's own checksum skips it


def pack(path: Path, top: str, files: Mapping[str, Path | bytes], links: Mapping[str, str]) -> None:
    def entry(
        name: str, mode: int, size: int = 0, kind: bytes = tarfile.REGTYPE, to: str = ""
    ) -> tarfile.TarInfo:
        info = tarfile.TarInfo(f"{top}/{name}".rstrip("/"))
        info.mode, info.size, info.type, info.linkname = mode, size, kind, to
        return info

    with (
        path.open("wb") as raw,
        gzip.GzipFile("", "wb", 6, raw, mtime=0) as zipped,
        tarfile.open(fileobj=zipped, mode="w", format=tarfile.GNU_FORMAT) as tar,
    ):
        for folder in ("", "licenses"):
            tar.addfile(entry(folder, 0o755, kind=tarfile.DIRTYPE))
        for name, file in sorted(files.items()):
            if isinstance(file, bytes):
                tar.addfile(entry(name, 0o644, len(file)), io.BytesIO(file))
                continue
            with file.open("rb") as content:
                mode = 0o755 if file.stat().st_mode & 0o100 else 0o644
                tar.addfile(entry(name, mode, file.stat().st_size), content)
        for name, to in sorted(links.items()):
            tar.addfile(entry(name, 0o777, kind=tarfile.SYMTYPE, to=to))


def _require_no_secret(path: Path, options: Mapping[str, str]) -> None:
    """Refuse a file into which the value of a secret CMake option was compiled."""
    for name, value in options.items():
        is_distinctive = len(value) >= 8 and not value.isalpha()  # Any program may hold a plain word.
        if text.is_secret(name) and is_distinctive and value.encode() in path.read_bytes():
            raise PublishError(
                f"Nothing is published, since {path.name} holds the value of the CMake option {name}.",
                "Have the program read the secret when it runs. If it is no secret, rename the option.",
            )


def pack_build(path: Path, built: Built, described: Manifest) -> None:
    """Pack one top folder with the programs, their libraries, the licences and the manifest."""
    files: dict[str, Path | bytes] = {manifest.FILE_NAME: described.to_text().encode()}
    for name, sha256 in built.files.items():
        if store.sha256_afresh(built.bin_dir / name) != sha256:
            raise PublishError(
                f"{built.bin_dir / name} has changed since it was verified.",
                "Run the command again to rebuild it.",
            )
        _require_no_secret(built.bin_dir / name, built.record.options)
        files[name] = built.bin_dir / name
    files |= {f"licenses/{name}": built.folder / "licenses" / name for name in described.licenses}
    pack(path, described.name, files, described.links)


def unpack(path: Path, folder: Path, what: str) -> None:
    """Put what the top folder holds into the new `folder`. Only what `pack` can write is taken."""
    (folder / "licenses").mkdir(parents=True)
    try:
        with path.open("rb") as raw, gzip.GzipFile(fileobj=raw) as zipped:
            if raw.read(len(_GZIP_HEADER)) != _GZIP_HEADER:
                raise ValueError("it doesn't start as our archives do")
            raw.seek(0)
            with tarfile.open(fileobj=zipped, mode="r|") as tar:
                _extract(tar, folder)
            if zipped.read(2**20).strip(b"\0") or zipped.read(1):  # which also checks the stream's checksum
                raise ValueError("something follows its last file")
    except (ValueError, EOFError, FileExistsError, tarfile.TarError, zlib.error, gzip.BadGzipFile) as error:
        raise PublishError(
            f"{what} is damaged, or not an archive that buildtool packed: {error}.", "Fetch it again."
        ) from error


def _extract(tar: tarfile.TarFile, folder: Path) -> None:
    size = 0
    for count, member in enumerate(tar):
        inside = PurePosixPath(member.name).parts[1:]
        size += member.size
        if count >= MAX_ENTRIES or size > MAX_BYTES:
            raise ValueError(f"it is past the limit of {MAX_ENTRIES:,} files or {text.show_size(MAX_BYTES)}")
        if member.isdir() and inside in ((), ("licenses",)):
            continue
        placed = inside and inside[:-1] in ((), ("licenses",)) and ".." not in inside
        if placed and member.issym() and "/" not in member.linkname and member.linkname.strip("."):
            folder.joinpath(*inside).symlink_to(member.linkname)
        elif placed and member.isreg() and (content := tar.extractfile(member)):
            with folder.joinpath(*inside).open("xb") as file:
                shutil.copyfileobj(content, file, 2**20)
                os.fchmod(file.fileno(), 0o755 if member.mode & 0o100 else 0o644)
                file.flush()
                os.fsync(file.fileno())
        else:
            raise ValueError(f"it has no place for the entry {member.name!r}")
