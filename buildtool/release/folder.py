"""Publishing to a folder: the archive, its manifest and SHA256SUMS."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from buildtool import store, text
from buildtool.build.products import Built
from buildtool.errors import PublishError
from buildtool.release import archive

SUMS = "SHA256SUMS"


@dataclass(frozen=True)
class Artifact:
    arch: str
    path: Path
    sha256: str
    manifest: Path

    def summary(self) -> dict[str, str]:
        return {key: str(value) for key, value in vars(self).items()}


def publish(built: Built, manifest: dict[str, Any], folder: Path) -> Artifact:
    path, described = (folder / f"{manifest['name']}{suffix}" for suffix in (".tar.gz", ".manifest.json"))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with store.lock(f"publish-{store.digest(str(folder))[:16]}", str(folder)):
            for abandoned in folder.glob(f".{manifest['name']}.*.partial"):
                abandoned.unlink()
            with store.replacing(path) as partial:
                archive.pack(built, manifest, partial)
                sha256 = store.sha256_afresh(partial)
                if path.exists() and store.sha256_afresh(path) != sha256:
                    raise PublishError(
                        f"{path} is already published, with other bytes.",
                        "Delete it if you mean to replace it, or publish to another folder with --to.",
                    )
            store.write_json(described, manifest | {"archive": {"name": path.name, "sha256": sha256}})
            _add_sums(folder, {path.name: sha256, described.name: store.sha256_afresh(described)})
    except OSError as error:
        raise PublishError(
            f"Can't publish to {folder}: {error.strerror}.", "Give --to a writable folder with free space."
        ) from error
    return Artifact(str(built.arch), path, sha256, described)


def _add_sums(folder: Path, new: dict[str, str]) -> None:
    """Earlier lines stay as they were, so a file that was tampered with still fails its check."""
    lines = text.decode((folder / SUMS).read_bytes()).splitlines() if (folder / SUMS).exists() else []
    sums = {line[66:]: line[:64] for line in lines if line[66:] and (folder / line[66:]).exists()} | new
    with store.replacing(folder / SUMS) as partial:
        partial.write_text("".join(f"{sums[name]}  {name}\n" for name in sorted(sums)))
