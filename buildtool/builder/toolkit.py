"""Finds the CUDA toolkits of this machine, and what each can compile."""

import os
import platform
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from buildtool.builder import compilers
from buildtool.state import store
from buildtool.system import process

RUNTIME_LIBRARIES = ("cudart", "cublas", "cublasLt")
_REQUIRED_HEADERS = ("cuda_runtime.h", "cublas_v2.h", "nvml.h")
_USUAL_ROOTS = ("usr/local/cuda*", "opt/cuda*")


def _platform_folders() -> list[str]:
    """Return the folders of a toolkit that hold the files for this machine's processor."""
    if platform.machine() == "aarch64":
        # NVIDIA calls Arm servers sbsa, and keeps the name aarch64 for Jetson.
        names = ["aarch64", "sbsa"]
    else:
        names = [platform.machine()]
    return [f"targets/{name}-linux" for name in names]


@dataclass(frozen=True)
class Toolkit:
    """An installation of the CUDA toolkit."""

    root: Path
    nvcc: Path
    version: str  # such as 13.0.88
    sms: tuple[int, ...]  # the arches that it compiles for
    managed: bool = False  # whether buildtool installed it

    @property
    def release(self) -> tuple[int, ...]:
        """Return the version as numbers, such as (13, 0, 88)."""
        return tuple(int(part) for part in self.version.split("."))

    def find_library(self, name: str) -> Path | None:
        """Return the path of the toolkit's library with this file name, or None if it has none."""
        folders = ["lib64", "lib"]
        folders += [f"{folder}/lib" for folder in _platform_folders()]
        folders.append(f"lib/{platform.machine()}-linux-gnu")
        return self._first_existing(f"{folder}/{name}" for folder in folders)

    def find_header(self, name: str) -> Path | None:
        """Return the path of the toolkit's header with this file name, or None if it has none."""
        return self._first_existing(f"{folder}/include/{name}" for folder in (".", *_platform_folders()))

    def _first_existing(self, relative_paths: Iterable[str]) -> Path | None:
        for relative_path in relative_paths:
            if (self.root / relative_path).exists():
                return self.root / relative_path
        return None

    def missing_files(self) -> list[str]:
        """Return the names of the files that a build of llama.cpp needs and this toolkit lacks."""
        missing_names = [
            f"lib{name}.so" for name in RUNTIME_LIBRARIES if not self.find_library(f"lib{name}.so")
        ]
        missing_names += [name for name in _REQUIRED_HEADERS if not self.find_header(name)]
        if not (self.find_library("stubs/libcuda.so") or self.find_library("libcuda.so")):
            missing_names.append("libcuda.so")
        return missing_names

    def runtime_libraries(self) -> dict[str, Path]:
        """Return the toolkit's libraries that a build loads, by the names under which the build asks for them."""
        libraries = {}
        for name in RUNTIME_LIBRARIES:
            soname = f"lib{name}.so.{self.release[0]}"
            path = self.find_library(soname)
            if path:
                libraries[soname] = path
        return libraries

    def identity(self) -> str:
        """Return a digest of the toolkit's version, compilers and main headers."""
        tools = [self.nvcc, self.root / "bin/ptxas", self.root / "nvvm/bin/cicc"]
        files = [*tools, self.find_header("cuda_runtime_api.h"), self.find_header("cublas_api.h")]
        hashes = [store.cached_sha256(path) for path in files if path and path.is_file()]
        return store.digest_json([self.version, hashes])


def inspect_nvcc(nvcc: Path, *, managed: bool = False) -> Toolkit | None:
    """Return the toolkit of an nvcc, which may be a wrapper script. Return None if it gives no version."""
    env = compilers.build_environment()
    real_nvcc = _find_real_nvcc(nvcc, env)

    memo_key = ("nvcc", store.cached_sha256(real_nvcc))
    outputs = store.read_memo(*memo_key)
    was_remembered = bool(outputs)
    if not was_remembered:
        flags = ("--version", "--list-gpu-code")
        outputs = [process.run_captured([real_nvcc, flag], env=env).output for flag in flags]
    version = re.search(r"\bV(\d+\.\d+\.\d+)", outputs[0])
    if not version:
        return None
    if not was_remembered:
        store.write_memo(outputs, *memo_key)

    root = real_nvcc.parent.parent
    # Debian and Ubuntu spread their toolkit over /usr.
    if root.name == "nvidia-cuda-toolkit":
        root = Path("/usr")
        real_nvcc = Path("/usr/bin/nvcc")
    sms = {int(sm) for sm in re.findall(r"sm_(\d+)", outputs[1])}
    return Toolkit(root, real_nvcc, version[1], tuple(sorted(sms)), managed)


def _find_real_nvcc(nvcc: Path, env: dict[str, str]) -> Path:
    """Return the nvcc that really runs when this link or wrapper script is called."""
    resolved = nvcc.resolve()
    if resolved.with_name("nvcc.profile").exists():
        return resolved
    dry_run = process.run_captured([nvcc, "--dryrun", "-E", "-x", "cu", os.devnull], env=env).output
    bin_folder = re.search(r"^#\$ _HERE_=(.+)", dry_run, re.MULTILINE)
    if bin_folder:
        return (Path(bin_folder[1]) / "nvcc").resolve()
    return resolved


def find_installed_toolkits() -> tuple[list[Toolkit], list[Toolkit]]:
    """Return two lists of the toolkits on this machine.

    The first has those that environment variables name. The second has those on PATH or in the usual
    places, newest first.
    """
    named_nvccs = [os.environ.get("CUDACXX")]
    for variable in ("CUDAToolkit_ROOT", "CUDA_HOME", "CUDA_PATH"):
        if named_root := os.environ.get(variable):
            named_nvccs.append(f"{named_root}/bin/nvcc")

    other_nvccs = [shutil.which("nvcc", path=folder) for folder in os.get_exec_path()]
    for pattern in _USUAL_ROOTS:
        other_nvccs += [f"{root}/bin/nvcc" for root in sorted(Path("/").glob(pattern))]

    named_toolkits = _inspect_all(named_nvccs)
    other_toolkits = sorted(_inspect_all(other_nvccs), key=lambda kit: kit.release, reverse=True)
    return named_toolkits, other_toolkits


def _inspect_all(nvcc_paths: list[str | None]) -> list[Toolkit]:
    """Return the distinct toolkits of the paths at which there is a working nvcc."""
    nvccs = dict.fromkeys(Path(path).resolve() for path in nvcc_paths if path and os.path.isfile(path))
    toolkits = [inspect_nvcc(nvcc) for nvcc in nvccs]
    return without_duplicates(kit for kit in toolkits if kit)


def without_duplicates(toolkits: Iterable[Toolkit]) -> list[Toolkit]:
    """Return one toolkit for each root folder, in the order in which the folders first appear."""
    toolkits_by_root = {kit.root: kit for kit in toolkits}
    return list(toolkits_by_root.values())
