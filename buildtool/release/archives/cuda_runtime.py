"""Packing the CUDA runtime and cuBLAS, and finding them for a build that was published without them."""

import os
import platform
import re
import shutil
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from buildtool.builder import managed_tools, toolkit
from buildtool.builder.build_store import StoredBuild
from buildtool.errors import PublishError
from buildtool.release.archives import tarballs
from buildtool.release.archives.build_manifests import MachineRequirements
from buildtool.state import store
from buildtool.system import process

_NOTICE = b"These libraries are NVIDIA's, under the licence agreement of the CUDA Toolkit, which governs their use.\n"

# These words go before a server's command, and stop a CUDA build that finds no GPU. Such a build would otherwise
# run on the CPU and report good health.
GPU_GUARD = [
    "/bin/sh",
    "-c",
    '"$0" --list-devices | grep -q "CUDA0:" || '
    '"$0" --list-devices 2>&1 | grep -q "argument: --list-devices" || '  # a fork may lack the flag
    '{ echo "llama-server finds no CUDA device" >&2; exit 1; }; '
    'exec "$0" "$@"',
]


class CudaRuntimeMissingError(PublishError):
    """This machine lacks the CUDA runtime."""


def find_linked_libraries(built: StoredBuild) -> dict[str, Path]:
    """Return the real path of each CUDA library that a build links to, by the library's name."""
    return {name: (built.bin_dir / name).resolve() for name in built.record.runtime}


def make_runtime_name(libraries: dict[str, Path], requires: MachineRequirements) -> str:
    """Return the name of the archive or folder for these libraries. It ends in a digest of their content."""
    digest = store.digest_json({name: store.cached_sha256(path) for name, path in libraries.items()})
    return f"cudart-{requires.cuda}-{platform.machine()}-{digest[:8]}"


def pack_libraries(built: StoredBuild, requires: MachineRequirements, folder: Path) -> Path:
    """Pack a build's CUDA libraries in `folder`, and return the archive's path.

    Every build from the same toolkit gives the same archive.
    """
    libraries = find_linked_libraries(built)
    runtime_name = make_runtime_name(libraries, requires)
    path = folder / f"{runtime_name}{tarballs.SUFFIX}"
    if not path.exists():
        tarballs.pack_files(path, runtime_name, {**libraries, "licenses/NOTICE": _NOTICE}, links={})
    return path


def find_installed_libraries(requires: MachineRequirements) -> dict[str, Path]:
    """Return this machine's copies of the CUDA libraries that a build needs, by name.

    Raises `CudaRuntimeMissingError` if no folder has all of them.
    """
    names = requires.cuda_libraries
    if not (names and requires.cuda):
        return {}
    cuda_release = requires.cuda.rpartition(".")[0]
    for folder in _iter_library_folders(cuda_release):
        if all((folder / name).is_file() for name in names):
            return {name: folder / name for name in names}
    raise CudaRuntimeMissingError(
        f"The build needs the CUDA runtime, and this machine lacks it: {', '.join(names)}.",
        f"Publish it with --with-runtime, or install the libraries of CUDA {cuda_release}.",
        id="cuda-runtime-missing",
    )


def _iter_library_folders(cuda_release: str) -> Iterator[Path]:
    """Yield the folders that may hold CUDA libraries, starting with the toolkits of a release such as 12.8."""
    toolkits = list(chain.from_iterable(toolkit.find_installed_toolkits()))
    managed_toolkit = managed_tools.find_managed_toolkit(cuda_release)
    if managed_toolkit:
        toolkits.append(managed_toolkit)
    toolkits.sort(key=lambda kit: not kit.version.startswith(f"{cuda_release}."))
    for kit in toolkits:
        yield from {path.parent for path in kit.runtime_libraries().values()}
    for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":"):
        if folder:
            yield Path(folder).absolute()
    for path in find_in_loader_cache("libcudart.so"):
        yield path.parent
    yield from sorted(Path("/usr/local").glob("cuda*/lib64"), reverse=True)


def find_in_loader_cache(name_start: str) -> list[Path]:
    """Return the libraries in the dynamic loader's cache whose names start with `name_start`."""
    ldconfig = shutil.which("ldconfig", path="/sbin:/usr/sbin:/usr/bin") or "ldconfig"
    listing = process.run_captured([ldconfig, "-p"]).output
    cached_paths = map(Path, re.findall(r"=> (.*)", listing))
    return [path for path in cached_paths if path.name.startswith(name_start)]


def link_libraries(folder: Path, libraries: dict[str, Path]) -> None:
    """Link the libraries into a build's folder, so that the build runs with no LD_LIBRARY_PATH."""
    for name, path in libraries.items():
        store.atomic_symlink(folder / name, path)
