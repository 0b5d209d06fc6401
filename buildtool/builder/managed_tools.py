"""Installs CUDA toolkits and Node.js from NVIDIA's wheels or conda-forge. This needs no root, driver or GPU."""

import os
import re
import shutil
from pathlib import Path

from buildtool import events
from buildtool.builder import compilers, cuda_compatibility, toolkit
from buildtool.builder.toolkit import Toolkit
from buildtool.errors import BuildError, MachineError
from buildtool.net import pypi
from buildtool.state import integrity, ownership, store
from buildtool.system import diagnosis, gpu, process

# CUDA 13 comes from wheels. Earlier wheels hold no nvcc, so CUDA 12 comes from conda-forge.
_DEFAULT_VERSIONS = {"12": "12.9", "13": "13.0"}
_UNCOMPRESSED_VERSION = "12.6"  # the newest whose builds every driver for CUDA 12 runs
OLDEST_SM_OF_WHEELS = 75
_WHEEL_EXTRAS = "nvcc,cudart,cublas,cccl,crt,nvvm,nvml"
_CONDA_PACKAGES = (
    "cuda-nvcc-impl",
    "cuda-cudart-dev",
    "cuda-cccl",
    "libcublas-dev",
    "cuda-driver-dev",
    "cuda-nvml-dev",
)
_CUDA_ERROR_STUB_LIBRARY = 34


def choose_version(wanted: str | None, sms: tuple[int, ...], card: gpu.Card | None) -> str | None:
    """Return the version of CUDA to install for these arches and this card's driver.

    `wanted` is the version that the recipe asks for. Return None if no suitable version can be installed.
    """
    has_old_arch = min(sms) < OLDEST_SM_OF_WHEELS
    if wanted is None:
        if card and card.cuda < 12:
            return None
        needs_cuda_12 = has_old_arch or (card is not None and card.cuda < 13)
        wanted = "12" if needs_cuda_12 else "13"

    version = _DEFAULT_VERSIONS.get(wanted, wanted)
    if wanted == "12" and card and _needs_uncompressed_code(card):
        version = _UNCOMPRESSED_VERSION

    if _comes_from_wheels(version):
        return None if has_old_arch else version
    if version.startswith("12.") and (_find_conda() or find_managed_toolkit(version)):
        return version
    return None


def _needs_uncompressed_code(card: gpu.Card) -> bool:
    """Return whether the card's driver is for CUDA 12, and too old to read compressed device code."""
    return card.cuda == 12 and not cuda_compatibility.can_driver_run_toolkit(
        card, cuda_compatibility.FIRST_COMPRESSING_TOOLKIT
    )


def _comes_from_wheels(version: str) -> bool:
    return int(version.partition(".")[0]) >= 13


def _find_conda() -> str | None:
    """Return the path of micromamba, mamba or conda, or None if none is installed."""
    for name in ("micromamba", "mamba", "conda", os.environ.get("CONDA_EXE", "conda")):
        path = shutil.which(name)
        if path:
            return path
    return None


def _hold_toolkit_folder(version: str) -> Path:
    """Return the folder of a managed toolkit, and keep `gc` from removing it while this command runs."""
    return store.mark_in_use(store.home() / "toolkits" / f"cuda-{version}")


def find_managed_toolkit(version: str) -> Toolkit | None:
    """Return the managed toolkit of this version, or None unless it is completely installed and undamaged."""
    folder = _hold_toolkit_folder(version)
    # Wheels are moved into place at once, so only a conda environment can be half installed.
    is_complete = _comes_from_wheels(version) or (folder / "complete").exists()
    nvcc = folder / "bin/nvcc"
    if not is_complete or integrity.is_damaged(folder) or not nvcc.is_file():
        return None
    return toolkit.inspect_nvcc(nvcc, managed=True)


def clear_toolkit_folder(folder: Path) -> None:
    """Remove what an earlier attempt left in a toolkit's folder. Raise `MachineError` if the folder is the user's."""
    if not ownership.claim_toolkit(folder):
        raise MachineError(
            f"{folder} is in the way of a managed toolkit. Nothing shows that buildtool made it, so it stays.",
            "Move or delete it, or set BUILDTOOL_HOME to another folder.",
            id="toolkit-folder-in-the-way",
        )
    shutil.rmtree(folder, ignore_errors=True)


def install_toolkit(version: str) -> Toolkit:
    """Return the managed toolkit of this version, after installing it if it is missing or damaged."""
    with store.named_lock(f"toolkit-{version}", f"the managed CUDA {version} toolkit"):
        folder = _hold_toolkit_folder(version)
        if find_managed_toolkit(version) is None:
            clear_toolkit_folder(folder)
            if _comes_from_wheels(version):
                with events.step(f"Set up CUDA {version} from NVIDIA's wheels (1 to 2 GB)"):
                    _install_wheels(version, folder)
            else:
                with events.step(f"Set up CUDA {version} from conda-forge (1 to 2 GB)"):
                    _create_conda_environment(
                        folder,
                        [f"cuda-version={version}", *_CONDA_PACKAGES],
                        f"CUDA {version}",
                        "Check build.cuda_toolkit and your access to conda-forge, or install a CUDA toolkit.",
                    )
    kit = find_managed_toolkit(version)
    if kit is None or kit.missing_files():
        raise BuildError(
            f"The managed toolkit in {folder} is incomplete or doesn't run here.",
            "Delete that folder and run again, or install a CUDA toolkit.",
            id="managed-toolkit-broken",
        )
    return kit


def install_conda_package(package: str) -> Path | None:
    """Return the bin folder of a package such as nodejs=24, after installing it from conda-forge if necessary.

    Return None if it has to be installed and the machine has no conda.
    """
    folder = store.mark_in_use(store.home() / "toolkits" / package.replace("=", "-"))
    with store.named_lock(f"toolkit-{folder.name}", package):
        if not (folder / "complete").exists() or integrity.is_damaged(folder):
            if not _find_conda():
                return None
            clear_toolkit_folder(folder)
            with events.step(f"Set up {package} from conda-forge"):
                hint = "Check your access to conda-forge, or install the program yourself."
                _create_conda_environment(folder, [package], package, hint)
    return folder / "bin"


def _create_conda_environment(folder: Path, packages: list[str], what: str, hint: str) -> None:
    """Install packages from conda-forge into a folder. `what` and `hint` go into the error if that fails."""
    log = store.create_log("toolkit")
    flags = ["--yes", "--override-channels", "--channel", "conda-forge", "--prefix", str(folder)]
    result = process.run_logged([str(_find_conda()), "create", *flags, *packages], log)
    if not result.ok:
        problem = f"Can't install {what} from conda-forge"
        raise diagnosis.make_command_error(
            BuildError, problem, result.output, hint, log, id="conda-install-failed"
        )
    integrity.record_checksums(folder)
    # An environment can't be moved into place, so a last file marks it as complete.
    (folder / "complete").touch()


def _install_wheels(version: str, folder: Path) -> None:
    """Install a toolkit from NVIDIA's wheels into a folder, with the links and the stub that wheels lack."""
    log = store.create_log("toolkit")
    with store.scratch_folder("toolkit") as scratch:
        flags = ["--only-binary", ":all:", "--no-compile", "--progress-bar", "off"]
        requirement = f"cuda-toolkit[{_WHEEL_EXTRAS}]=={version}.*"
        result = pypi.run_pip(["install", *flags, "--target", scratch, requirement], log)
        nvcc = next(scratch.glob("nvidia/*/bin/nvcc"), None)
        if not result.ok or nvcc is None:
            problem = f"Can't install CUDA {version} with pip"
            hint = "Check build.cuda_toolkit and pip's access to its index, or install a CUDA toolkit."
            raise diagnosis.make_command_error(
                BuildError, problem, result.output, hint, log, id="cuda-wheels-failed"
            )
        root = nvcc.parent.parent
        _add_library_links(root)
        _compile_driver_stub(root, log)
        integrity.move_into_store(root, folder)


def _add_library_links(root: Path) -> None:
    """Add the symbolic links that CMake and nvcc look for. A wheel can't hold any."""
    if not (root / "lib64").exists():
        (root / "lib64").symlink_to("lib")
    for name in toolkit.RUNTIME_LIBRARIES:
        link = root / "lib" / f"lib{name}.so"
        if not link.exists():
            versioned_library = min((root / "lib").glob(f"{link.name}.*"))
            link.symlink_to(versioned_library.name)


def _compile_driver_stub(root: Path, log: Path) -> None:
    """Compile a libcuda to link against, with every function of cuda.h. It is never shipped or loaded."""
    header = (root / "include/cuda.h").read_text()
    declared_names = re.findall(r"CUDAAPI\s+(cu\w+)\s*\(", header)
    macro_targets = re.findall(r"#\s*define\s+cu\w+\s+(?:__CUDA_API_PT\w+\()?(cu\w+)", header)
    symbols = set()
    for name in declared_names + macro_targets:
        # The suffixes mark the variants for a per-thread default stream.
        symbols.update([name, f"{name}_ptds", f"{name}_ptsz"])

    stubs_folder = root / "lib/stubs"
    stubs_folder.mkdir(exist_ok=True)
    functions = [
        f"int {symbol}(void) {{ return {_CUDA_ERROR_STUB_LIBRARY}; }}\n" for symbol in sorted(symbols)
    ]
    (stubs_folder / "libcuda.c").write_text("".join(functions))
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so", "libcuda.c"]
    result = process.run_logged(
        [compilers.find_c_compiler().path, *flags], log, env=compilers.build_environment(), cwd=stubs_folder
    )
    if not result.ok:
        problem = "Can't compile the libcuda link stub"
        hint = "Check that the C compiler works."
        raise diagnosis.make_command_error(
            BuildError, problem, result.output, hint, log, id="libcuda-stub-failed"
        )
    # The linker looks for this name when it links a program against a library that needs the driver.
    (stubs_folder / "libcuda.so.1").symlink_to("libcuda.so")
