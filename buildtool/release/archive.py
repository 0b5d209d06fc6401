"""Packing a build. The same build always packs to the same bytes."""

import gzip
import io
import json
import tarfile
from pathlib import Path
from typing import Any

from buildtool import store
from buildtool.build.products import Built
from buildtool.errors import PublishError


def pack(built: Built, manifest: dict[str, Any], path: Path) -> None:
    """One top folder with the programs, their libraries, the licences and the manifest.

    The evidence is left out: it differs from machine to machine, and is published beside the archive.
    """
    top = manifest["name"]
    inner = json.dumps(
        {key: value for key, value in manifest.items() if key != "evidence"}, indent=2
    ).encode()
    files = {name: built.bin_dir / name for name in built.files}
    for name, file in files.items():
        if store.sha256_afresh(file) != built.files[name]:
            raise PublishError(
                f"{file} has changed since it was verified.", "Run the command again to rebuild it."
            )
    files |= {f"licenses/{file.name}": file for file in (built.folder / "licenses").iterdir()}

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
        tar.addfile(entry("manifest.json", 0o644, len(inner)), io.BytesIO(inner))
        for name, file in sorted(files.items()):
            with file.open("rb") as content:
                tar.addfile(
                    entry(name, 0o755 if file.stat().st_mode & 0o100 else 0o644, file.stat().st_size), content
                )
        for name, to in sorted(manifest["links"].items()):
            tar.addfile(entry(name, 0o777, kind=tarfile.SYMTYPE, to=to))
