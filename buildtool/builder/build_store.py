"""Stores and finds finished builds. Each is an immutable folder of the store, named by the build's key."""

import os
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from buildtool import events
from buildtool.builder import build_inputs, card_imitation
from buildtool.builder.cache.engine import CacheStats
from buildtool.builder.kernels import selection
from buildtool.builder.kernels.kernel_pruning import PrunedTree
from buildtool.builder.toolchain import ToolchainVersions
from buildtool.errors import BuildError
from buildtool.recipe.cuda_arch import Arch
from buildtool.state import integrity, store
from buildtool.state.versioned import read_versioned_json

RECORD_VERSION = 1


@dataclass(frozen=True)
class BuildRecord:
    """The content of build.json, which says what went into a build and what came out."""

    tree: str
    commit: str
    sms: tuple[int, ...]
    programs: tuple[str, ...]
    options: dict[str, str]
    toolchain: ToolchainVersions
    kernels: PrunedTree | None = None  # None if the build has every kernel
    outside: dict[str, str] = field(default_factory=dict)  # the hash of each input that is not in the tree
    files: dict[str, str] = field(default_factory=dict)  # the hash of each file in bin/
    links: dict[str, str] = field(default_factory=dict)  # symbolic links, such as libx.so to libx.so.1
    runtime: tuple[str, ...] = ()  # the links in bin/ to the toolkit's libraries
    suffixed: tuple[str, ...] = ()  # the arches with a suffix, such as 120a
    compressed: bool = False  # whether the device code is compressed in a way that old drivers can't read
    graphs_from: int | None = None  # the oldest arch on which the tree uses CUDA graphs, where that matters
    web_ui: bool = False  # whether the server has a chat page
    as_card: str | None = None  # the card whose code paths the build takes, for --as-card

    @property
    def arch(self) -> Arch:
        """Return the arch that the build was compiled for."""
        return Arch(self.sms, self.suffixed, self.as_card)

    def to_json(self) -> dict[str, Any]:
        """Return the record as build.json holds it."""
        fields = _RECORD_ADAPTER.dump_python(self, mode="json")
        kernels = self.kernels.summary() if self.kernels else None
        return {"format": RECORD_VERSION, **fields, "kernels": kernels}


_RECORD_ADAPTER = TypeAdapter(BuildRecord)


@dataclass(frozen=True)
class StoredBuild:
    """A finished build in the store."""

    key: str
    record: BuildRecord
    cached: bool  # whether the store already had the build
    cache: CacheStats | None = None  # of the compiler cache, if this run compiled the build

    @property
    def folder(self) -> Path:
        """Return the build's folder in the store."""
        return _build_folder(self.key)

    @property
    def stored_time(self) -> float:
        """Return when the build was stored, in seconds since 1970."""
        return (self.folder / "build.json").stat().st_mtime

    @property
    def bin_dir(self) -> Path:
        """Return the folder of the programs and their libraries."""
        return self.folder / "bin"

    @property
    def arch(self) -> Arch:
        """Return the arch that the build was compiled for."""
        return self.record.arch

    @property
    def files(self) -> dict[str, str]:
        """Return the sha256 of each file in `bin_dir`, by name."""
        return dict(self.record.files)

    def read_tree_inputs(self) -> set[str]:
        """Return the files of the patched tree that went into the build, whether unchanged or pruned."""
        compiled_files = set(store.read_json(self.folder / "inputs.json"))
        if self.record.kernels:
            return self.record.kernels.original_files(compiled_files)
        return compiled_files

    def summary(self) -> dict[str, Any]:
        """Return the build as the JSON output of commands shows it."""
        return {
            "arch": str(self.arch),
            "key": self.key,
            "tree": self.record.tree,
            "bin_dir": str(self.bin_dir),
            "cached": self.cached,
            "kernels": "models" if self.record.kernels else "all",
            "cache": asdict(self.cache) if self.cache else None,
        }


def _build_folder(key: str) -> Path:
    return store.home() / "builds" / key


def _read_build(key: str) -> StoredBuild | None:
    """Return the build with this key, without checking its files. Return None if it has no usable record."""
    document = read_versioned_json(_build_folder(key) / "build.json", RECORD_VERSION)
    if document is None:
        return None
    try:
        return StoredBuild(key, _RECORD_ADAPTER.validate_python(document), cached=True)
    except ValidationError:
        events.warn(f"The record of the stored build {key} is damaged, so it is not used.")
        return None


def list_builds() -> list[StoredBuild]:
    """Return every build that has a record, whether or not it could still be reused."""
    builds = []
    for folder in sorted(store.home().glob("builds/*")):
        built = _read_build(folder.name)
        if built:
            builds.append(built)
    return builds


def find_build(key: str) -> StoredBuild | None:
    """Return the build with this key if it is stored, is undamaged, and none of its inputs has changed."""
    store.mark_in_use(_build_folder(key))
    built = _read_build(key)
    if built is None:
        return None
    try:
        is_intact = _is_intact(built)
    except OSError:
        is_intact = False
    if not is_intact:
        events.warn(f"The stored build {key} was changed or damaged, so it is not used.")
        return None
    changed_input = build_inputs.find_changed_path(built.record.outside)
    if changed_input:
        events.note(f"{changed_input} has changed since the stored build read it.")
        return None
    # `gc` takes the folder's modification time as the time of its last use.
    os.utime(built.folder)
    return built


def _is_intact(built: StoredBuild) -> bool:
    """Return whether a build's files and links are still those that its record lists."""
    record = built.record
    bin_dir = built.bin_dir
    return (
        all(store.cached_sha256(bin_dir / name) == sha256 for name, sha256 in record.files.items())
        and all(os.readlink(bin_dir / name) == target for name, target in record.links.items())
        and all((bin_dir / name).exists() for name in record.runtime)
        and isinstance(store.read_json(built.folder / "inputs.json"), list)
        and not integrity.is_damaged(built.folder)
    )


def save_build(
    key: str,
    record: BuildRecord,
    artifacts: Iterable[Path],
    source: Path,
    tree_inputs: Iterable[str],
    runtime: Mapping[str, Path],
) -> StoredBuild:
    """Copy a build's artifacts and licences into the store, and return the stored build.

    The record is completed with the files and links that were copied. `runtime` has the CUDA toolkit's
    libraries by name.
    """
    with store.scratch_folder("build") as scratch:
        entry = scratch / "entry"
        bin_dir = entry / "bin"
        bin_dir.mkdir(parents=True)
        links = _copy_artifacts(artifacts, bin_dir, workspace_root=source.parent)
        if record.kernels:
            store.write_json(bin_dir / selection.FILE_NAME, record.kernels.selection.to_json())
        if record.as_card:
            card_imitation.write_label(bin_dir, record.arch)
        file_hashes = {path.name: store.compute_sha256(path) for path in sorted(bin_dir.iterdir())}
        # With links to the toolkit's libraries beside them, the programs need no LD_LIBRARY_PATH.
        for name, target in (*links.items(), *runtime.items()):
            (bin_dir / name).symlink_to(str(target))
        _copy_licences(source, entry / "licenses")
        record = replace(record, files=file_hashes, links=links, runtime=tuple(sorted(runtime)))
        store.write_json(entry / "inputs.json", sorted(tree_inputs))
        store.write_json(entry / "build.json", record.to_json())
        # A folder that is already there is damaged or stale, or else `find_build` would have returned it.
        integrity.move_into_store(entry, _build_folder(key))
    return StoredBuild(key, record, cached=False)


def _copy_artifacts(artifacts: Iterable[Path], bin_dir: Path, workspace_root: Path) -> dict[str, str]:
    """Copy each artifact's real file into `bin_dir`, and return the symbolic links that led to those files."""
    links = {}
    for artifact in artifacts:
        if not artifact.is_file():
            raise BuildError(
                f"The build did not produce {artifact}.", f"Delete {workspace_root}.", id="artifact-missing"
            )
        copy = shutil.copyfile(artifact, bin_dir / artifact.resolve().name)
        copy.chmod(0o555)
        # A library has a chain of links, such as libx.so, libx.so.1, libx.so.1.0.
        link = artifact
        while link.is_symlink():
            links[link.name] = link.readlink().name
            link = link.parent / link.readlink()
    return links


def _copy_licences(source: Path, destination: Path) -> None:
    destination.mkdir()
    for licence in (*source.glob("LICENSE*"), *source.glob("licenses/*")):
        if licence.is_file() and not licence.is_symlink():
            shutil.copyfile(licence, destination / licence.name)
