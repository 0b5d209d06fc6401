"""Checking that a base image can run a build, and finding the libraries of this machine that it needs for that."""

import io
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from buildtool.errors import PublishError
from buildtool.release.archives import cuda_runtime, elf
from buildtool.release.archives.elf import Linkage
from buildtool.release.oci.base_images import BaseImage
from buildtool.release.oci.layer_files import LayeredFileSystem

# The container runtime mounts these libraries from the host, so that they match its kernel module.
_DRIVER_LIBRARY = re.compile(r"lib(cuda|nvidia-[\w-]+)\.so.*")
# These libraries must match the base image's dynamic loader, so no copy from elsewhere can replace them.
_GLIBC_LIBRARY = re.compile(r"(lib(c|m|mvec|dl|rt|pthread|resolv|util|anl)|ld-linux[\w-]*)\.so.*")


@dataclass(frozen=True)
class _HostLibrary:
    """A shared library on this machine."""

    path: Path
    linkage: Linkage


def find_libraries_to_add(
    build_files: Iterable[Path], base_image: BaseImage, base_files: LayeredFileSystem, machine: str
) -> dict[str, Path]:
    """Return, by name, this machine's copies of the libraries that the base image lacks or has too old.

    The libraries that those copies need are included. Raises `PublishError` if the base image can't run the
    build even with them.
    """
    build_files_by_name = {path.name: path for path in build_files}
    unresolved = _read_linkages(build_files_by_name.values())
    if not unresolved:
        return {}
    for linkage in unresolved:
        if linkage.loader and not base_files.has(linkage.loader):
            raise _cannot_run_error(base_image, f"it has no {linkage.loader}")

    elf_machine = unresolved[0].machine
    search_folders = _list_search_folders(base_image, machine)
    base_libraries: dict[str, Linkage | None] = {}
    added_libraries: dict[str, _HostLibrary] = {}
    while unresolved:
        linkage = unresolved.pop()
        for name, needed_versions in sorted(linkage.needed_libraries.items()):
            if name in build_files_by_name or _DRIVER_LIBRARY.fullmatch(name):
                continue
            if name not in base_libraries:
                base_libraries[name] = _find_in_image(name, elf_machine, search_folders, base_files)
            available = added_libraries[name].linkage if name in added_libraries else base_libraries[name]
            problem = _why_library_is_unfit(name, available, needed_versions)
            if problem is None:
                continue
            if _GLIBC_LIBRARY.fullmatch(name):
                raise _cannot_run_error(base_image, problem)
            host_library = _find_on_this_machine(name, elf_machine)
            if host_library is None or not needed_versions <= host_library.linkage.defined_versions:
                raise _cannot_run_error(base_image, f"{problem}, and this machine has no copy to add to it")
            added_libraries[name] = host_library
            unresolved.append(host_library.linkage)
    return {name: added_libraries[name].path for name in sorted(added_libraries)}


def _read_linkages(paths: Iterable[Path]) -> list[Linkage]:
    """Return the linkage of each ELF file among `paths`. Symbolic links are skipped."""
    linkages = []
    for path in paths:
        if path.is_symlink():
            continue
        if linkage := elf.read_linkage(path):
            linkages.append(linkage)
    return linkages


def _why_library_is_unfit(name: str, library: Linkage | None, needed_versions: set[str]) -> str | None:
    """Return a clause that says that an image's library is missing or too old, or None if it is neither."""
    if library is None:
        return f"it has no {name}"
    missing_versions = needed_versions - library.defined_versions
    if missing_versions:
        return f"its {name} has no {max(missing_versions)}"
    return None


def _cannot_run_error(base_image: BaseImage, problem: str) -> PublishError:
    return PublishError(
        f"The base image {base_image.address} can't run the build: {problem}.",
        "Give --base-image an image of the distribution that the build was made on, or of a newer one.",
        id="base-image-cannot-run-build",
    )


def _list_search_folders(base_image: BaseImage, machine: str) -> list[str]:
    """Return the folders in which the dynamic loader of a base image looks for libraries, in order."""
    library_path = base_image.config.read_environment().get("LD_LIBRARY_PATH", "")
    folders = [folder for folder in library_path.split(":") if folder]
    for folder in (f"/lib/{machine}-linux-gnu", "/lib64", "/lib"):
        folders += [folder, f"/usr{folder}"]
    return folders


def _find_in_image(
    name: str, elf_machine: str, search_folders: list[str], base_files: LayeredFileSystem
) -> Linkage | None:
    """Return the linkage of the library that an image's loader would take, or None if there is none."""
    for folder in search_folders:
        content = base_files.read(f"{folder}/{name}")
        if not content:
            continue
        linkage = elf.parse_linkage(io.BytesIO(content))
        if linkage and linkage.machine == elf_machine:
            return linkage
    return None


def _find_on_this_machine(name: str, elf_machine: str) -> _HostLibrary | None:
    """Return the library of that name from LD_LIBRARY_PATH or else from the loader's cache, or None."""
    library_path = os.environ.get("LD_LIBRARY_PATH", "")
    candidates = [Path(folder, name) for folder in library_path.split(":") if folder]
    candidates += cuda_runtime.find_in_loader_cache(name)
    for path in candidates:
        if path.name != name or not path.is_file():
            continue
        linkage = elf.read_linkage(path)
        if linkage and linkage.machine == elf_machine:
            return _HostLibrary(path.resolve(), linkage)
    return None
