"""Decides what a server may see of the shell, and finds the libraries that a running server really loaded."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from buildtool.state import store

_KEPT_VARIABLE = re.compile(
    r"PATH|HOME|TMPDIR|CUDA_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|CUDA_MPS_\w+|NVIDIA_\w+"
)
_LLAMA_LIBRARY = re.compile(r"lib(llama|ggml|mtmd)[^/]*\.so")
_CUDA_LIBRARY = re.compile(r"lib(cudart|cublas|cublasLt)\.so")


def list_ignored_variables() -> list[str]:
    """Return the variables of the shell that would have changed what a server does, and are not passed on."""
    return sorted(name for name in os.environ if re.match(r"(LLAMA|GGML)_|LD_PRELOAD$", name))


def clean_environment(binary: Path, empty_folder: Path) -> dict[str, str]:
    """Return the environment for a server. Of the shell's variables it has little more than the way to the GPU.

    `empty_folder` takes the place of the user's configuration and of llama.cpp's cache.
    """
    env = {name: value for name, value in os.environ.items() if _KEPT_VARIABLE.fullmatch(name)}
    # The driver may be found only through LD_LIBRARY_PATH, so its harmless folders are kept.
    own_folders = _own_library_folders(binary.resolve())
    kept_folders = []
    for entry in os.environ.get("LD_LIBRARY_PATH", "").split(":"):
        if not entry:
            continue
        folder = Path(entry).absolute()
        if not _could_shadow_libraries(folder, own_folders):
            kept_folders.append(str(folder))
    if kept_folders:
        env["LD_LIBRARY_PATH"] = ":".join(kept_folders)
    return env | {"XDG_CONFIG_HOME": str(empty_folder), "LLAMA_CACHE": str(empty_folder), "LC_ALL": "C"}


def _could_shadow_libraries(folder: Path, own_folders: tuple[Path, ...]) -> bool:
    """Return whether a folder has another llama.cpp, or a CUDA runtime that would replace the program's own.

    A folder with the NVIDIA driver is allowed its CUDA runtime, since the server can't do without the driver.
    """
    if folder.resolve() in own_folders:
        return False
    names = [path.name for path in folder.glob("lib*")]
    if any(_LLAMA_LIBRARY.match(name) for name in names):
        return True
    has_driver = any(name.startswith("libcuda.so.") for name in names) and folder.name != "stubs"
    program_has_cuda_runtime = any(own_folders[0].glob("libcudart.so*"))
    return program_has_cuda_runtime and not has_driver and any(_CUDA_LIBRARY.match(name) for name in names)


def _own_library_folders(program: Path) -> tuple[Path, ...]:
    """Return the folders in which a program's libraries belong.

    The first is the program's own folder. If no library of llama.cpp is there, its prefix's lib folders follow.
    """
    folder = program.parent
    if any(_LLAMA_LIBRARY.match(path.name) for path in folder.glob("lib*")):
        return (folder,)
    names = ("lib", "lib64", f"lib/{os.uname().machine}-linux-gnu")
    prefix_folders = [(folder.parent / name).resolve() for name in names]
    return (folder, *prefix_folders)


def find_own_libraries(program: Path) -> set[Path]:
    """Return the real paths of the llama.cpp libraries in the folders where the program's libraries belong."""
    libraries = set()
    for folder in _own_library_folders(program):
        for path in folder.glob("lib*"):
            if _LLAMA_LIBRARY.match(path.name) and path.is_file():
                libraries.add(path.resolve())
    return libraries


@dataclass(frozen=True)
class LoadedLibraries:
    """The program and the libraries that a running server has mapped."""

    files: dict[str, str]  # the sha256 of the program and of its llama.cpp libraries, by name
    cuda: dict[str, str]  # the sha256 of the CUDA runtime and of cuBLAS, by name
    foreign: tuple[Path, ...]  # the llama.cpp libraries that came from outside the program's own folders

    @property
    def all_hashes(self) -> dict[str, str]:
        """Return the sha256 of the program and of its llama.cpp and CUDA libraries, by name."""
        return self.files | self.cuda


def read_loaded_libraries(pid: int) -> LoadedLibraries:
    """Return what a running server has loaded. If `pid` is a wrapper script, the server is its descendant."""
    import psutil

    server = psutil.Process(pid)
    if not _has_llama_library(pid):
        descendants = server.children(recursive=True)
        server = next((child for child in descendants if _has_llama_library(child.pid)), server)

    program = Path(server.exe())
    mapped_files = sorted(_read_mapped_files(server.pid))
    llama_libraries = [path for path in mapped_files if _LLAMA_LIBRARY.match(path.name)]
    cuda_libraries = [path for path in mapped_files if _CUDA_LIBRARY.match(path.name)]
    return LoadedLibraries(
        files={path.name: store.cached_sha256(path) for path in (program, *llama_libraries)},
        cuda={path.name: store.cached_sha256(path) for path in cuda_libraries},
        foreign=_find_foreign_libraries(program, llama_libraries),
    )


def _has_llama_library(pid: int) -> bool:
    return any(_LLAMA_LIBRARY.match(path.name) for path in _read_mapped_files(pid))


def _read_mapped_files(pid: int) -> set[Path]:
    lines = Path(f"/proc/{pid}/maps").read_text(errors="surrogateescape").splitlines()
    names = {line[line.index("/") :] for line in lines if " /" in line}
    return set(map(Path, names))


def _find_foreign_libraries(program: Path, libraries: list[Path]) -> tuple[Path, ...]:
    """Return the libraries that don't belong to the program."""
    own_folders = _own_library_folders(program)
    own_files = find_own_libraries(program)
    foreign_libraries = []
    for library in libraries:
        # A program that is installed in a prefix also owns the subfolders of the prefix's lib folder.
        is_under_prefix_lib = len(own_folders) > 1 and library.is_relative_to(own_folders[1])
        if library not in own_files and not is_under_prefix_lib:
            foreign_libraries.append(library)
    return tuple(foreign_libraries)
